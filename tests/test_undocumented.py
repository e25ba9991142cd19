"""Each test fails if Django, asgiref or Python changes something that it does not document."""

import asyncio
import importlib
import queue
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from io import StringIO
from logging.handlers import QueueListener
from typing import Protocol

import pytest
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.core.management.base import OutputWrapper
from django.db import connection, transaction
from django.dispatch import Signal
from django.test.utils import CaptureQueriesContext

from queuety import undocumented
from queuety.models import Job
from tests.support.driving import only_on
from tests.support.processes import ROOT


def test_no_other_module_uses_these_attributes():
    names = """atomic_blocks commit_on_exit force_debug_cursor health_check_done make_cursor
        inc_thread_sharing queries_log queries_logged run_on_commit receivers has_filters
        single_thread_executor threadlocal thread_sensitive_context
        _get_running_loop _set_running_loop _run_exitfuncs _shutdown _run_after_forkers"""
    use = re.compile(rf"(?<!undocumented)\.({'|'.join(names.split())})\b")
    found = {path.name for path in (ROOT / "queuety").rglob("*.py") if use.search(path.read_text())}
    assert found == {"undocumented.py"}


def test_a_connection_still_has_the_state_and_methods_that_are_used_in_place():
    names = """autocommit chunked_cursor commit connect connection ensure_connection errors_occurred
        execute_wrappers in_atomic_block init_connection_state is_usable needs_rollback
        rollback settings_dict closed_in_transaction"""
    assert [name for name in names.split() if not hasattr(connection, name)] == []


@pytest.mark.django_db
def test_django_still_marks_the_transactions_of_tests():
    with transaction.atomic():
        marks = list(map(undocumented.is_test_transaction, undocumented.atomic_blocks(connection)))
    assert marks == [True, False]


@only_on("postgresql")
def test_django_still_keeps_its_pools_by_alias():
    assert undocumented.pools(connection) is undocumented.pools(connection.copy())


@only_on("postgresql")
@pytest.mark.django_db
def test_django_still_counts_named_cursors():
    other = connection.copy()
    assert not undocumented.has_had_named_cursor(other)
    other.chunked_cursor().close()
    other.close()
    assert undocumented.has_had_named_cursor(other)


def test_django_still_wraps_a_commands_stream():
    assert undocumented.stream_of(OutputWrapper(stream := StringIO())) is stream


def test_django_still_keeps_a_tasks_return_value_in_a_private_field():
    result = pytest.importorskip("django.tasks").TaskResult
    undocumented.set_return_value(blank := object.__new__(result), 7)
    object.__setattr__(blank, "status", "SUCCESSFUL")
    assert blank.return_value == 7


@pytest.mark.django_db(transaction=True)
def test_django_still_tells_who_will_commit():
    with transaction.atomic():
        assert undocumented.commits_on_exit(connection)
    transaction.set_autocommit(False)
    try:
        with transaction.atomic():
            assert not undocumented.commits_on_exit(connection)
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)


@pytest.mark.django_db
def test_django_still_logs_queries_for_debug_and_for_tests(settings):
    settings.DEBUG = True
    with CaptureQueriesContext(connection) as captured:
        Job.objects.count()
        undocumented.forget_queries(connection)
        with connection.cursor() as cursor:
            undocumented.unlogged_cursor(connection, cursor.cursor).execute("SELECT 1")
        assert (len(captured), undocumented.logs_for_debug_alone(connection)) == (1, False)
    undocumented.forget_queries(connection)
    assert (connection.queries, undocumented.logs_for_debug_alone(connection)) == ([], True)


@only_on("postgresql")
@pytest.mark.django_db
def test_django_still_checks_a_connection_when_asked_and_lets_threads_share_it():
    other = connection.copy()
    other.ensure_connection()
    other.connection.close()
    undocumented.ask_for_health_check(other)
    undocumented.share_between_threads(other)
    with ThreadPoolExecutor() as pool:
        pool.submit(undocumented.close_if_health_check_fails, other).result()
    assert other.connection is None


def test_django_still_lists_a_signals_receivers():
    signal = Signal()
    assert not undocumented.has_receivers(signal)
    signal.connect(lambda **kwargs: None, weak=False)
    assert undocumented.has_receivers(signal)


def test_django_still_keeps_a_querysets_filters_and_order():
    rows = Job.objects.order_by("-priority")
    assert not undocumented.is_filtered(rows)
    assert undocumented.is_filtered(rows.filter(pk=1))
    assert undocumented.ordering_of(rows) == ["-priority"]


def test_asgiref_still_marks_a_request():
    async def request():
        async with ThreadSensitiveContext():
            return undocumented.is_in_asgi_request()

    assert (asyncio.run(request()), undocumented.is_in_asgi_request()) == (True, False)


def test_asgiref_still_has_one_shared_executor():
    before = undocumented.shared_executor()
    with ThreadPoolExecutor(thread_name_prefix="ours") as ours:
        undocumented.set_shared_executor(ours)
        try:
            assert asyncio.run(sync_to_async(threading.current_thread)()).name.startswith("ours")
        finally:
            undocumented.set_shared_executor(before)


def test_asgiref_still_takes_a_threads_loop_and_python_still_tells_it():
    async def find_loop():
        return undocumented.running_loop()

    def call_on(loop):
        with undocumented.loop_for_async_to_sync(lambda: loop):
            return async_to_sync(find_loop)()

    async def main():
        return await asyncio.to_thread(call_on, loop := asyncio.get_running_loop()) is loop

    assert asyncio.run(main())


def test_python_still_lets_the_running_loop_be_set():
    undocumented.set_running_loop(loop := asyncio.AbstractEventLoop())
    try:
        assert asyncio.get_running_loop() is loop
    finally:
        undocumented.set_running_loop(None)


def test_python_still_marks_a_module_that_is_being_imported(tmp_path, monkeypatch):
    code = "from queuety.undocumented import is_being_imported\nseen = is_being_imported(__name__)"
    (tmp_path / "half_imported.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("half_imported").seen
    assert not undocumented.is_being_imported("half_imported")


def test_python_still_marks_protocols():
    class Shape(Protocol): ...

    class Square(Shape): ...

    assert (undocumented.is_protocol(Shape), undocumented.is_protocol(Square)) == (True, False)


def test_python_still_keeps_a_threads_target_and_a_listeners_thread():
    assert undocumented.target_of(threading.Thread(target=print)) is print
    (listener := QueueListener(queue.Queue())).start()
    assert undocumented.has_thread(listener)
    undocumented.forget_thread(listener)
    assert not undocumented.has_thread(listener)
    listener.enqueue_sentinel()


def test_python_still_lets_a_fork_exit_without_its_parents_clean_up():
    code = """
import atexit, multiprocessing, os, threading, time, weakref
from queuety import undocumented
weakref.finalize(os, print, "the parent's", flush=True)
multiprocessing.Process(target=int).start()
undocumented.disown_parents_resources()
print(multiprocessing.active_children(), flush=True)
atexit.register(print, "exit", flush=True)
threading.Timer(0.05, print, ["thread"], {"flush": True}).start()
undocumented.wait_for_threads()
undocumented.run_exit_functions()
os._exit(0)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed.split() == ["[]", "thread", "exit"]
