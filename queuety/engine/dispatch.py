"""Inserting new workflows and jobs, through the caller's connection."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import TypeVar

from django.db import Error, IntegrityError

from queuety import codec
from queuety.batched import batched
from queuety.db import Database, catalogue, database, run_keys, unique_keys
from queuety.db.backends.base import Lock
from queuety.db.records import JobRecord
from queuety.db.tables import JOBS
from queuety.durations import positive, valid_moment
from queuety.engine import limits
from queuety.engine.debounce import merge_into_waiting
from queuety.engine.erasure import job_to_lock, unless_erased
from queuety.engine.launch import Launched, NewRun, Origin
from queuety.engine.log_events import log_failed_starts
from queuety.engine.unit_of_work import start_in_one_statement, start_runs
from queuety.exceptions import InvalidContext, InvalidState, InvalidValue
from queuety.jobs import lifecycle
from queuety.jobs.debounce import is_debounced
from queuety.jobs.keys import KEY_SHOWN, as_text, valid_key
from queuety.jobs.middleware import captured_context
from queuety.jobs.tenants import Labels, active_labels, active_tenant, key_digest
from queuety.subjects import Subject
from queuety.text import brief, printable
from queuety.workflows.context import Position
from queuety.workflows.definition import Definition
from queuety.workflows.engine_state import EngineState

KEYS_AT_ONCE = 250
MAX_BULK_BYTES = 512 * 2**20

T = TypeVar("T")


def dispatch(
    definitions: Sequence[Definition],
    state: object,
    deadline: object,
    key: object,
    subject: object,
    run_at: object,
    unique_key: object,
) -> int:
    origin = _origin(deadline, run_at, None if subject is None else Subject.of(subject))
    run = (origin, encode_state(state, "the state"))
    if key is None and unique_key is None:
        held = job_to_lock(db := database(), origin.labels)
        if new_id := start_in_one_statement(db, definitions, run, held):
            return new_id
    return unless_erased(origin.labels, partial(_start, definitions, run, key, unique_key))


def _start(definitions: Sequence[Definition], run: NewRun, key: object, unique_key: object) -> int:
    insert = partial(_insert, db := database(), definitions, [run])
    if unique_key is not None:
        insert = partial(_insert_unique, db, definitions, run, valid_key(unique_key, "unique_key"))
    if key is None:
        return ids_of(db.transact(insert, batched=True))[0]
    if not isinstance(key, str):
        raise InvalidValue(f"idempotency_key must be a string, not {brief(key)}.")
    digest = key_digest(run[0].labels.tenant, definitions[0].name, key)
    return _dispatch_once(db, digest, key, insert)


def find(name: str, key: object) -> int | None:
    db, digests = database(), digests_of(active_tenant(), name, as_text(key))
    return max(filter(None, (run_keys.holder(db, digest) for digest in digests)), default=None)


def digests_of(tenant: str, name: str, key: str) -> list[str]:
    """Return the digests that a text has as a workflow's idempotency key and as its unique key."""
    return [key_digest(tenant, name, key), _unique_digest(tenant, name, key)]


def _unique_digest(tenant: str, name: str, key: str) -> str:
    return key_digest(tenant, f"unique\t{name}", key)  # No workflow's name has a tab.


def prepare(definitions: Sequence[Definition], state: object) -> Callable[[], int]:
    """Run the project's code that a dispatch needs, and return a function that only writes."""
    run, db = (_origin(None, None), encode_state(state, "the state")), database()
    return lambda: ids_of(_insert(db, definitions, [run]))[0]


def dispatch_many(
    definitions: Sequence[Definition], states: Iterable[object], deadline: object, run_at: object
) -> list[int]:
    origin = _origin(deadline, run_at)
    encoded = (encode_state(state, f"states[{n}]") for n, state in enumerate(states))
    runs = [(origin, state) for state in within_bulk_limit(encoded, len)]
    insert = partial(_insert, db := database(), definitions, runs)
    write = partial(db.transact, insert, batched=True)
    return ids_of(unless_erased(origin.labels, write)) if runs else []


