"""Bounds on the children that one transaction starts, so that no step can stall a worker."""

from dataclasses import dataclass

# A step that is over one of these fails its workflow.
MAX_CHILDREN = 100_000
MAX_CHILD_BYTES = 256 * 2**20
MAX_CHILD_JOBS = 100_000

# Once a transaction has reached one of these, further steps leave their children to a later one.
STEPS_AT_ONCE = 1000
CHILDREN_AT_ONCE = 20_000
BYTES_AT_ONCE = 32 * 2**20


@dataclass(slots=True)
class Workload:
    """What the steps of one transaction have started so far, at any depth."""

    steps: int = 0
    children: int = 0
    size: int = 0
    jobs: int = 0

    @property
    def is_full(self) -> bool:
        return (
            self.steps >= STEPS_AT_ONCE
            or self.children >= CHILDREN_AT_ONCE
            or self.size >= BYTES_AT_ONCE
            or self.is_full_of_jobs
        )

    @property
    def is_full_of_jobs(self) -> bool:
        """Jobs are counted as children start, which is later than a step asks for them."""
        return self.jobs >= CHILDREN_AT_ONCE

    def add_step(self, children: int, size: int) -> None:
        self.steps += 1
        self.children += children
        self.size += size
