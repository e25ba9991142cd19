"""A large value that a durable function passes to several calls is encoded and stored once.

The first such job has it in its arguments. A later job's arguments begin with a line that says
where that is. They are then not JSON, so a worker of 0.2.0 blocks the job and misreads nothing.
"""

import pickle
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

from queuety import codec
from queuety.conf import settings
from queuety.db import Database, jobs
from queuety.db.records import JobRecord
from queuety.exceptions import Mismatch
from queuety.packing import MAX_DEPTH, Packer

MIN_SIZE = 8192
#: A run remembers where this many values are stored.
MAX_REMEMBERED = 4

_REFERENCE = "@"
#: A user's key that starts with `$` is given a second one, so no value is encoded like this.
_PLACEHOLDER = {"$known": 0}


class LargeValue(NamedTuple):
    value: object
    #: Comparing pickles is ten times quicker than encoding again. They are never loaded.
    pickled: bytes | None
    text: str
    digest: str

    def place_in(self, arguments: str) -> list[Any]:
        """Return its digest, and its start and length in encoded arguments, if they have it."""
        start = arguments.find(self.text[:100])
        is_there = start >= 0 and arguments.startswith(self.text, start)
        return [self.digest, start, len(self.text)] if is_there else []


class _Skipping(Packer):
    """Leaves a placeholder for a known value, unless that has changed since it was encoded."""

    def __init__(self, room: int, known: LargeValue) -> None:
        super().__init__(room)
        self._known = known
        self.has_skipped = False

    def pack(self, value: Any, depth: int) -> Any:
        known = self._known
        if value is not known.value or not known.pickled or _pickled(value) != known.pickled:
            return super().pack(value, depth)
        self.room -= len(known.text)
        self.has_skipped = True
        return _PLACEHOLDER


def encode(value: object, label: str, known: LargeValue | None) -> tuple[str, LargeValue | None]:
    """Encode as `codec.encode` does, and return the large value to know the next time."""
    limit = settings().max_state_bytes
    packer = _Skipping(limit, known) if known else Packer(limit)
    text = codec.encode_with(packer, value, label)
    if known and isinstance(packer, _Skipping) and packer.has_skipped:
        return codec.within_limit(text.replace(codec.dump(_PLACEHOLDER), known.text), label), known
    if len(text) < MIN_SIZE:
        return text, known
    bulk, packer.room = _bulk_of(value, limit - packer.room, packer), limit
    part = codec.dump(Packer.pack(packer, bulk, MAX_DEPTH))
    return text, LargeValue(bulk, _pickled(bulk), part, _digest(part))


def _bulk_of(value: Any, size: int, packer: Packer) -> object:
    """Return the innermost part that has much of a value's size."""
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    for item in items:
        packed = packer.large.get(id(item))
        own = packed.size if packed else len(item) if type(item) in (str, bytes) else 0
        if own > size / 3:
            return _bulk_of(item, own, packer)
    return value


def _pickled(value: object) -> bytes | None:
    with suppress(Exception):
        return pickle.dumps(value)
    return None


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]


def store_once(job: JobRecord, place: list[Any], stored: dict[str, list[int]]) -> None:
    """Cut a value out of a new job's arguments if the run has `stored` it, or else note it."""
    (digest, start, length), text = place, job.arguments or ""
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
    """Return a job's arguments with the value that an earlier job has stored.

    If that job has been deleted, a report shows null instead, and the job cannot be run.
    """
    if not is_shortened(job):
        return job.arguments or ""
    reference, _, rest = (job.arguments or "")[1:].partition("\n")
    digest, visit, start, length, at = codec.load(reference)
    for part in jobs.parts_of_arguments(db, job.workflow_id or 0, visit, start, length):
        if _digest(part) == digest:
            return f"{rest[:at]}{part}{rest[at:]}"
    if not to_run:
        return f"{rest[:at]}null{rest[at:]}"
    raise Mismatch("The earlier job that holds a large value of its arguments has been deleted.")
