"""The second part of a deadline check: warning of misses, counting results, and expiring jobs.

A worker runs it on another thread than the first part, so that it never delays an expiry.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial

from queuety import clock, codec
from queuety.db import Database, jobs, metrics, risks
from queuety.db.backends.base import Lock
from queuety.db.metrics import ALWAYS, OVER, Amounts, Cell, Series
from queuety.db.records import DeadlineResultRecord, WorkflowRecord
from queuety.db.tables import DEADLINE_RESULTS, SLA_RESULTS, STATELESS_WORKFLOWS
from queuety.engine.definitions import read_definition
from queuety.engine.unit_of_work import UnitOfWork, run_isolating_failures, transact
from queuety.jobs import lifecycle
from queuety.statuses import Risk
from queuety.workflows import forecast, urgency
from queuety.workflows.forecast import History, Sample

#: One transaction reads the times of about this many visits.
VISITS_AT_ONCE = 20_000
#: So the times in one bucket of `SLA_TIMES` differ by less than a fifth.
BUCKETS_PER_DOUBLING = 4

_HOUR = timedelta(hours=1)


class Forecaster:
    """Forecasts runs, and reads each workflow's history only once."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._histories: dict[str, History] = {}

    def expected_at(self, run: WorkflowRecord) -> datetime | None:
        if not run.deadline_at or run.finished_at:
            return None
        definition = read_definition(self._db, run.definition_digest)
        if (name := definition.name) not in self._histories:
            self._histories[name] = forecast.read_history(risks.recent_runs(self._db, name))
        return forecast.expected_at(run, definition, self._histories[name], clock.now())