def within_bulk_limit(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[T]:
    """Yield what a `dispatch_many` has encoded, until that is more than it may hold in memory."""
    size = 0
    for item in items:
        if (size := size + size_of(item)) > MAX_BULK_BYTES:
            raise InvalidValue(
                f"dispatch_many takes at most {MAX_BULK_BYTES // 2**20} MiB of states or "
                "arguments, and was given more. Pass them in several parts."
            )
        yield item


def _origin(given_deadline: object, given_run_at: object, about: Subject | None = None) -> Origin:
    deadline = _valid_override(given_deadline)
    run_at = None if given_run_at is None else valid_moment(given_run_at, "run_at")
    if run_at and isinstance(deadline, datetime) and deadline <= run_at:
        raise InvalidValue(
            f"The deadline, {deadline}, must be later than run_at, {run_at}. A deadline that is a "
            "timedelta counts from run_at."
        )
    return Origin(captured_context(), active_labels(about), deadline=deadline, run_at=run_at)


def ids_of(launched: Launched) -> list[int]:
    """Return the ids of new workflows, and log those that have failed already."""
    log_failed_starts(launched.failed)
    return launched.ids


def _insert_unique(
    db: Database, definitions: Sequence[Definition], run: NewRun, key: str
) -> Launched:
    digest = _unique_digest(run[0].labels.tenant, definitions[0].name, key)
    # The first read takes no lock, so callers who only find a holder do not wait in turn.
    if holder := run_keys.unfinished_holder(db, digest) or run_keys.lock_unique(db, digest, key):
        return Launched([holder])
    run[0].position = Position(memo=EngineState(unique_digest=digest).written())
    launched = _insert(db, definitions, [run])
    run_keys.hand_over(db, digest, launched.ids[0])
    return launched


def _dispatch_once(db: Database, digest: str, key: str, insert: Callable[[], Launched]) -> int:
    if db.in_transaction:
        db.reserve_writing()
    if first := run_keys.holder(db, digest):
        return first

    def insert_with_key() -> Launched:
        launched = insert()
        run_keys.take(db, digest, printable(key, KEY_SHOWN), launched.ids[0])
        return launched

    try:
        return ids_of(db.transact(insert_with_key))[0]
    except IntegrityError as error:
        if first := run_keys.holder(db, digest, Lock.LATEST):
            return first
        raise InvalidContext(
            f"The idempotency key {brief(key)} was taken after this transaction began, and its "
            "isolation level hides that workflow. Try the transaction again."
        ) from error


def _insert(db: Database, definitions: Sequence[Definition], runs: list[NewRun]) -> Launched:
    """Start runs of the first definition. The others are of the workflows that it may start."""
    for definition in definitions:
        catalogue.keep_definition(db, definition.digest, definition.content)
    return start_runs(db, definitions[0], runs)


def encode_state(state: object, label: str) -> str:
    if state is None:
        return codec.EMPTY
    if not isinstance(state, dict):
        raise InvalidState(f"Cannot store {label}: it must be a dict, not {type(state).__name__}.")
    return codec.encode(state, label)


def _valid_override(deadline: object) -> datetime | timedelta | None:
    if deadline is None:
        return None
    if isinstance(deadline, datetime):
        return valid_moment(deadline, "A deadline")
    if isinstance(deadline, timedelta):
        return positive(deadline, "deadline")
    raise InvalidValue(f"deadline must be an aware datetime or a timedelta, not {brief(deadline)}.")


def dispatch_jobs(jobs: Sequence[JobRecord]) -> list[int]:
    """Insert calls of one function, all or none. Return the id of the job that runs each."""
    if not jobs:
        return []
    db, first, labels = database(), jobs[0], Labels.of(jobs[0])
    for job in jobs:
        if job.limits or job.run_at > job.created_at:
            lifecycle.enqueue(job, job.created_at)
    if len(jobs) == 1 and not (first.limits or first.unique_digest):
        # One statement is atomic by itself, and can hold the handler's job while it runs.
        if not (held := job_to_lock(db, labels)):
            return _insert_jobs(db, jobs)
        try:
            if db.insert_while_locking(JOBS, first, held):
                db.notify()
                return [first.id]
        except Error as error:
            if db.in_transaction or not db.is_contention(error):  # A transaction is retried.
                raise
    write = _insert_unless_held if any(job.unique_digest for job in jobs) else _insert_jobs
    if is_debounced(jobs[0]):
        write = _insert_or_merge
    return unless_erased(labels, lambda: db.transact(lambda: write(db, jobs), batched=True))


def _insert_jobs(db: Database, jobs: Sequence[JobRecord]) -> list[int]:
    if jobs:
        db.insert(JOBS, jobs)
        limits.update_slots(db, jobs, jobs[0].created_at)
        db.notify()
    return [job.id for job in jobs]


def _insert_unless_held(db: Database, jobs: Sequence[JobRecord]) -> list[int]:
    firsts = {job.unique_digest: job for job in reversed(jobs) if job.unique_digest}
    holders: dict[str, int] = {}
    for some in batched(sorted(firsts), KEYS_AT_ONCE):
        # The first read takes no lock, so callers who only find a holder do not wait in turn.
        holders |= unique_keys.holders(db, some)
        if free := [digest for digest in some if digest not in holders]:
            holders |= unique_keys.lock(db, free)
    taken = {digest: job for digest, job in firsts.items() if digest not in holders}
    _insert_jobs(db, [j for j in jobs if not j.unique_digest or taken.get(j.unique_digest) is j])
    unique_keys.hand_over(db, new_holders := {digest: job.id for digest, job in taken.items()})
    holders |= new_holders
    return [holders[job.unique_digest] if job.unique_digest else job.id for job in jobs]


def _insert_or_merge(db: Database, jobs: Sequence[JobRecord]) -> list[int]:
    lasts = {job.unique_digest or "": job for job in jobs}
    ids: dict[str, int] = {}
    for some in batched(sorted(lasts), KEYS_AT_ONCE):
        ids |= merge_into_waiting(db, {digest: lasts[digest] for digest in some})
    new = {digest: job for digest, job in lasts.items() if digest not in ids}
    _insert_jobs(db, [*new.values()])
    unique_keys.hand_over(db, new_ids := {digest: job.id for digest, job in new.items()})
    ids |= new_ids
    return [ids[job.unique_digest or ""] for job in jobs]
