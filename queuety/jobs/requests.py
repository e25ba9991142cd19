"""What a durable function asks for next. It travels with the outcome of a job."""

from dataclasses import dataclass, field
from typing import Any, Self

from queuety import codec


@dataclass(slots=True)
class Request:
    """Where a function has stopped. It has a `step`, or a `failed_visit`, or else it returned."""

    #: The step's arguments, the error of the failed step, or the return value.
    value: str = ""
    step: str = ""
    signature: str = ""
    location: str = ""
    #: The visit to the step whose failure the function has not caught.
    failed_visit: int | None = None
    #: The job spec and the arguments of each compensation that it has added since `last_visit`.
    compensations: list[list[str]] = field(default_factory=list)
    last_visit: int | None = None
    patches: list[str] = field(default_factory=list)
    #: The function's own time, from which a wait counts.
    now: str = ""
    seed: str = ""
    #: Each visit of which it has released a compensation, with those that remain.
    released: list[list[Any]] = field(default_factory=list)
    #: Each visit whose arguments it was allowed to change and did, with their new digest.
    accepted: list[list[Any]] = field(default_factory=list)
    #: The encoded values to merge into the run's state.
    state: str = codec.EMPTY
    #: Each call of an SLA's method since its latest step, and how many steps it has taken.
    sla_calls: list[Any] = field(default_factory=list)
    steps_taken: int = 0
    #: The digest, start and length of a large value among a job's arguments.
    large_value: list[Any] = field(default_factory=list)

    def written(self) -> str:
        """Return it as text. The parts that are JSON already get lines, and are not escaped."""
        small = (self.location, self.failed_visit, self.compensations, self.last_visit)
        more = (self.patches, self.now, self.seed, self.released, self.accepted, self.state)
        last = (self.sla_calls, self.steps_taken, self.large_value)
        return f"{codec.dump(small + more + last)}\n{self.step}\n{self.signature}\n{self.value}"

    @classmethod
    def read(cls, text: str) -> Self:
        small, step, signature, value = text.split("\n", 3)
        return cls(value, step, signature, *codec.load(small))
