"""What the engine remembers about a workflow between steps. It is in the `memo` column."""

from collections.abc import Callable
from contextlib import suppress
from types import NoneType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from queuety import codec
from queuety.exceptions import Mismatch

T = TypeVar("T")

_DAMAGED = "The workflow's memo column is damaged."


class _Empty(Generic[T]):
    """An attribute that becomes an empty list or dict when it is first used."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.make = make

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, memo: object, owner: type) -> T:
        value = vars(memo)[self._name] = self.make()
        return value

    if TYPE_CHECKING:

        def __set__(self, memo: object, value: T) -> None: ...


class EngineState:
    """An instance holds only what is set, since each step of a function reads and writes one."""

    #: The rounds made so far by each loop under way, by "first index:last index".
    rounds = _Empty(dict[str, int])
    workflows_started: int = 0
    #: When it is to start, if that is later than its dispatch.
    run_at: str = ""
    #: Seconds from its start to the original deadline. Set when the deadline is first extended.
    allowed_seconds: float | None = None

    #: The latest deadlines for which it was announced as at risk, and counted as having missed.
    warned_of: str = ""
    missed: str = ""
    #: A visit, and the time until which a retry or a job's delay holds that visit up.
    held_until = _Empty(list[Any])

    #: The digest of its `unique_key`, which it must take again if it is revived.
    unique_digest: str = ""

    # For SLAs
    #: When the nearest running SLA is due, among the workflows that it is part of.
    parents_sla_at: str = ""
    #: The calls from outside that wait until the run has caught up, oldest first.
    deferred_sla_calls = _Empty(list[Any])
    #: How many steps its function had taken, and how many of its calls after those have been made.
    sla_calls_made = _Empty(list[int])
    #: The visit up to which the clocks of a stopped run have been moved, or are being moved.
    looked_ahead_to: int = 0
    is_looking_ahead: bool = False

    #: Retention has deleted part of its history, and is coming back for the rest.
    is_half_pruned: bool = False

    # For `prune_state_after`
    payload_keys = _Empty(list[str])
    recent_keys = _Empty(list[list[str]])

    #: A child that a rewind cancelled, and that the next child must not overlap.
    rewound_child: int | None = None

    # For a durable function
    #: The step that it awaits, as a node of a definition. It is empty while the function runs.
    awaited_step: str = ""
    #: The `Signature` of that step, and the file and line of its `await`.
    signature: str = ""
    location: str = ""
    #: The names for which `durable.patched` is true.
    patches = _Empty(list[str])
    #: Where its own time began, in a fork or a child, and where that ended, in a child.
    began_at: str = ""
    ended_at: str = ""
    #: The visit at which replays begin, once it has continued as new.
    first_visit: int = 0
    #: Whether it has used `set_state`, so that only the log still has its arguments as they were.
    has_set_state: bool = False
    #: The keys that it has set since its latest step. The next step's record gets their values.
    set_keys = _Empty(list[str])
    #: In a fork, the first visit that is the fork's own.
    first_own_visit: int = 0
    #: What `durable.uuid` and `durable.random` start from, once the function has used either.
    seed: str = ""
    #: For each retry, rewind and fork: the first visit that it affects, its time, and a new seed.
    #: If a retry has gone back to before it, a fourth value is the last visit that it affects.
    restarts = _Empty(list[list[Any]])
    #: In a copy of a run, the first replay accepts new arguments for the visits before this one.
    accepts_before: int = 0
    #: The failed visit whose work its next step is to take over, after a retry.
    retried_visit: int | None = None
    was_rewound: bool = False
    #: The latest visits in which the failure of a job was logged as an error.
    logged_failures = _Empty(list[int])
    #: For the digest of each large value, the visit whose job has it (or -1 if the run's input
    #: has it), and its offset there.
    large_values = _Empty(dict[str, list[int]])
    #: In a run made from an export, the visits before this one have no jobs or children here.
    imported_at_visit: int = 0
    #: How many durable functions above this workflow are awaiting it.
    depth: int = 0

    #: The signals that would have answered the questions that have timed out.
    missed_answers = _Empty(list[str])

    # For the current step
    #: The step ended after the deadline, and its output is in the history as a late result. The
    #: run goes on from that output only if it is given more time.
    has_late_output: bool = False
    #: The latest visit on which the handler of a step's `when` has returned True.
    condition_held_at_visit: int | None = None
    #: Whatever a kind of step must remember, in JSON's types. The step clears it when it leaves.
    notes = _Empty(dict[str, Any])
    child: int | None = None
    child_is_unsettled: bool = False
    #: A race is to look again once its children have caught up with the present.
    child_is_behind: bool = False
    #: How many more awaited workflows must complete, or fail, before the step is resumed.
    successes_awaited: int = 0
    failures_awaited: int = 0

    # For what follows a failure or a cancellation
    #: The workflow expired while its definition was unreadable, so its hooks are not queued yet.
    owes_an_alert: bool = False
    #: It, or a child that does its work, has failed by jumping to a step that does not exist.
    needs_upgrade: bool = False
    alerts_running: int = 0
    hooks_owed = _Empty(list[str])
    must_undo: bool = False
    undo_is_running: bool = False
    undo_is_stuck_at_job: int | None = None
    #: Set by the first compensation. Every visit from this one on has had its compensation queued.
    undone_from_visit: int | None = None
    #: A durable function can add several compensations after one visit. This many are still to run.
    undos_left: int = 0
    #: Whether the function has been asked what to undo, since it was last given a result.
    has_last_undos: bool = False
    #: Whether it has let the failure of the current step escape, and so has no open `await`.
    has_raised: bool = False
    #: When it began to unwind, followed by the ids of the jobs that it has awaited since.
    unwinding = _Empty(list[Any])

    #: What a later version has noted. It is written back as it was read.
    unknown = _Empty(dict[str, Any])

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    @classmethod
    def read(cls, text: str | None) -> Self:
        memo = cls()
        try:
            notes = codec.load(text).items() if text else ()
        except (ValueError, AttributeError):
            raise Mismatch(_DAMAGED) from None
        for name, value in notes:
            if name not in _TYPES:
                memo.unknown[name] = value
            elif isinstance(value, _TYPES[name]):
                setattr(memo, name, value)
            else:
                raise Mismatch(_DAMAGED)
        return memo

    def forget_awaited_step(self) -> None:
        self.awaited_step = self.signature = self.location = ""

    def start_anew(self, visit: int, began_at: str) -> None:
        """Forget all that only the replay of a function's earlier steps needs."""
        self.first_visit, self.began_at, self.seed, self.was_rewound = visit, began_at, "", False
        self.patches, self.restarts, self.logged_failures, self.sla_calls_made = [], [], [], []
        self.large_values = {}

    def written(self) -> str | None:
        notes = {name: value for name, value in vars(self).items() if value != _USUAL[name]}
        notes |= notes.pop("unknown", {})
        return codec.dump(notes) if notes else None


def first_visit_in(memo: str | None) -> int:
    """Return the first visit that counts for a run. A damaged memo is reported when it moves."""
    with suppress(Mismatch):
        return EngineState.read(memo).first_visit
    return 0


_ANNOTATED = set(EngineState.__annotations__)  # On Python 3.14, reading these adds to `vars()`.
_USUAL = {
    name: default.make() if isinstance(default, _Empty) else default
    for name, default in vars(EngineState).items()
    if isinstance(default, _Empty) or name in _ANNOTATED
}
_TYPES = {
    name: (int, float, NoneType) if default is None else type(default)
    for name, default in _USUAL.items()
    if name != "unknown"
}
