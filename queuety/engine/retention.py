"""Deleting what has been finished for longer than QUEUETY["RETENTION"] allows."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property, partial

from queuety import clock, codec
from queuety.batched import batched
from queuety.conf import settings
from queuety.db import Database, catalogue, deleting, events, pruning, workflows
from queuety.db.backends.base import Lock
from queuety.db.tables import JOBS, WORKFLOWS
from queuety.engine import erasure
from queuety.engine.definitions import family_of
from queuety.jobs import artifacts
from queuety.statuses import ENDED, JobStatus
from queuety.workflows.definition import DefinitionNode
from queuety.workflows.start_times import continued_at
from queuety.workflows.steps.base import Step

#: A sweep for unused definitions and orphaned files reads every workflow and lists the storage.
SWEEP_INTERVAL = timedelta(hours=1)
#: A sweep is rare, so `--once` spends this many times as long on files as on rows.
_FILE_SWEEP_FACTOR = 10

logger = logging.getLogger("queuety.workflows")


class Pruning:
    """One pass over the tables, in small transactions. With `dry_run`, it only counts.

    It ends with a sweep, which a `periodic` pass leaves out if there has been one lately.
    """

    def __init__(
        self,
        db: Database,
        ages: Mapping[str, timedelta],
        dry_run: bool = False,
        *,
        periodic: bool = False,
    ) -> None:
        self._sweep_interval = min([SWEEP_INTERVAL, *ages.values()]) if periodic else None
        self._db = db
        self._dry_run = dry_run
        self._cutoffs = {status: clock.now() - age for status, age in ages.items()}
        self._batches = self._each_batch()
        #: By kind and status, such as "completed jobs".
        self.deleted: Counter[str] = Counter()
        #: In a dry run, the workflows that would be gone by now.
        self._counted: set[int] = set()

    def next_batch(self) -> bool:
        """Do one batch. Return False once the pass is over. An error ends the pass too."""
        return next(self._batches, False)

    def _each_batch(self) -> Iterator[bool]:
        yield from self.old_rows()
        if self.begin_sweep():
            yield from self.unused_definitions()
            yield from self.orphaned_files()

    def old_rows(self) -> Iterator[bool]:
        db = self._db
        for status, cutoff in self._cutoffs.items():
            if status in (JobStatus.COMPLETED, JobStatus.BURIED):
                for ids in pruning.finished(db, JOBS, status, cutoff):
                    delete = partial(self._delete_jobs, ids, status, cutoff)
                    count = len(ids) if self._dry_run else db.transact(delete)
                    self.deleted[f"{status} jobs"] += count
                    yield True
            delete_events = partial(events.delete_old, db, cutoff, dry_run=self._dry_run)
            while status == "events" and (count := db.transact(delete_events)):
                self.deleted[status] += count
                yield True
                if self._dry_run:
                    break
            if status in ENDED:
                for ids in pruning.finished(db, WORKFLOWS, status, cutoff):
                    yield from self._delete_workflows(ids, status, cutoff)
                    yield True
        # These belong to no run, so they stay for as long as any work does.
        if ages := settings().retention.values():
            old = db.rows("AuditRecord").filter(created_at__lte=clock.now() - max(ages))
            if count := old.count():
                self.deleted["audit records"] += count if self._dry_run else old.delete()[0]

    def _delete_jobs(self, ids: list[int], status: str, cutoff: datetime) -> int:
        old = pruning.lock_finished(self._db, JOBS, ids, status, cutoff)
        return deleting.delete_jobs(self._db, old, clock.now())

    def _delete_workflows(self, ids: list[int], status: str, cutoff: datetime) -> Iterator[bool]:
        db, going = self._db, self._unneeded(ids) - self._counted

        def begin() -> tuple[set[int], bool]:
            """Return what is to go, and whether one transaction has been enough."""
            old = pruning.lock_finished(db, WORKFLOWS, [*going.intersection(ids)], status, cutoff)
            locked = self._unneeded(old, lock=True)
            if len(locked) == len(old) and deleting.delete_workflows(db, locked):
                return locked, True
            erasure.stop_workflows(db, locked)
            return locked, False

        is_done = self._dry_run or not going
        if is_done:
            self._counted |= going
        else:
            going, is_done = db.transact(begin)
        self.deleted[f"{status} workflows"] += len(going.intersection(ids))
        self.deleted["child workflows"] += len(going.difference(ids))
        if not is_done:
            yield True
            yield from (True for _ in erasure.delete_stopped(db, going))

    def _unneeded(self, ids: list[int], *, lock: bool = False) -> set[int]:
        """Return the workflows that may go, with the children that they ran as steps.

        A child that is still needed keeps its parent. With `lock`, so does one that is locked.
        """
        db = self._db
        parents = deleting.descendants(db, ids, only_steps=True)
        kept = set(parents) if lock else set()
        for some in batched(sorted(kept), deleting.WORKFLOWS_AT_ONCE):
            kept.difference_update(deleting.lock_workflows(db, some, Lock.SKIP))
        family = {*ids, *parents}
        kept.update(pruning.needed(db, family), family & self._awaited)
        for child in sorted(parents, reverse=True):  # A child has a higher id than its parent.
            if child in kept:
                kept.add(parents[child])
        going = set(ids) - kept
        for child, ended_at, memo in pruning.with_unfinished_parent(db, ids):
            if not (ended_at and (anew := continued_at(memo)) and ended_at < anew):
                going.discard(child)
        for child in sorted(parents):
            if parents[child] in going:
                going.add(child)
        return going

    def begin_sweep(self) -> bool:
        """Return whether this pass is to sweep."""
        interval = self._sweep_interval
        return bool(self._cutoffs) and (
            interval is None or pruning.begin_sweep(self._db, clock.now(), interval)
        )

    def unused_definitions(self) -> Iterator[bool]:
        """Delete the definitions that no stored workflow has, and that no other one may start."""
        if self._dry_run:
            return
        db = self._db
        stored, newest = catalogue.definition_ids(db), db.newest_id(WORKFLOWS)
        unused = set(stored.values())
        for used in catalogue.digests_of_runs(db, newest):
            unused -= used
            if not unused:
                return
            yield True
        yield from erasure.delete_definitions(db, unused, stored, newest)

    def orphaned_files(self) -> Iterator[bool]:
        """Delete the files of artifacts that were never recorded, and empty folders."""
        try:
            for count in artifacts.sweep(dry_run=self._dry_run):
                self.deleted["orphaned files"] += count
                yield True
        except Exception as error:  # Each storage has errors of its own.
            if self._db.is_transient(error):
                raise
            logger.warning("Could not look for orphaned artifacts: %r", error)

    @cached_property
    def _awaited(self) -> set[int]:
        """Every workflow that an unfinished one names in a wait, even one that is still ahead."""
        db, awaited = self._db, set[int]()
        steps = (each for each in DefinitionNode.kinds.values() if issubclass(each, Step))
        kinds = [each.kind for each in steps if each.names_workflows or each.starts_workflows]
        digests = pruning.definitions_with(db, kinds)
        waits_in = {digest: found for digest in digests if (found := _waits(db, digest))}
        for digest, sizes in pruning.unfinished_with(db, waits_in).items():
            waits = waits_in[digest]
            for batch in workflows.batches(sizes):
                for state in workflows.states_of(db, batch).values():
                    for wait in waits:
                        # Its key may not be in the state yet, or the state may be damaged.
                        with suppress(Exception):
                            awaited.update(wait.named_workflows(codec.decode(state)))
        return awaited


def _waits(db: Database, digest: str) -> list[Step]:
    """Return the steps that name workflows, in a definition and in the children it may start."""
    steps = [step for definition in family_of(db, digest) for step in definition.steps]
    return [step for step in steps if step.names_workflows]


def prune_for_a_moment(db: Database, seconds: float = 1) -> None:
    """Prune for about a second, on a host where no worker stays running."""
    pass_, stop_at = Pruning(db, settings().retention, periodic=True), math.inf
    for _ in pass_.old_rows():
        if time.monotonic() >= stop_at:
            return
        if pass_.deleted.total():  # Rows that must stay do not count, or they could hide the rest.
            stop_at = min(stop_at, time.monotonic() + seconds)
    if pass_.begin_sweep():
        for _ in pass_.unused_definitions():
            pass
        stop_at = time.monotonic() + seconds * _FILE_SWEEP_FACTOR
        for _ in pass_.orphaned_files():
            if time.monotonic() >= stop_at:
                return
