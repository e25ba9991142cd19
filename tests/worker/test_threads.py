"""The default threads harm nothing: no lock, service, server or memory is asked for too much."""

import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest
from django.db import connection, connections

import queuety
from queuety.models import Job
from queuety.reports.overview import Overview
from queuety.statuses import Lane
from queuety.worker.running.prefetch import MAX_PREFETCHED, Pace
from queuety.worker.running.thread_count import DEFAULT_THREADS, size_for, would_more_threads_help
from queuety.worker.running.threads import Threads
from tests.support import trail
from tests.support.driving import all_jobs_finished, only_on, query, wait_until, with_row_locks

token_lock = threading.Lock()
#: Each is taken for good by the first handler that starts.
first_refresh, first_allocation = threading.Lock(), threading.Lock()
service = threading.Semaphore(2)
callers = set()
#: The service's clients time out when more than this many are waiting for it.
MAX_CALLERS = 8
#: A pool that added threads while its handlers wait would have added many in this many seconds.
TIME_TO_GROW = 1
CONNECTIONS = {
    "postgresql": "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()",
    "mysql": "SELECT count(*) FROM information_schema.processlist WHERE db = DATABASE()",
}


@queuety.job
def quick_network_call():
    time.sleep(0.02)


@queuety.job(max_attempts=1)
def refresh_token(n):
    """The first keeps the lock until the others have had time to take every connection."""
    if not (is_first := first_refresh.acquire(blocking=False)):
        trail.wait_at_gate("locked")
        query("SELECT 1")
    with token_lock:
        if is_first:
            trail.open_gate("locked")
            time.sleep(TIME_TO_GROW)
        query("SELECT 1")


@queuety.job(max_attempts=1)
def call_small_service(n):
    callers.add(n)
    try:
        if len(callers) > MAX_CALLERS:
            raise TimeoutError
        with service:
            time.sleep(0.02)
    finally:
        callers.remove(n)


@queuety.job(max_attempts=1)
def hold_memory(n):
    held = b"x" * 20 * 2**20
    if not first_allocation.acquire(blocking=False):
        trail.wait_at_gate("measured")
        return
    time.sleep(TIME_TO_GROW)
    used = psutil.Process().memory_info().rss
    trail.open_gate("measured")
    if used > 300 * 2**20:
        raise MemoryError(len(held))


@queuety.job(max_attempts=1)
def query_on_threads(n):
    def slow_query(_):
        query("SELECT 1")
        time.sleep(0.04)
        return query(CONNECTIONS[connection.vendor])

    with ThreadPoolExecutor(3) as threads:
        if (count := max(threads.map(slow_query, range(3)))) > 40:
            raise ConnectionError(f"The worker has taken {count} connections")


@queuety.job
def short_query():
    time.sleep(0.02)
    query("SELECT 1")


@queuety.job
def long_query():
    trail.leave("step", value=query("SELECT 1"))
    trail.wait_at_gate()


@pytest.fixture
def _half_full(transactional_db):
    """Limit the connections to the test's database, and take half of them."""
    limit = f"ALTER DATABASE {connection.settings_dict['NAME']} CONNECTION LIMIT"
    connection.cursor().execute(f"{limit} 36")
    with ExitStack() as others:
        for _ in range(17):
            others.enter_context(closing(connections.create_connection("default"))).connect()
        yield
    connection.cursor().execute(f"{limit} -1")


def assert_each_survives_after_quick_jobs(workers, *jobs):
    for job in jobs:
        quick_network_call.dispatch_many([{}] * 40)
        job.dispatch_many([{"n": n} for n in range(60)])
    workers.drain()
    assert set(Job.objects.values_list("status", "error_message")) == {("completed", None)}


@pytest.mark.any_database
def test_handlers_that_share_a_service_or_the_memory_all_succeed(workers):
    assert_each_survives_after_quick_jobs(workers, call_small_service, hold_memory)


@only_on("postgresql")
@pytest.mark.usefixtures("_half_full")
def test_a_handler_that_holds_a_lock_never_waits_for_a_connection(workers):
    assert_each_survives_after_quick_jobs(workers, refresh_token)


