"""The worker's main process. It runs no handlers: it keeps children alive and does the chores."""

import logging
import math
import os
import time
from collections import Counter
from multiprocessing.connection import wait
from typing import Any

from queuety.conf import settings
from queuety.jobs.outcomes import Ending
from queuety.statuses import Lane
from queuety.worker import messages, systemd
from queuety.worker.chores import BEATS_PER_TIMEOUT, Chores
from queuety.worker.doorbell import Doorbell
from queuety.worker.garbage import Collector
from queuety.worker.plan import Plan, Project
from queuety.worker.stop_signals import on_stop_signals
from queuety.worker.undertaker import Undertaker
from queuety.worker.upkeep import Upkeep
from queuety.worker.ward import OBEDIENCE_SECONDS, Ward

TICK = 1.0
#: A child that dies younger than this counts towards the back-off.
INFANCY_SECONDS = 5.0
FREE_DEATHS = 3
#: Suspect jobs get a process each, so that a long one does not hold up the others.
MOST_ALONE = 4
LONGEST_BACKOFF = 10.0
#: How long the last jobs may take to be given back. After that, other workers will free them.
CLOSING_SECONDS = 3.0
#: What a stop may take beyond the grace.
STOPPING_MARGIN = 10.0

logger = logging.getLogger("queuety.worker")


