"""The real engine in the test's own thread, on a frozen clock that jumps between due times."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from typing import Any, Self, overload

from queuety import clock
from queuety.builders.batches import JobGroup
from queuety.builders.functions import DurableWorkflow
from queuety.builders.jobs import JobFunction
from queuety.builders.workflows import WorkflowBuilder
from queuety.conf import settings
from queuety.control.schedules import no_schedule
from queuety.db import database, jobs, risks, workflows
from queuety.db.backends.base import PRIMARY
from queuety.db.schedules import named
from queuety.db.tables import WHOLE_JOBS
from queuety.durations import Seconds, duration, valid_moment
from queuety.engine import timers
from queuety.engine.claim import ready_jobs
from queuety.engine.deadlines import DeadlineCheck
from queuety.engine.risks import RiskCheck
from queuety.engine.turns import LastServed
from queuety.exceptions import InvalidContext, InvalidValue
from queuety.extras import extra
from queuety.following import callers
from queuety.handlers import paths
from queuety.handlers.paths import Handler
from queuety.jobs import options
from queuety.jobs.context import running_claim
from queuety.make_async import make_async
from queuety.reports.status import JobSnapshot, WorkflowSnapshot, workflow_status
from queuety.schedules import declared, ticker
from queuety.statuses import Lane
from queuety.text import brief
from queuety.worker.functions import running
from queuety.worker.functions.cache import cache
from queuety.worker.inline import InlineWorker, database_outside_transactions


class Simulator:
    """Runs work in a test. Use it as a context manager, in a test that may use the database.

    The clock stands at `start`, or at the present. `max_jobs` stops work that never ends, and
    counts the jobs that run without the clock moving.
    """

    def __init__(self, start: datetime | None = None, *, max_jobs: int = 20_000) -> None:
        self._start = start and valid_moment(start, "start")
        self._max_jobs = max_jobs
        self._exit = ExitStack()
        self._frozen: Any = None
        self._schedules: list[str] | None = None

    def __enter__(self) -> Self:
        from unittest import mock

        with extra("testing"):
            import freezegun.api

        self._began = self._checked_at = self._start or clock.now()
        enter = self._exit.enter_context
        self._frozen = enter(
            freezegun.freeze_time(self._began, ignore=["_pytest"], real_asyncio=True)
        )
        # freezegun gives the real time to code called from a module named "queue...", as ours are.
        enter(mock.patch.object(freezegun.api, "call_stack_inspection_limit", 1))
        enter(mock.patch.dict(paths.stand_ins))
        self._exit.callback(cache.clear)
        enter(mock.patch.object(running, "at_another_time", self._at_another_time))
        enter(mock.patch.object(paths, "is_simulated", True))
        enter(mock.patch.object(callers, "simulate", self._run_until))
        # Jitter would make tests flaky.
        enter(mock.patch.object(options, "jitter", return_value=1.0))
        return self

    def __exit__(self, *exception: object) -> None:
        self._frozen = None
        self._exit.close()

    @contextmanager
    def _at_another_time(self) -> Iterator[None]:
        """Move every part of the date and time, so that a function which reads one is found out."""
        now = self.now
        self._frozen.move_to(now + timedelta(days=400, hours=7, seconds=1111.111111))
        try:
            yield
        finally:
            self._frozen.move_to(now)

    @property
    def now(self) -> datetime:
        """The frozen time, which `timezone.now()` also gives."""
        return clock.now()

    def drain(self) -> int:
        """Run all that is due, until nothing is. Return how many attempts were made."""
        return self._drain()[0]

    def advance(
        self, seconds: Seconds = 0, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> int:
        """Move the clock through each due time in order, draining as it goes.

        Called from a handler, it plays a step that takes this long on a worker with one thread:
        timers, schedules, deadline checks and hooks go on meanwhile, and other jobs wait.
        """
        return self.advance_to(self.now + duration(seconds, minutes, hours, days))

    def advance_to(self, moment: datetime) -> int:
        """Move the clock to an aware datetime as `advance` does. Return the number of attempts."""
        end = valid_moment(moment, "The moment")
        if end < self.now:
            raise InvalidValue(f"The clock is at {self.now}, and cannot go back to {end}.")
        return self._advance(end, lambda: False)

    def _run_until(self, is_done: Callable[[], bool], timeout: timedelta) -> None:
        """Do what workers would do while a caller waits. With no timeout, only drain."""
        if not timeout:
            self._drain()
        elif not is_done():
            self._advance(self.now + timeout, is_done)

    def _advance(self, end: datetime, is_done: Callable[[], bool]) -> int:
        claim = running_claim.get(None)
        if claim and (timeout := claim.options.timeout) and claim.job.started_at:
            stopped_at = claim.job.started_at + timedelta(seconds=timeout)
            if end > stopped_at:
                count = self._advance(max(stopped_at, self.now), is_done)
                if is_done():
                    return count
                raise options.timeout_error(timeout)
        count, next_at = self._drain(end)
        while True:
            if self.now > end or is_done():
                return count
            check_at = self._next_check()
            stop = min(filter(None, (next_at, check_at, end)))
            if stop > self.now:
                self._frozen.move_to(stop)
            elif stop != check_at:
                return count
            ran, next_at = self._drain(end)
            count += ran
            if check_at and check_at <= self.now:
                self._checked_at = self.now
                DeadlineCheck(database()).finish()
                RiskCheck(database()).finish()
                ran, next_at = self._drain(end)
                count += ran

    adrain = make_async(drain)
    aadvance = make_async(advance)

    def replace(self, handler: Handler | Any, fake: Callable[..., Any]) -> None:
        """Run `fake` wherever a step, hook, job or task would call `handler`."""
        self._require_entered()
        if not callable(fake):
            raise InvalidValue(f"A fake must be a function or a class, not {brief(fake)}.")
        paths.stand_ins[_path_of(handler)] = fake

    def only_schedules(self, *names: str) -> None:
        """Let only these schedules tick, or none. By default all do.

        A name stands for a declared schedule, or for those that any tenants have set by now.
        """
        for name in names:
            if name not in declared.schedules and not named(database(), name).exists():
                raise no_schedule(database(), name)
        self._schedules = list(names)

    @overload
    def dispatched(
        self, flow_or_job: WorkflowBuilder | JobGroup | DurableWorkflow[..., Any]
    ) -> list[WorkflowSnapshot]: ...
    @overload
    def dispatched(self, flow_or_job: JobFunction[..., Any]) -> list[JobSnapshot]: ...
    def dispatched(self, flow_or_job: Any) -> list[Any]:
        """Return a snapshot of each run or call that has been dispatched."""
        db = database()
        if isinstance(flow_or_job, WorkflowBuilder | JobGroup | DurableWorkflow):
            runs = db.rows("Workflow").filter(name=flow_or_job.name).order_by("id")
            return [workflow_status(i) for i in runs.values_list("id", flat=True)]
        if isinstance(flow_or_job, str) and "." not in flow_or_job:
            raise InvalidValue(f"Pass the workflow or the job itself, not {brief(flow_or_job)}.")
        where = "handler = %s ORDER BY id"
        found = db.select(WHOLE_JOBS, PRIMARY, where, [_path_of(flow_or_job)])
        return [JobSnapshot.of(db, job) for job in found]

    def _drain(self, end: datetime | None = None) -> tuple[int, datetime | None]:
        """Drain, and also return the next due time. Stop if handlers move the clock past `end`."""
        self._require_entered()
        db = (
            database()
            if running_claim.get(None)
            else database_outside_transactions("The simulator")
        )
        count, stalled_since, may_unblock = 0, (self.now, 0), not running_claim.get(None)
        last_served = defaultdict[str, LastServed](dict)
        schedules = ticker.Ticker(db, self._schedules)
        while True:
            if end and self.now > end:
                return count, None
            # A ticker remembers the declared schedules, which a new one has to read. It would not
            # notice a change to a schedule that `only_schedules` names.
            if self._schedules:
                schedules = ticker.Ticker(db, self._schedules)
            next_tick = schedules.tick_all()
            polled = jobs.poll(db, Lane.SHARED, None)
            if may_unblock and polled.any_blocked:
                may_unblock = False
                InlineWorker(db, None).unblock()
            elif timers.run_due(db, polled):
                timers.run_all_due(db)
            elif ready := ready_jobs(db, _lanes(), 100, last_served):
                count += InlineWorker(db).claim_and_run(ready)
                if self.now > stalled_since[0]:
                    stalled_since = (self.now, count)
                if count - stalled_since[1] > self._max_jobs:
                    raise InvalidContext(
                        f"More than {self._max_jobs:,} jobs have run with the clock standing "
                        f"still, the last being {ready[-1].handler}. If that is not an endless "
                        "loop, pass a larger max_jobs to the Simulator."
                    )
            else:
                upcoming = (
                    at for at in (timers.next_due(polled), next_tick) if at and at > self.now
                )
                return count, min(upcoming, default=None)

    def _require_entered(self) -> None:
        if self._frozen is None:
            raise InvalidContext("Enter the simulator first: with Simulator() as sim: ...")

    def _next_check(self) -> datetime | None:
        """Return the time of the first regular deadline check that would find something."""
        times = (workflows.next_deadline(db := database()), risks.next_due(db, self.now))
        if not (due_at := min(filter(None, times), default=None)):
            return None
        interval = timedelta(seconds=settings().deadline_check_interval)
        earliest = max(due_at, self.now, self._checked_at + timedelta.resolution)
        return self._began - (self._began - earliest) // interval * interval


def _lanes() -> dict[Lane, None]:
    if not (claim := running_claim.get(None)):
        return dict.fromkeys(Lane)
    return {} if claim.job.is_hook else {Lane.HOOKS: None}


def _path_of(handler: Any) -> str:
    own = handler.path if isinstance(handler, JobFunction) else getattr(handler, "module_path", "")
    return own or paths.path_of(handler, None)