@with_row_locks
def test_handlers_that_query_on_threads_of_their_own_leave_the_server_room(workers):
    assert_each_survives_after_quick_jobs(workers, query_on_threads)


def test_a_process_whose_threads_are_taken_leaves_jobs_to_other_workers(workers, request):
    if connection.vendor == "postgresql":
        request.getfixturevalue("_half_full")
    quick_network_call.dispatch_many([{}] * 40)
    long_query.dispatch_many([{}] * DEFAULT_THREADS)
    busy = workers.start()
    wait_until(lambda: len(trail.steps()) == DEFAULT_THREADS)
    ids = short_query.dispatch_many([{}] * 20)
    workers.start()
    wait_until(lambda: not Job.objects.filter(pk__in=ids, finished_at=None).exists())
    assert busy.is_running
    trail.open_gate()
    wait_until(all_jobs_finished)


@pytest.mark.any_database
@pytest.mark.parametrize(("flags", "timeout"), [([], None), (["--threads", 7], None), ([], 60)])
def test_as_many_handlers_run_at_once_as_there_are_threads(workers, flags, timeout):
    threads = flags[-1] if flags else DEFAULT_THREADS
    long_query.using(timeout=timeout).dispatch_many([{}] * 12)
    workers.start(*flags)
    wait_until(lambda: len(trail.steps()) >= threads)
    assert Job.objects.filter(status="processing").count() == threads


@pytest.mark.any_database
def test_the_overview_says_when_more_threads_would_help(workers):
    long_query.dispatch_many([{}] * (DEFAULT_THREADS + 1))
    assert Overview().advice == []
    workers.start(env={"QUEUETY_TEST_ADVISE_AT_ONCE": "1"})
    assert "--threads" in wait_until(lambda: Overview().advice)[0]


@pytest.mark.parametrize(
    ("seconds", "cpu_seconds", "expected"), [(10, 1, True), (10, 9, False), (2, 0, False)]
)
def test_more_threads_help_only_a_lasting_backlog_of_waiting_handlers(
    seconds, cpu_seconds, expected
):
    assert would_more_threads_help(seconds, cpu_seconds) is expected


@pytest.mark.parametrize(
    ("lane", "stuck", "limit"),
    [(Lane.SHARED, 2, 11), (Lane.HOOKS, 0, 4), (Lane.HOOKS, 3, 7), (Lane.HOOKS, 99, 64)],
)
def test_a_pool_gets_some_threads_in_place_of_stuck_ones(lane, stuck, limit):
    assert size_for(lane, threads=9).limit(stuck) == limit


@pytest.mark.parametrize(
    ("seconds", "overlap", "prefetch"),
    [
        (0.1, 4, 0),
        (0.04, 4, 2),
        (0.01, 1, 2),
        (0.01, 4, 10),
        (0.001, 1, 25),
        (1e-6, 1, MAX_PREFETCHED),
    ],
)
def test_the_prefetch_settles_at_a_fixed_time_of_work(seconds, overlap, prefetch):
    pace = Pace()
    for _ in range(12):
        pace = pace.after([seconds] * 8, 8 * seconds / overlap, threads=4)
    assert pace.prefetch == prefetch
    assert pace.after([0.1], 0.1, threads=4).prefetch == 0


@pytest.mark.any_database
@pytest.mark.parametrize(("retry_seconds", "awake_later"), [(60, 1), (0, 2)])
def test_a_thread_that_the_system_refuses_is_asked_for_again_later(
    caplog, monkeypatch, retry_seconds, awake_later
):
    monkeypatch.setattr("queuety.worker.running.threads.RETRY_SECONDS", retry_seconds)
    threads = Threads(8, deque(["claim"]), lambda: None)
    threads.wake_one()
    wait_until(lambda: not threads.is_waking)
    usual = threading.stack_size(2**60)
    try:
        threads.wake_one()
    finally:
        threading.stack_size(usual)
    assert (threads.awake, caplog.text.count("cannot have more than 1 threads")) == (1, 1)
    threads.wake_one()
    assert threads.awake == awake_later
