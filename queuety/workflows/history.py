"""Deriving an earlier state from what each visit to a step returned. No I/O."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from queuety import codec
from queuety.db.records import StepRecord
from queuety.statuses import StepStatus
from queuety.workflows.definition import Definition

PASSED = (StepStatus.COMPLETED, StepStatus.SKIPPED)
#: The key under which the output of a durable function's step has its `Signature`.
SIGNATURE = "_step"
_SIGNED = f'{{"{SIGNATURE}":'
#: Begins a digest that a replay must repeat. Those that 0.2.0 recorded lack it.
EXACT = "="
#: The keys under which such an output has the values that `set_state` merged with its step.
SET_PUBLIC, SET_PRIVATE = "state", "_state"
WAIT_KINDS = ("sleep", "signal", "decision", "event", "race")
_WAITS = tuple(f'{_SIGNED}["{kind}"' for kind in WAIT_KINDS)


class Signature(NamedTuple):
    """What a durable function asked for at one step. A replay must ask for the same."""

    #: "job", "workflow", "gather", "continue", or one of `WAIT_KINDS`.
    kind: str
    #: The paths of what it calls, or the name of what it waits for.
    names: list[str]
    #: For a gather, the number of calls and a digest of which function each one calls.
    #: For a race, the kind of each step in it.
    shape: str
    #: A digest of all else that the request says, such as arguments, a duration or a timeout.
    arguments: str
    #: A random value that tells which copy of the function, in which process, asked.
    token: str

    @classmethod
    def read(cls, text: str) -> "Signature":
        return cls(*codec.load(text))

    @property
    def digest(self) -> str:
        return self.arguments.removeprefix(EXACT)

    def written(self) -> str:
        # The digest and the token are hexadecimal, so they need no escaping.
        start = _written_start(self.kind, self.shape, *self.names)
        return f'{start},"{self.arguments}","{self.token}"]'


@lru_cache(maxsize=1024)
def _written_start(kind: str, shape: str, *names: str) -> str:
    return codec.dump([kind, names, shape])[:-1]


def token_in(signature: str) -> str:
    return signature.rsplit('"', 2)[1]


def with_signature(output: str, signature: str) -> str:
    if has_signature(output):
        return output
    return f"{_SIGNED}{signature}{'' if output == codec.EMPTY else ','}{output[1:]}"


def signature_in(output: str) -> Signature:
    return Signature.read(output.removeprefix(_SIGNED))


def with_arguments(text: str, arguments: str) -> str:
    """Return a signature, or an output that has one, with another digest of its arguments."""
    return text.replace(f'"{signature_in(text).arguments}"', f'"{arguments}"', 1)


def has_signature(output: str) -> bool:
    return output.startswith(_SIGNED)


def is_awaited_wait(output: str) -> bool:
    """Return whether this output, or its beginning, is that of a durable function's wait."""
    return output.startswith(_WAITS)


def with_values(output: str, values: str) -> str:
    """Add what `set_state` has set to a signed output. Private values stay under a private key."""
    private = codec.only(values, lambda key: key.startswith("_"))
    for key, part in ((SET_PUBLIC, codec.without_private_keys(values)), (SET_PRIVATE, private)):
        if part != codec.EMPTY:
            output = codec.with_changes(output, codec.under(key, part))
    return output


def values_set_by(visits: list[StepRecord]) -> codec.State:
    """Return what `set_state` set with these steps. `continue_as_new` has all earlier values."""
    values: codec.State = {}
    for text in (each.encoded_output for each in visits):
        if f'"{SET_PUBLIC}":' in text or f'"{SET_PRIVATE}":' in text:
            output = codec.decode(text)
            values |= output.get(SET_PUBLIC, {}) | output.get(SET_PRIVATE, {})
    return values


def state_after_visit(
    definition: Definition, first_state: str, visits: list[StepRecord], last: int
) -> tuple[codec.State, list[list[str]]]:
    """Return a builder's state after a visit, and what `prune_state_after` remembered then."""
    state, recent = codec.decode(first_state), list[list[str]]()
    payload_keys = set(state)
    for visit in line_to(visits, last):
        state.update(output := codec.decode(visit.encoded_output))
        step = definition.step_at(visit.step_index)
        produced = visit.status is StepStatus.COMPLETED and (not step or step.produces)
        if produced and (window := definition.prune_state_after):
            recent = [*recent, list(output)][-window:]
            kept = payload_keys.union(*recent)
            state = {key: value for key, value in state.items() if key in kept}
    return state, recent


def line_to(visits: list[StepRecord], last: int) -> list[StepRecord]:
    """Return the visits whose outputs made the state as it was after `last`, oldest first."""
    spans = spans_to(visits, last)
    return [each for each in visits if any(each.visit in s for s in spans) and is_passed(each)]


def spans_to(visits: list[StepRecord], last: int) -> list[range]:
    """Return the visits up to `last` that no rewind has left behind. Only the marks are needed."""
    spans = []
    for visit in reversed(visits):
        if visit.visit <= last and visit.status is StepStatus.REWOUND:
            spans.append(range(visit.visit + 1, last + 1))
            last = codec.decode(visit.encoded_output)["visit"]
    return [range(last + 1), *reversed(spans)]


def is_passed(visit: StepRecord) -> bool:
    """Return whether the workflow went on from a visit. A durable function can catch a failure."""
    output = visit.encoded_output
    return visit.status in PASSED or (
        visit.status is StepStatus.FAILED
        and has_signature(output)
        and "error" in codec.keys(output)
    )


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A workflow's state and position just after one visit."""

    visit: StepRecord
    state: codec.State
    #: Where it went from there, which a jump may have decided.
    next_index: int
    #: What `prune_state_after` remembered then.
    recent_keys: list[list[str]]


def rewind_mark(visit: int, left_index: int) -> str:
    """Return the output of the row that marks a rewind to a visit, from the step at this index."""
    return codec.encode({"visit": visit, "left_index": left_index})
