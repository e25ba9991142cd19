"""Erasing all the work that has some labels, in stages that retention shares.

Work is first stopped, which deletes its unfinished jobs. Its files go next, and the rows by which
it is found go last, so an erasure that is interrupted can be run again.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from django.apps import apps
from django.db.models import Q

from queuety import clock, undocumented
from queuety.batched import batched
from queuety.db import Database, catalogue, database, deleting, jobs, workers
from queuety.db.backends.base import PRIMARY, Lock
from queuety.db.deleting import JOBS_AT_ONCE, WORKFLOWS_AT_ONCE
from queuety.db.tables import JOBS, WORKFLOWS, table_name
from queuety.engine.definitions import family_of
from queuety.exceptions import InvalidContext, InvalidTransition
from queuety.jobs import artifacts
from queuety.jobs.context import running_claim
from queuety.jobs.tenants import Labels
from queuety.subjects import HAS_TENANT
from queuety.workflows.engine_state import EngineState

#: Work may start more work until it is stopped, so an erasure searches again, at most this often.
MAX_SEARCHES = 50
#: Runs of one definition have ids near each other, so this many on each side are searched first.
NEIGHBOURS = 5000
#: What the result counts, with its name there. Other rows, such as totals, go uncounted.
COUNTED = {
    "Workflow": "workflows",
    "Job": "jobs",
    "Schedule": "schedules",
    "PublishedEvent": "events",
    "files": "files",
}

T = TypeVar("T")


class Erasure:
    """Deletes the rows that match `where`, a filter on labels, in each table that has those."""

    def __init__(self, db: Database, where: Mapping[str, object]) -> None:
        self._db, self._where = db, Q(**where) & (Q() if "subject_id" in where else HAS_TENANT)
        models = [
            model.__name__
            for model in apps.get_app_config("queuety").get_models()
            if not model._meta.proxy and where.keys() <= {each.name for each in model._meta.fields}
        ]
        with_runs = {WORKFLOWS.name, *(table for table, _, _ in deleting.tables_of_workflows())}
        #: The models whose rows do not go with a workflow, such as schedules.
        self._others = [name for name in models if table_name(name) not in with_runs]
        self._deleted = Counter[str]()
        self._stopped = set[int]()
        #: The id of an erased run of each definition, by the definition's digest.
        self._digests: dict[str, int] = {}

    def count(self) -> dict[str, int]:
        """Return what `run` would delete."""
        ids = self._workflow_ids()
        files = sum(len(artifacts.paths_of(some)) for some in batched(ids, WORKFLOWS_AT_ONCE))
        counts = {name: len(self._find(name)) for name in self._others}
        return _named(counts | {"Workflow": len(ids), "Job": len(self._job_ids()), "files": files})

    def run(self, on_progress: Callable[[int], object] = lambda total: None) -> dict[str, int]:
        """Delete it all and return the counts. `on_progress` is told their total as it grows."""
        self._db.avoids_scans = not self._db.in_transaction  # A caller's settings are left alone.

        def erase() -> None:
            for _ in self._each_batch():
                on_progress(sum(_named(self._deleted).values()))

        erase()
        if (claim := running_claim.get(None)) and not jobs.existing(self._db, [claim.job.id]):
            # A handler that has erased itself must commit that, whatever it has dispatched.
            undocumented.before_next_commit(self._db.connection, lambda: None)
        if self._db.in_callers_transaction and not self._db.commits_by_hand:
            # Until the commit, running handlers still find their jobs, and go on writing.
            self._db.after_commit(erase)
        return _named(self._deleted)

    def _each_batch(self) -> Iterator[object]:
        db, earlier = self._db, self._stopped.copy()
        for _ in range(MAX_SEARCHES):
            for name in self._others:  # These go first, since a schedule makes work.
                for keys in batched(self._find(name), JOBS_AT_ONCE):
                    self._deleted[name] += len(keys)
                    yield db.rows(name).filter(pk__in=keys).delete()
            ids, job_ids = self._workflow_ids(), self._job_ids()
            if not (ids or job_ids or earlier):
                break
            yield from self._stop(ids, job_ids)
            for count in delete_stopped(db, {*ids, *earlier}, self._delete_files):
                self._deleted["Workflow"] += count
                yield count
            earlier = set()
        else:
            raise InvalidTransition(
                "More work is being dispatched as fast as it is erased. Stop that, and erase again."
            )
        if not db.in_callers_transaction:  # Workers and dispatches would wait for these locks.
            workers.forget_progress(db)
            yield from self._delete_definitions()

    def _find(self, name: str, **more: object) -> list[Any]:
        rows = self._db.rows(name).filter(self._where, **more)
        return sorted(rows.values_list("pk", flat=True))

    def _job_ids(self) -> list[int]:
        return self._find("Job", workflow=None)

    def _workflow_ids(self) -> list[int]:
        ids = self._find("Workflow")  # Children that 0.2.0 started have no subject of their own.
        return sorted({*ids, *deleting.descendants(self._db, ids, only_steps=False)})

    def _stop(self, ids: list[int], job_ids: list[int]) -> Iterator[object]:
        db = self._db
        self._stopped.update(ids)
        for some in batched(ids, WORKFLOWS_AT_ONCE):
            runs = db.rows("Workflow").filter(pk__in=some)
            self._digests.update(runs.values_list("definition_digest", "pk"))
            yield db.transact(partial(stop_workflows, db, some))
        for some in batched(job_ids, JOBS_AT_ONCE):
            count = db.transact(partial(deleting.delete_jobs, db, some, clock.now()))
            self._deleted["Job"] += count
            yield count
        db.notify()  # Slots may have been freed.

    def _delete_files(self, ids: list[int]) -> None:
        paths = artifacts.paths_of(ids)
        self._deleted["files"] += len(paths)
        if not self._db.in_callers_transaction:  # A rollback would not bring them back.
            for path in paths:
                artifacts.delete(path)

    def _delete_definitions(self) -> Iterator[bool]:
        """Delete the definitions that only erased runs had, since a builder may hold values."""
        db, runs, newest = self._db, self._db.rows("Workflow"), self._db.newest_id(WORKFLOWS)
        unused = set[str]()
        for digest, run_id in self._digests.items():
            near = runs.filter(pk__range=(run_id - NEIGHBOURS, run_id + NEIGHBOURS))
            for each in family_of(db, digest):
                same = {"name": each.name, "definition_digest": each.digest}
                if not (near.filter(**same).exists() or runs.filter(**same).exists()):
                    unused.add(each.digest)
                elif each.digest == digest:
                    break  # It keeps the definitions of its children too.
        yield from delete_definitions(db, unused, catalogue.definition_ids(db), newest)


def _named(counts: Mapping[str, int]) -> dict[str, int]:
    return {shown: counts.get(name, 0) for name, shown in COUNTED.items()}


def stop_workflows(db: Database, ids: Collection[int]) -> None:
    """End workflows so that nothing can revive them. The caller is in a transaction."""
    for some in batched(sorted(ids), WORKFLOWS_AT_ONCE):
        deleting.stop_workflows(db, some, EngineState(is_half_pruned=True).written(), clock.now())


def delete_stopped(
    db: Database, ids: Collection[int], before: Callable[[list[int]], None] = lambda ids: None
) -> Iterator[int]:
    """Delete stopped workflows in small transactions, and yield how many went in each.

    Children go first, since they are found through their parents.
    """

    def delete(some: list[int]) -> int | None:
        locked = deleting.lock_workflows(db, some, Lock.WAIT)
        return len(locked) if deleting.delete_workflows(db, some) else None

    for some in batched(sorted(ids, reverse=True), WORKFLOWS_AT_ONCE):
        before(some)
        while (count := db.transact(partial(delete, some))) is None:
            yield 0
        yield count


def delete_definitions(
    db: Database, unused: set[str], stored: Mapping[int, str], newest: int
) -> Iterator[bool]:
    """Delete definitions that no run up to the id `newest` has, unless another may start them."""
    # Deleting a parent frees its children for the next round.
    while unused and (free := unused - catalogue.child_digests(db)):
        unused = unused - free
        ids = [row_id for row_id, digest in stored.items() if digest in free]
        for some in batched(ids, catalogue.DEFINITIONS_AT_ONCE):
            db.transact(partial(catalogue.delete_unused, db, some, newest))
            yield True


def job_to_lock(db: Database, labels: Labels) -> int | None:
    """Return the job that a write with these labels must lock, so that no erasure misses the write.

    An erasure deletes the running handler's job and then searches again. So if the write commits
    with that job locked, either it is refused or the search finds it. In the handler's own
    transaction the lock could delay an expiry, so there it is put off until just before the commit.
    """
    claim = running_claim.get(None)
    # An atomic handler's writes are rolled back if its job has gone.
    if not (claim and labels.overlap(claim.job)) or claim.options.atomic:
        return None
    if not db.in_callers_transaction:
        return claim.job.id

    def before_commit() -> None:
        if running_claim.get(None) is claim:  # After a rollback, it may be another's commit.
            _lock_or_refuse(db, claim.job.id)

    undocumented.before_next_commit(db.connection, before_commit)
    return None


def unless_erased(labels: Labels, write: Callable[[], T]) -> T:
    """Write rows, unless they would inherit from a handler that is erased."""
    if not (job_id := job_to_lock(db := database(), labels)):
        return write()

    def write_and_lock() -> T:
        written = write()
        _lock_or_refuse(db, job_id)
        return written

    return db.transact(write_and_lock)


def _lock_or_refuse(db: Database, job_id: int) -> None:
    if not db.ids(JOBS, PRIMARY, f"id = {job_id:d}", (), Lock.WAIT):
        raise InvalidContext("This handler's work has been erased, so it cannot start more.")