class Supervisor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._project = Project.of_this_process()
        self._bell = Doorbell()
        self._upkeep = Upkeep()
        self._chores = Chores(plan, self._bell.ring, lambda: self._upkeep.has_ticked)
        # Orphans get their grace, but must be gone before other workers may take their jobs.
        unclaimed_for = settings().worker_timeout * (1 - 1 / BEATS_PER_TIMEOUT)
        self._undertaker = Undertaker(min(plan.grace + OBEDIENCE_SECONDS, unclaimed_for))
        self._wards: list[Ward] = []
        self._wanted = {Lane.SHARED: plan.processes, Lane.HOOKS: 1, Lane.ALONE: 0}
        self._early_deaths: Counter[Lane] = Counter()
        self._spawn_after = dict.fromkeys(Lane, 0.0)
        self._stop_by = math.inf
        self._told_to_stop_by = math.inf
        self._status = ""
        self._feed_at = 0.0 if systemd.watchdog_interval() < math.inf else math.inf

    def stop(self) -> None:
        """The first call lets running handlers finish within the grace. A second does not."""
        self._stop_by = time.monotonic() + (self._plan.grace if self._stop_by == math.inf else 0)
        self._bell.ring()

    def run(self) -> None:
        plan, garbage = self._plan, Collector()
        logger.info(
            "Worker %s serves %s with %s x %s threads.",
            os.getpid(),
            ", ".join(plan.queues) if plan.queues else "every queue",
            plan.processes,
            plan.threads,
        )
        with on_stop_signals(lambda number: self.stop()), self._undertaker, garbage:
            self._chores.start()
            self._upkeep.start()
            try:
                while self._wards or self._stop_by == math.inf:
                    self._sleep(self._tend(time.monotonic()))
                    garbage.collect_if_due()
            finally:
                for ward in self._wards:
                    ward.kill("its supervisor has failed")
                self._reap(time.monotonic())
                self._chores.close(CLOSING_SECONDS)
                self._upkeep.close(TICK)
                self._bell.close()
        logger.info("Worker %s has stopped.", os.getpid())

    def _tend(self, now: float) -> float:
        """Returns the time at which there is next something to do."""
        self._pass_on_news()
        for ward in self._wards:
            ward.listen()
            ward.renew_lease(self._chores.heartbeat)
            if ward.worker.id in self._chores.heartbeat.restarting and not ward.is_retiring:
                ward.stop(now + self._plan.grace)
        timers = [ward.enforce_timers(now) for ward in self._wards]
        self._kill_stalled(now)
        self._reap(now)
        if self._chores.drained and self._stop_by == math.inf:
            self.stop()
        if self._stop_by < math.inf:
            self._stop_children()
            return min([*timers, self._report(now)]) if self._wards else now
        return min([*timers, self._spawn_missing(now), self._report(now)])

    def _sleep(self, until: float) -> None:
        sources: list[Any] = [self._bell, *(ward.sentinel for ward in self._wards)]
        sources += [ward.link for ward in self._wards if not ward.link.closed]
        wait(sources, min(max(0, until - time.monotonic()), TICK))
        self._bell.silence()

    def _pass_on_news(self) -> None:
        news = self._chores.lanes_with_news
        for lane in {news.popleft() for _ in range(len(news))}:
            serving = self._serving(lane)
            if lane is Lane.ALONE and all(ward.is_ready for ward in serving):
                self._wanted[lane] = min(len(serving) + 1, MOST_ALONE)
            for ward in serving:
                ward.send(messages.Look())

    def _serving(self, lane: Lane) -> list[Ward]:
        return [ward for ward in self._wards if ward.lane is lane and not ward.is_retiring]

    def _spawn_missing(self, now: float) -> float:
        next_at = math.inf
        for lane, wanted in self._wanted.items():
            for _ in range(wanted - len(self._serving(lane))):
                if now < self._spawn_after[lane]:
                    next_at = min(next_at, self._spawn_after[lane])
                    break
                self._spawn(lane, now)
        return next_at

    def _spawn(self, lane: Lane, now: float) -> None:
        try:
            ward = Ward(self._project, self._plan, lane)
        except OSError:
            logger.exception("Cannot start a process.")
            self._spawn_after[lane] = now + TICK
            return
        self._wards.append(ward)
        self._undertaker.mind(each.worker.pid for each in self._wards)
        self._chores.enlist(ward.worker)
        if lane is Lane.ALONE:
            self._wanted[lane] = 0  # It is not replaced until there is another suspect.

    def _reap(self, now: float) -> None:
        for ward in list(self._wards):
            if departure := ward.departure():
                self._wards.remove(ward)
                self._undertaker.mind(each.worker.pid for each in self._wards)
                self._chores.dismiss(departure)
                self._back_off(ward, departure.ending is Ending.CRASHED, now)

    def _back_off(self, ward: Ward, crashed: bool, now: float) -> None:
        early = crashed and now - ward.born_at < INFANCY_SECONDS
        deaths = self._early_deaths[ward.lane] = self._early_deaths[ward.lane] + 1 if early else 0
        if (excess := deaths - FREE_DEATHS * max(1, self._wanted[ward.lane])) > 0:
            pause = min(0.25 * 2 ** min(excess, 10), LONGEST_BACKOFF)
            self._spawn_after[ward.lane] = now + pause
            logger.warning("Processes keep dying. The next starts in %g s.", pause)

    def _kill_stalled(self, now: float) -> None:
        """A child whose turns stand still while the database answers is not just waiting for it."""
        heartbeat, timeout = self._chores.heartbeat, settings().worker_timeout
        if heartbeat.is_recent and now - heartbeat.unbroken_since > timeout:
            for ward in self._wards:
                if ward.stalled_for > timeout:
                    ward.kill(f"it has taken no turn for {ward.stalled_for:.0f} s")

    def _stop_children(self) -> None:
        if self._stop_by < self._told_to_stop_by:
            self._told_to_stop_by = self._stop_by
            if not self._chores.drained:
                grace = max(0, self._stop_by - time.monotonic())
                logger.info("Stopping. Running handlers have %.0f s to finish.", grace)
            for ward in self._wards:
                ward.stop(self._stop_by)

    def _report(self, now: float) -> float:
        """Keep systemd informed. Returns when the watchdog is next to be fed."""
        connected = self._chores.heartbeat.is_recent
        staffed = all(
            any(ward.is_ready for ward in self._serving(lane)) for lane in (Lane.SHARED, Lane.HOOKS)
        )
        if self._stop_by < math.inf:
            needed = round((self._plan.grace + STOPPING_MARGIN) * 1e6)
            self._set_status("Stopping", "STOPPING=1", f"EXTEND_TIMEOUT_USEC={needed}")
        elif staffed and connected:
            is_starting = not self._status
            self._set_status("Working", "READY=1")
            if is_starting and self._status:
                logger.info("Worker %s is ready.", os.getpid())
        elif self._status:
            self._set_status("Replacing a process" if connected else "Waiting for the database")
        if now >= self._feed_at:
            stalled = any(ward.stalled_for for ward in self._wards)
            progressing = self._stop_by < math.inf or not connected or (staffed and not stalled)
            if not (progressing and now - self._chores.active_at < settings().worker_timeout):
                return now + min(TICK, systemd.watchdog_interval())
            systemd.notify("WATCHDOG=1")
            self._feed_at = now + systemd.watchdog_interval()
        return self._feed_at

    def _set_status(self, status: str, *assignments: str) -> None:
        if status != self._status and systemd.notify(*assignments, f"STATUS={status}"):
            self._status = status
