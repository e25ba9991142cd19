"""Which tasks each of the maintenance process's two threads runs.

The urgent tasks are heartbeats, recovery and the deadline check. Schedules and retention run on the
other thread, so that they delay none of those.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from queuety import clock
from queuety.db import Database, jobs, metrics, schedules
from queuety.db.workers import WorkerRecord
from queuety.engine.recovery import ProcessExit
from queuety.statuses import Lane
from queuety.worker.config import WorkerConfig
from queuety.worker.maintenance import checks
from queuety.worker.maintenance.heartbeats import Heartbeats
from queuety.worker.maintenance.recovery import Recovery
from queuety.worker.maintenance.thread import RETRY_INTERVAL, MaintenanceThread, Task
from queuety.worker.processes import messages

#: The background thread closes its connection before it sleeps for longer than this.
MAX_CONNECTED_SLEEP = 10.0


class UrgentTasks(MaintenanceThread):
    """Records heartbeats, frees jobs and checks deadlines. It starts and closes `background`."""

    def __init__(
        self, config: WorkerConfig, tell: Callable[[object], object], more: Iterable[Task] = ()
    ) -> None:
        self._config = config
        self._tell = tell
        #: Whether the worker has released the blocked jobs that it can run, so a drain may end.
        self.has_unblocked = False
        self.background = BackgroundTasks(tell)
        self.heartbeats = Heartbeats(tell)
        self._recovery = Recovery(config.queues, self.heartbeats, tell)
        self._deadlines: checks.Deadlines = checks.Deadlines(
            on_hooks=lambda: tell(messages.Poll(Lane.HOOKS)),
            on_progress=lambda: self.run_soon(self._deadlines.record),
        )
        tasks: list[Task] = [
            self.heartbeats.beat,
            self._recovery.free_jobs_of_exited,
            lambda db: math.inf if self._closing else self._deadlines(db),
            self._recovery.free_jobs_of_silent,
            self._deadlines.record,
            self._recovery.recount_limits,
            *more,
            self.background.watch_for_schedules,
        ]
        if config.drain:
            tasks.append(self._see_if_drained)
        super().__init__(tasks, urgent=True)

    def start(self) -> None:
        super().start()
        self.background.start()

    def close(self, seconds: float) -> None:
        super().close(seconds)
        self.background.close(1)

    def beat(self, processes: Sequence[WorkerRecord]) -> None:
        self.heartbeats.workers = processes
        self.run_soon(self.heartbeats.beat)

    def free_jobs_of(self, process_exit: ProcessExit) -> None:
        self._recovery.exits.append(process_exit)
        self.run_soon(self._recovery.free_jobs_of_exited)

    @property
    def _is_done(self) -> bool:
        return self._closing and not self._recovery.exits

    def _see_if_drained(self, db: Database) -> float:
        has_caught_up = self._deadlines.is_complete and self.background.has_caught_up
        is_possible = has_caught_up and self.has_unblocked
        if is_possible and not jobs.anything_left(db, self._config.queues, clock.now()):
            self._tell(messages.Notice.DRAINED)
            return math.inf
        return RETRY_INTERVAL


class BackgroundTasks(MaintenanceThread):
    def __init__(self, tell: Callable[[object], object]) -> None:
        self._schedules = checks.Schedules()
        self._risks = checks.Risks(on_hooks=lambda: tell(messages.Poll(Lane.HOOKS)))
        tasks: list[Task] = [self._schedules, self._risks, checks.Retention(), _forget_old_metrics]
        super().__init__(tasks, urgent=False)

    @property
    def has_caught_up(self) -> bool:
        return self._schedules.has_caught_up and self._risks.has_caught_up

    def do_what_is_due(self, db: Database) -> float:
        if (wait := super().do_what_is_due(db)) > MAX_CONNECTED_SLEEP:
            db.disconnect()
        return wait

    def watch_for_schedules(self, db: Database) -> float:
        """Wake this thread when the first schedule is set. Another thread runs this task.

        A worker with no schedules then needs no second connection to poll for them.
        """
        if self._due[self._schedules] == math.inf and not schedules.poll(db).is_empty:
            self.run_soon(self._schedules)
        return checks.SCHEDULE_INTERVAL


def _forget_old_metrics(db: Database) -> float:
    metrics.forget_old(db, clock.now())
    return 3600
