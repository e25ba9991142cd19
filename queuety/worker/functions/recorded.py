"""A function's recorded steps, and the check that a replay asks for the same ones."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from hashlib import blake2b
from typing import Any, NamedTuple

from queuety import codec
from queuety.builders.awaitable import Awaitable
from queuety.builders.awaited import Gathering
from queuety.db import database, workflows
from queuety.db.records import StepRecord
from queuety.db.tables import STEPS
from queuety.exceptions import Mismatch
from queuety.handlers import paths
from queuety.jobs import lifecycle
from queuety.jobs.context import Claim
from queuety.statuses import StepStatus
from queuety.workflows import history
from queuety.workflows.history import EXACT, SIGNATURE, WAIT_KINDS, Signature, is_passed

#: A history is read this many visits at a time.
PIECE = 200
#: The record that holds the compensations which precede any step has this in place of a signature.
_START = Signature("", [], "", "", "")


class Recorded(NamedTuple):
    visit: int
    signature: Signature
    #: It has "result" or "error". It is None for a step that has not ended.
    output: Mapping[str, Any] | None
    ended_at: datetime
    size: int = 0

    @classmethod
    def of_failure(
        cls, visit: int, signature: str, error: str, at: str, timed_out: bool = False
    ) -> "Recorded":
        output = {"error": error, "timed_out": timed_out}
        return cls(visit, Signature.read(signature), output, datetime.fromisoformat(at))

    @classmethod
    def of(cls, record: StepRecord) -> "Recorded":
        if not history.has_signature(text := record.encoded_output):
            return cls(record.visit, _START, None, record.finished_at)
        try:
            signature = Signature(*(output := codec.decode(text))[SIGNATURE])
        except (TypeError, ValueError, LookupError) as error:
            problem = f"A step of its history is damaged. {lifecycle.describe(error)}"
            raise Mismatch(problem) from error
        return cls(record.visit, signature, output, record.finished_at, len(text))


class History:
    """Reads some of a run's visits in pieces, so that a replay holds few results at a time."""

    def __init__(
        self, workflow_id: int, span: range, known: list[StepRecord] | None = None
    ) -> None:
        self._db, self._id, self.span = database(), workflow_id, span
        if known is None and len(span) <= PIECE:
            known = workflows.visits_in(self._db, workflow_id, span)
        self._known, rewound = known, StepStatus.REWOUND
        if known is None:
            known = workflows.visits_in(self._db, workflow_id, span, rewound)
        self.rewinds = [each for each in known if each.status is rewound]

    @classmethod
    def since(cls, visit: int, claim: Claim) -> "History":
        """Return the history from a visit to a claimed job. A short one was read with the claim."""
        span, known = range(visit, claim.job.visit), None
        if claim.recent_visits is not None and len(span) <= workflows.RECENT_VISITS:
            known = [each for each in claim.recent_visits if each.visit in span]
        return cls(claim.job.workflow_id or 0, span, known)

    def visits(self, span: range) -> Iterator[StepRecord]:
        """Yield records, without their outputs if those are large."""
        span = range(max(span.start, self.span.start), span.stop)
        if self._known is not None:
            yield from (each for each in self._known if each.visit in span)
            return
        for start in span[::PIECE]:
            piece = range(start, min(start + PIECE, span.stop))
            yield from workflows.visits_in(self._db, self._id, piece)

    def whole(self, record: StepRecord) -> StepRecord:
        return record if record.encoded_output else self._db.get(STEPS, [record.id])[0]

    def steps_before(self, visit: int) -> Iterator[Recorded]:
        """Yield the steps that the function went on from, on its way to a visit."""
        for span in history.spans_to(self.rewinds, visit - 1):
            yield from map(Recorded.of, filter(is_passed, map(self.whole, self.visits(span))))


def signature_of(awaitable: Awaitable[Any]) -> Signature:
    """Return the signature of a step, with no token."""
    said = awaitable._said
    shape, digest = awaitable._shape, EXACT + _digest(said)
    if isinstance(awaitable, Gathering):
        in_any_order = "\n".join(sorted(said.split("\n")))
        digest = f"{digest}:{_digest(in_any_order)}"
    return Signature(awaitable._kind, awaitable._names, shape, digest, "")


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


def describe(signature: Signature) -> str:
    names = ", ".join(signature.names)
    return {
        "job": f"a call of {names}",
        "workflow": f"the child workflow {names}",
        "gather": f"a gather of {signature.shape.partition(':')[0]} calls of {names or 'nothing'}",
        "sleep": "a sleep",
        "signal": f"a wait for the signal {names!r}",
        "decision": f"the decision {names!r}",
        "event": "a wait for an event",
        "race": f"a race of {names}",
        "continue": "continuing as new",
    }.get(signature.kind, signature.kind)


class Comparison:
    """Compares what a function asks for with what it asked for before, one step at a time.

    Arguments may differ only at steps that 0.2.0 recorded, and where new ones are being accepted.
    Even there, calls must not change places, since each would be given another's result.
    """

    def __init__(self, accepts_before: int) -> None:
        #: The number of the step that comes next.
        self.number = 1
        self._accepts_before = accepts_before
        #: Each visit whose new arguments have been accepted, with their digest.
        self.accepted: list[list[Any]] = []
        #: These cover only the steps whose arguments have changed. The first maps each recorded
        #: call to its step's number, and the second does the same for each call that is made now.
        self._recorded_at: dict[tuple[str, ...], int] = {}
        self._asked_at: dict[tuple[str, ...], int] = {}

    def difference(self, asked: Signature, step: Recorded | None) -> str | None:
        """Say how the next step is another than the recorded one. With no `step`, it is new."""
        number, recorded = self.number, step and step.signature
        if recorded and not _is_same_step(asked, recorded):
            return f"step {number} was {describe(recorded)}, and is now {describe(asked)}"
        if asked.kind in WAIT_KINDS or (recorded and asked.digest == recorded.digest):
            return None
        if recorded and asked.shape and asked.digest[-16:] == recorded.digest[-16:]:
            return f"at step {number}, the calls in {describe(asked)} have changed places"
        other = self._recorded_at.get((*asked.names, asked.digest))
        if recorded:
            other = other or self._asked_at.get((*asked.names, recorded.digest))
            self._recorded_at[*asked.names, recorded.digest] = number
            self._asked_at[*asked.names, asked.digest] = number
        if other:
            return f"steps {other} and {number}, each {describe(asked)}, have changed places"
        return None

    def admits(self, asked: Signature, step: Recorded) -> bool:
        """Return whether the recorded result may be given to a request with these arguments."""
        recorded = step.signature.arguments
        if asked.arguments == recorded or not recorded.startswith(EXACT):
            return True
        self.accepted.append([step.visit, asked.arguments])
        return step.visit < self._accepts_before


def _is_same_step(asked: Signature, recorded: Signature) -> bool:
    if asked[:3] == recorded[:3]:
        return True
    return asked[:3] == (recorded.kind, list(map(paths.renamed, recorded.names)), recorded.shape)