class RiskCheck:
    """One check, made a batch at a time."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._batches = self._each_batch()
        self._forecaster = Forecaster(db)
        #: How many completed runs of each workflow it has added to that workflow's history.
        self._sampled = Counter[str]()
        self.marked = 0

    def next_batch(self) -> bool:
        """Do one batch. Return False once the check is over. An error ends the check too."""
        return next(self._batches, False)

    def finish(self) -> None:
        while self.next_batch():
            pass

    def _each_batch(self) -> Iterator[bool]:
        db = self._db
        certain = risks.certain(db)
        for start in range(0, len(certain), risks.BATCH):
            run_isolating_failures(db, certain[start : start + risks.BATCH], self._mark)
            yield True
        while transact(db, self._expire_jobs):
            yield True
        yield from self._count_all()
        self._forecaster = Forecaster(db)
        for group in risks.groups(db):
            last, by = None, clock.now() + group.horizon
            while runs := risks.due_members(db, group, last, by):
                if ids := [run.id for run in runs if self._needs_a_mark(run)]:
                    run_isolating_failures(db, ids, self._mark)
                last = runs[-1]
                yield True
        if self.marked:  # The runs that were found to be late have missed their deadlines.
            yield from self._count_all()

    # Warning

    def _needs_a_mark(self, run: WorkflowRecord) -> bool:
        if run.finished_at:  # A release that had no marks has ended it, and left its mark.
            return True
        return urgency.waits_past_deadline(run, clock.now()) or bool(self._expected_if_late(run))

    def _expected_if_late(self, run: WorkflowRecord) -> datetime | None:
        if not (run.deadline_at and run.deadline_at > clock.now() and urgency.could_expire(run)):
            return None
        expected_at = self._forecaster.expected_at(run)
        return expected_at if expected_at and expected_at > run.deadline_at else None

    def _mark(self, unit: UnitOfWork, ids: list[int]) -> None:
        """Judge runs again under their locks. One that is locked is left to the next check."""
        for ctx in unit.lock(ids, Lock.SKIP).values():
            expected_at = self._expected_if_late(ctx.run)
            if expected_at or urgency.waits_past_deadline(ctx.run, ctx.now):
                ctx.check_readable()  # Otherwise its handler would never be told.
                urgency.warn(ctx, expected_at)
                self.marked += 1
            elif ctx.run.risk == Risk.CERTAIN:
                ctx.run.risk = Risk.WATCHED

    def _expire_jobs(self, unit: UnitOfWork) -> bool:
        for job in jobs.past_expiry(self._db, unit.now, risks.BATCH):
            unit.events += lifecycle.expire(unit.jobs.setdefault(job.id, job), unit.now)
        return len(unit.jobs) == risks.BATCH

    # Counting

    def _count_all(self) -> Iterator[bool]:
        db = self._db
        for last_id, count in (
            (db.newest_id(DEADLINE_RESULTS), self._count_results),
            (db.newest_id(SLA_RESULTS), self._count_slas),
        ):
            while last_id and db.transact(partial(count, last_id)):
                yield True

    def _count_slas(self, last_id: int) -> bool:
        """Count a miss when it is told, as its clock may never end, and the time used later."""
        results, amounts = risks.lock_results(self._db, SLA_RESULTS, last_id), Amounts()
        for each in results:
            hour, missed = metrics.start_of_period(each.happened_at, _HOUR), bool(each.is_missed)
            if each.used_microseconds is None or not missed:
                amounts.count(Cell(Series.SLAS, hour, each.name, missed), 0, each.tenant)
                amounts.count(Cell(Series.SLA_TOTALS, ALWAYS, each.name, missed))
            if each.used_microseconds is not None:
                bucket = int(BUCKETS_PER_DOUBLING * math.log2(1 + each.used_microseconds / 1000))
                cell = Cell(Series.SLA_TIMES, hour, each.name, bucket=bucket)
                amounts.count(cell, each.used_microseconds / 10**6, each.tenant)
        metrics.add(self._db, amounts, clock.now())
        self._db.delete(SLA_RESULTS, results)
        return bool(results)

    def _count_results(self, last_id: int) -> bool:
        """Count one batch of results, and return whether there was any."""
        db = self._db
        results = risks.lock_results(db, DEADLINE_RESULTS, last_id)
        sampled = Counter(self._sampled)  # A copy, since the transaction may be run again.
        completed_at = risks.first_completions(db, {each.workflow_id for each in results})
        taken, examined, counted, size = [], [], [], 0
        for result in results:
            taken.append(result)
            if completed_at.get(result.workflow_id, result.visit) < result.visit:
                continue  # It was rewound after it had completed, and its first result stands.
            counted.append(result)
            is_sample = result.completed and sampled[result.name] < forecast.MAX_RUNS
            sampled[result.name] += is_sample
            if is_sample or result.is_missed:
                examined.append(result)
                if (size := size + result.visit) > VISITS_AT_ONCE:
                    break
        visits = risks.visits_of(db, {each.workflow_id for each in examined})
        self._add_to_histories([each for each in examined if each.completed], visits)
        self._add_current_visits([each for each in examined if not each.completed], visits)
        if counted:
            metrics.add(db, _amounts(counted, visits), clock.now())
        db.delete(DEADLINE_RESULTS, taken)
        self._sampled = sampled
        return bool(taken)

    def _add_current_visits(
        self, missed: list[DeadlineResultRecord], visits: dict[int, list[risks.Visit]]
    ) -> None:
        """Add the visits that have no record yet, since their runs are still at those steps."""
        db, now = self._db, clock.now()
        for run in db.get(STATELESS_WORKFLOWS, {each.workflow_id for each in missed}):
            if run.step_started_at and all(each.visit != run.visit for each in visits[run.id]):
                definition = read_definition(db, run.definition_digest)
                if step := definition.current_step(run.step_index, run.memo):
                    visits[run.id].append(
                        risks.Visit(step.name, run.visit, run.step_started_at, now)
                    )

    def _add_to_histories(
        self, completed: list[DeadlineResultRecord], visits: dict[int, list[risks.Visit]]
    ) -> None:
        by_name = defaultdict[str, list[list[Sample]]](list)
        for result in completed:
            if samples := _samples(result, visits[result.workflow_id]):
                by_name[result.name].append(samples)
        for name in sorted(by_name):
            known = forecast.read_runs(risks.lock_recent_runs(self._db, name))
            runs = [*known, *by_name[name]][-forecast.MAX_RUNS :]
            risks.save_recent_runs(self._db, name, codec.dump(runs), forecast.horizon_of(runs))


def _samples(result: DeadlineResultRecord, visits: list[risks.Visit]) -> list[Sample]:
    def seconds(start: datetime, end: datetime) -> float:
        return round(max(0, (end - start).total_seconds()), 3)

    return forecast.thinned(
        [
            Sample(name, visit, seconds(began, ended), seconds(ended, result.ended_at))
            for name, visit, began, ended in visits
            if visit < result.visit
        ]
    )


def _amounts(
    results: Sequence[DeadlineResultRecord], visits: dict[int, list[risks.Visit]]
) -> Amounts:
    amounts = Amounts()
    for each in results:
        add = partial(amounts.count, tenant=each.tenant)
        hour, missed = metrics.start_of_period(each.ended_at, _HOUR), each.is_missed
        took, allowed = each.ended_at - each.created_at, each.deadline_at - each.created_at
        tenth = OVER if missed else min(OVER - 1, max(0, OVER * took // (allowed or _HOUR)))
        add(Cell(Series.DEADLINES, hour, each.name, missed, tenth), took.total_seconds())
        amounts.count(Cell(Series.DEADLINE_TOTALS, ALWAYS, each.name, missed))
        if missed and (spent := _seconds_by_step(each, visits[each.workflow_id])):
            step = max(spent, key=spent.__getitem__)
            add(Cell(Series.LONGEST_STEPS, hour, f"{each.name}\n{step}", True), spent[step])
    return amounts


def _seconds_by_step(result: DeadlineResultRecord, visits: list[risks.Visit]) -> dict[str, float]:
    spent = defaultdict[str, float](float)
    for name, visit, began, ended in visits:
        if visit <= result.visit and began <= result.ended_at:  # It may have gone on since.
            spent[name] += (min(ended, result.ended_at) - began).total_seconds()
    return spent
