"""A large value that a durable function passes to several calls is encoded and stored once.

The value is stored in the run's input if it came from there, and otherwise in the arguments of the
first job that takes it. The arguments of the other jobs begin with a line that says where it is.
They are then not JSON, so a worker of 0.2.0 blocks the job and misreads nothing.
"""

import pickle
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

from queuety import codec
from queuety.conf import settings
from queuety.db import Database, jobs, workflows
from queuety.db.records import JobRecord, WorkflowRecord
from queuety.exceptions import Mismatch
from queuety.packing import MAX_DEPTH, Packer

MIN_SIZE = 8192
#: A run remembers where this many values are stored.
MAX_REMEMBERED = 4
#: A dict or a list with more items than this is not searched for a large part.
MAX_COMPARED = 100

_REFERENCE = "@"
#: This takes the place of a job's visit, for a value that is part of the run's input.
_INPUT = -1
#: A user's key that starts with `$` is given a second one, so no value is encoded like this.
_PLACEHOLDER = {"$known": 0}


class LargeValue(NamedTuple):
    value: object
    #: Comparing pickles is ten times quicker than encoding again. They are never loaded.
    pickled: bytes
    #: These are empty for a part of the input, until the function passes that part to a call.
    text: str = ""
    digest: str = ""

    def encoded_as(self, text: str) -> "LargeValue":
        return self._replace(text=text, digest=_digest(text))

    def place_in(self, arguments: str) -> list[Any]:
        """Return its digest, and its start and length in encoded arguments, if they have it."""
        start = _find(self.text, arguments)
        return [] if start is None else [self.digest, start, len(self.text)]


class _Skipping(Packer):
    """Leaves a placeholder for a known value, unless that has changed since it was noted."""

    def __init__(self, room: int, known: LargeValue) -> None:
        super().__init__(room)
        self.known = known
        self.has_skipped = False

    def pack(self, value: Any, depth: int) -> Any:
        known = self.known
        if value is not known.value or not known.pickled or _pickled(value) != known.pickled:
            return super().pack(value, depth)
        if not known.text:
            self.known = known.encoded_as(codec.dump(value))
        self.room -= len(self.known.text)
        self.has_skipped = True
        return _PLACEHOLDER


def of_input(text: str, decoded: object) -> LargeValue | None:
    """Return the largest part of a large input, if the input has only JSON's types.

    Such a part can be encoded later without being checked or converted.
    """
    if len(text) < MIN_SIZE or codec.may_have_tags(text):
        return None
    return _bulk_of(LargeValue(decoded, b""))


def encode(value: object, label: str, known: LargeValue | None) -> tuple[str, LargeValue | None]:
    """Encode as `codec.encode` does, and return the large value to know the next time."""
    limit = settings().max_state_bytes
    packer = _Skipping(limit, known) if known else Packer(limit)
    text = codec.encode_with(packer, value, label)
    if isinstance(packer, _Skipping) and packer.has_skipped:
        text = text.replace(codec.dump(_PLACEHOLDER), packer.known.text)
        return codec.within_limit(text, label), packer.known
    if len(text) < MIN_SIZE:
        return text, known
    bulk, packer.room = _bulk_of(LargeValue(value, b"")), limit
    return text, bulk.encoded_as(codec.dump(Packer.pack(packer, bulk.value, MAX_DEPTH)))


def _bulk_of(whole: LargeValue) -> LargeValue:
    """Return the innermost part that has much of a value's size."""
    items: Any = whole.value.values() if type(whole.value) is dict else whole.value
    if type(whole.value) in (dict, list, tuple) and 0 < len(items) <= MAX_COMPARED:
        parts = [LargeValue(item, _pickled(item)) for item in items]
        largest = max(parts, key=lambda part: len(part.pickled))
        if len(largest.pickled) > max(MIN_SIZE, sum(len(part.pickled) for part in parts)) / 3:
            return _bulk_of(largest)
    return whole


def _pickled(value: object) -> bytes:
    with suppress(Exception):
        return pickle.dumps(value)
    return b""


def _find(part: str, whole: str) -> int | None:
    start = whole.find(part[:100])  # Preparing a search for all of it would take far longer.
    return start if start >= 0 and whole.startswith(part, start) else None


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]


def store_once(
    db: Database,
    run: WorkflowRecord,
    job: JobRecord,
    place: list[Any],
    stored: dict[str, list[int]],
) -> None:
    """Cut a value out of a new job's arguments if the run has it already. Note where it is."""
    (digest, start, length), text = place, job.arguments or ""
    if digest not in stored and run.state_size >= length:
        given = workflows.input_at(db, run.id, job.visit)
        if (found := _find(text[start : start + length], given)) is not None:
            stored[digest] = [_INPUT, found]
    if earlier := stored.get(digest):
        reference = codec.dump([digest, *earlier, length, start])
        job.arguments = f"{_REFERENCE}{reference}\n{text[:start]}{text[start + length :]}"
    else:
        stored[digest] = [job.visit, start]
    if len(stored) > MAX_REMEMBERED:
        del stored[next(iter(stored))]


def is_shortened(job: JobRecord) -> bool:
    return (job.arguments or "").startswith(_REFERENCE)


def whole_arguments(db: Database, job: JobRecord, *, to_run: bool = False) -> str:
    """Return a job's arguments with the value that is stored elsewhere.

    If that value has been deleted, a report shows null instead, and the job cannot be run.
    """
    if not is_shortened(job):
        return job.arguments or ""
    reference, _, rest = (job.arguments or "")[1:].partition("\n")
    digest, visit, start, length, at = codec.load(reference)
    if visit == _INPUT:
        parts = [workflows.input_at(db, job.workflow_id or 0, job.visit)[start : start + length]]
    else:
        parts = jobs.parts_of_arguments(db, job.workflow_id or 0, visit, start, length)
    for part in parts:
        if _digest(part) == digest:
            return f"{rest[:at]}{part}{rest[at:]}"
    if not to_run:
        return f"{rest[:at]}null{rest[at:]}"
    raise Mismatch("The row that holds a large value of its arguments has been deleted.")
