"""Workflows and jobs beside bad neighbours, through several workers, under random faults."""

import re
import time
from collections import Counter

import pytest
from django.db import Error, connection

from queuety.models import Job, Schedule, Workflow
from queuety.statuses import ENDED
from tests.chaos import jobs
from tests.chaos.audit import audit
from tests.chaos.faults import Fleet, schedule
from tests.chaos.job_audit import TICK_SECONDS, audit_jobs
from tests.chaos.workload import Producer, persist
from tests.support import servers, trail
from tests.support.driving import in_thread, only_on, wait_until

pytestmark = pytest.mark.timeout(1500)

SECONDS_PER_FAULT = 0.6
#: The workflows and the faults of a short run, by whether it has a server. Each fault comes up.
SHORT = {False: (400, 12), True: (300, 10)}
NEIGHBOURS = (*jobs.CARELESS, *jobs.CHANGING_SESSIONS, jobs.bad_crash)


@pytest.fixture
def chaos(workers, request):
    """Runs faults against a stream of workflows, and returns what the audit finds."""
    seed, long = request.config.getoption("seed"), request.config.getoption("long")

    def run(server=None, faults=None, halfway=lambda: None, env=None, neighbours=NEIGHBOURS):
        workflows, fault_count = (10_000, 200) if long and not faults else SHORT[bool(server)]
        faults = faults or schedule(seed, fault_count, with_server=bool(server))
        env = {"QUEUETY_TEST_CHAOS_SCHEDULE": str(TICK_SECONDS)} | (env or {})
        fleet, producer = Fleet(workers, seed, server, env), Producer(seed, neighbours)

        def produce():
            """Keeps pace with the faults, so that each of them meets work in flight."""
            for n in range(workflows):
                wait_until(
                    lambda n=n: n / workflows < (fleet.inflicted.total() + 1) / len(faults), 120
                )
                producer.dispatch_one()
                time.sleep(SECONDS_PER_FAULT * len(faults) / workflows / 2)

        producing = in_thread(produce)
        visiting = in_thread(visit_until, producing.done)
        for n, fault in enumerate(faults):
            if n == len(faults) // 2:
                halfway()
            time.sleep(SECONDS_PER_FAULT)
            wait_until(
                lambda n=n: len(producer.fates) >= workflows * n // len(faults) or producing.done(),
                120,
            )
            wait_until(lambda fault=fault: fleet.restore() or fleet.inflict(fault), 120)
        fleet.wait_for_thaws()
        wait_until(lambda: fleet.restore() or producing.done(), 120)
        producing.result()
        persist(lambda: Schedule.objects.update(paused=True))
        settle(fleet)
        assert fleet.exit_codes_after_sigterm() <= {0}
        failed = Workflow.objects.filter(status="failed").count()
        print(
            f"{connection.display_name}, seed {seed}: {workflows:,} workflows, {failed:,} expired"
        )
        print(
            f"{len(trail.steps()):,} runs of steps, {len(faults)} faults: {dict(fleet.inflicted)}"
        )
        handlers = Job.objects.filter(role="job").values_list("handler", flat=True)
        print(f"Jobs: {dict(Counter(handler.rpartition('.')[2] for handler in handlers))}")
        with_faults = set(faults) != {"wait"}
        return [
            *visiting.result(),
            *audit(producer.fates, fleet.thaws),
            *audit_jobs(producer.job_ids, with_faults=with_faults),
        ]

    return run


def visit_until(is_over):
    """Connect again and again, as a web app does. Return the refusals of a server that is full."""
    refusals = set()
    while not is_over():
        try:
            connection.ensure_connection()
        except Error as error:
            if re.search("too many|slots are reserved|no more connections", str(error), re.I):
                refusals.add(f"a client was refused: {error}")
        connection.close()
        time.sleep(0.1)
    return refusals


def settle(fleet):
    """Waits until all is done, or nothing has changed for a while. The audit judges which."""
    last, changed_at = None, time.monotonic()
    while last != (0, 0) and time.monotonic() - changed_at < 45:
        fleet.restore()
        time.sleep(0.3)
        open_jobs = Job.objects.filter(status__in=["pending", "processing"])
        open_runs = Workflow.objects.exclude(status__in=ENDED, sla_check_at=None)
        left = persist(open_runs.count), persist(open_jobs.count)
        if left != last:
            last, changed_at = left, time.monotonic()


def test_nothing_is_lost_stuck_or_repeated(chaos, request):
    if connection.vendor == "postgresql" and not request.config.getoption("long"):
        pytest.skip("the run with a standby has the same workflows and faults")
    server = None if connection.vendor == "sqlite" else request.getfixturevalue("own_server")
    assert chaos(server) == []


@pytest.mark.any_database
def test_without_faults_no_innocent_job_loses_an_attempt_or_runs_twice(chaos, monkeypatch):
    monkeypatch.setattr("tests.chaos.faults.WORKER_TIMEOUT", 60)
    assert chaos(faults=["wait"] * 6, neighbours=(*jobs.CARELESS, *jobs.CHANGING_SESSIONS)) == []


@pytest.mark.any_database
def test_the_audit_fails_without_the_ownership_check(chaos):
    faults = ["freeze_briefly"] * 2 + ["freeze_until_replaced", *["wait"] * 4] * 4
    problems = chaos(faults=faults, env={"QUEUETY_TEST_NO_OWNERSHIP_CHECK": "1"})
    assert any("ran again after the run that was recorded" in problem for problem in problems)


@only_on("postgresql")
def test_nothing_is_lost_through_pgbouncer(chaos, own_server):
    with servers.PgBouncer() as pooler, servers.connected_to(pooler.settings):
        # A pooler hands a changed session to its next client, whoever that is.
        assert chaos(own_server, neighbours=(*jobs.CARELESS, jobs.bad_crash)) == []


class Pair:
    """A primary with a synchronous standby. A crash is that of whichever is the primary."""

    def __init__(self, primary, standby):
        self.primary, self.standby = primary, standby
        with connection.cursor() as cursor:
            cursor.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
            cursor.execute("SELECT pg_reload_conf()")
            synchronous = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
            wait_until(lambda: cursor.execute(synchronous).fetchone())
        self.settings = {
            "HOST": f"{servers.HOST},{servers.HOST}",
            "PORT": f"{primary.port},{standby.port}",
            "OPTIONS": {"target_session_attrs": "read-write"},
        }

    def fail_over(self):
        self.primary.crash()
        self.standby.promote()
        self.primary = self.standby

    def crash(self):
        self.primary.crash()

    def start(self):
        self.primary.start()


@only_on("postgresql")
def test_nothing_is_lost_across_the_promotion_of_a_synchronous_standby(chaos, own_server):
    with servers.PostgreSQL(standby_of=own_server) as standby:
        pair = Pair(own_server, standby)
        with servers.connected_to(pair.settings):
            assert chaos(pair, halfway=pair.fail_over) == []
            assert connection.connection.info.port == standby.port
