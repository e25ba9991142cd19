"""The worker in projects that set themselves up in their own ways."""

import json
import signal
import textwrap
import time

import pytest
from django.db import connection

from tests.support import handlers, jobs, trail
from tests.support.driving import PAST, all_completed, flow, once, only_on, status, wait_until
from tests.support.editable import STEP, editable_app
from tests.support.handlers import alert, count, explode, gated, write
from tests.support.models import Write
from tests.support.processes import ROOT, database_settings, is_alive

any_database = pytest.mark.any_database


@pytest.fixture
def project(tmp_path):
    """Writes a `manage.py` that runs some code first, and returns the options that start it."""

    def write_project(set_up, package="django.core"):
        script = tmp_path / "manage.py"
        script.write_text(
            textwrap.dedent(set_up)
            + "\nif __name__ == '__main__':\n"
            + f"    from {package}.management import execute_from_command_line\n"
            + "    execute_from_command_line()\n"
        )
        return {"script": script, "env": {"PYTHONPATH": str(ROOT)}}

    return write_project


def dispatch_one_of_each():
    flow(write).then(write, timeout=60).dispatch()
    return flow().delay(600).on_deadline(alert).dispatch(deadline=PAST)


@any_database
def test_the_worker_runs_under_django_configurations(workers, project, tmp_path):
    (tmp_path / "classes.py").write_text(
        "from configurations import Configuration\nfrom tests import settings\n"
        "given = {name: value for name, value in vars(settings).items() if name.isupper()}\n"
        "given.pop('MAILERS', None)  # django-configurations sets the older settings for mail.\n"
        "Production = type('Production', (Configuration,), given)\n"
    )
    set_up = """
        import os
        os.environ.update(DJANGO_SETTINGS_MODULE="classes", DJANGO_CONFIGURATION="Production")
    """
    late = dispatch_one_of_each()
    assert workers.start("--drain", **project(set_up, "configurations")).wait(30) == 0
    assert (Write.objects.count(), trail.alerts()) == (2, [late])


def note_the_driver(state):
    write(state)
    trail.leave("driver", name=type(connection.connection).__module__)


@only_on("mysql")
def test_every_process_uses_the_driver_that_manage_py_has_installed(workers, project):
    flow(note_the_driver).then(note_the_driver, timeout=60).dispatch()
    set_up = "if __name__ == '__main__':\n    import pymysql\n    pymysql.install_as_MySQLdb()"
    assert workers.start("--drain", **project(set_up)).wait(30) == 0
    assert [entry.name for entry in trail.read("driver")] == ["pymysql.connections"] * 2


def with_tenants():
    engine = database_settings(ENGINE="django_tenants.postgresql_backend")
    apps = ["django.contrib.contenttypes", "queuety", "tests.support"]
    return {
        "DATABASES": {"default": engine},
        "INSTALLED_APPS": apps,
        "ROOT_URLCONF": None,
        "SHARED_APPS": apps,
        "TENANT_APPS": ["tests.support"],
        "TENANT_MODEL": "support.Write",
    }


def enter_a_schema(state):
    connection.set_schema("acme")
    if state["queries"]:
        write(state)


@only_on("postgresql")
@pytest.mark.parametrize("flags", [["--drain", "--threads", 1], ["--once"]])
def test_a_tenants_schema_is_not_passed_on_to_the_next_job(workers, flags):
    with connection.cursor() as cursor:
        cursor.execute(
            "CREATE SCHEMA acme CREATE TABLE support_write (LIKE support_write INCLUDING ALL)"
        )
    try:
        for queries in (False, True):
            flow(enter_a_schema).dispatch({"queries": queries})
            flow(write).dispatch()
        assert workers.start(*flags, settings=with_tenants()).wait(30) == 0
        assert (all_completed(), Write.objects.count()) == (True, 2)
    finally:
        connection.cursor().execute("DROP SCHEMA acme CASCADE")


@pytest.mark.parametrize("fault", [None, signal.SIGKILL, signal.SIGSTOP])
def test_a_long_job_under_once_is_not_taken_by_an_overlapping_run(workers, project, fault):
    options = {"WORKER_TIMEOUT": 1.5}
    if connection.vendor == "postgresql":
        options["settings"] = with_tenants()
    elif connection.vendor == "mysql":
        options |= project("import pymysql\npymysql.install_as_MySQLdb()")
    if bool(fault) != (connection.vendor == "sqlite"):
        pytest.skip("the faults are tried on SQLite, and the drivers on the servers")
    flow(handlers.sleep).dispatch({"seconds": 5})
    first = workers.start("--once", **options)
    wait_until(trail.steps)
    if fault:
        first.named("beat")[0].send_signal(fault)
    while first.is_running:
        assert workers.start("--once", **options).wait() == 0
        time.sleep(options["WORKER_TIMEOUT"] / 5)
    assert (len(trail.steps()), all_completed()) == (1, True)
    assert ("a thread takes over" in first.output) is bool(fault)


def logging_to(handler):
    root = {"handlers": ["out"], "level": "WARNING"}
    return {"LOGGING": {"version": 1, "handlers": {"out": handler}, "root": root}}


@any_database
def test_failures_are_logged_although_logging_disables_existing_loggers(workers, project):
    flow(explode, max_attempts=1).dispatch()
    settings = logging_to({"class": "logging.StreamHandler"})
    worker = workers.drain(settings=settings, **project("import queuety"))
    assert "explode, attempt 1, failed: ValueError: boom" in worker.output


@any_database
def test_logs_that_go_through_a_queue_and_its_thread_are_written(workers, project):
    flow(explode, max_attempts=1).dispatch()
    set_up = """
        import logging, logging.handlers, queue, threading, time
        records = queue.Queue()
        logging.getLogger().addHandler(logging.handlers.QueueHandler(records))
        logging.handlers.QueueListener(records, logging.StreamHandler()).start()
        threading.Thread(target=time.sleep, args=[600], name="refresher", daemon=True).start()
    """
    output = workers.drain(**project(set_up)).output
    assert output.count("explode, attempt 1, failed: ValueError: boom") == 1
    assert "lack these threads: refresher." in output


WITH_SENTRY = """
    import json, logging, os, sentry_sdk
    from sentry_sdk.integrations.logging import LoggingIntegration

    class ToFile(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                with open(os.environ["QUEUETY_TEST_FOLDER"] + "/sentry", "a") as file:
                    file.write(json.dumps(event, default=str) + "\\n")

    sentry_sdk.init(
        "http://key@127.0.0.1/1",
        transport=ToFile,
        integrations=[LoggingIntegration(event_level=logging.ERROR)],
        auto_enabling_integrations=False,
    )
"""


@any_database
def test_sentry_gets_one_error_with_its_exception_for_each_final_failure(
    workers, project, tmp_path
):
    flow(explode, max_attempts=2, backoff=0).dispatch()
    flow(gated, max_attempts=1, timeout=0.2).dispatch()
    flow().delay(600).on_deadline(handlers.alert_and_explode).dispatch(deadline=PAST)
    jobs.explode.dispatch()
    workers.drain(**project(WITH_SENTRY))
    events = [json.loads(line) for line in (tmp_path / "sentry").read_text().splitlines()]
    found = {
        event["logentry"]["message"]: [
            (each["type"], each["stacktrace"]["frames"][-1]["function"])
            for each in event.get("exception", {"values": []})["values"]
        ]
        for event in events
    }
    assert len(events) == len(found)
    assert found == {
        "Workflow #%s: explode, attempt %s, failed: %s": [("ValueError", "explode")],
        "Workflow #%s: gated, attempt %s, failed: %s": [("TimeoutError", "wait_at_gate")],
        "Workflow #%s (flow): failed at delay%s": [],
        "Workflow #%s: on_deadline, attempt %s, failed: %s": [
            ("RuntimeError", "alert_and_explode")
        ],
        "Job #%s (tests.support.jobs.explode), attempt %s, failed: %s": [("ValueError", "explode")],
    }


WITH_SLOW_EXPORTER = """
    import os, time
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export

    class Slow(export.SpanExporter):
        def export(self, spans):
            time.sleep(3)
            with open(os.environ["QUEUETY_TEST_FOLDER"] + "/spans", "a") as file:
                file.writelines(span.name.rpartition(".")[2] + "\\n" for span in spans)

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(export.BatchSpanProcessor(Slow(), schedule_delay_millis=600_000))
"""


@any_database
def test_buffered_spans_survive_a_timeout_and_a_stop(workers, project, tmp_path):
    timed = flow(handlers.nothing, handlers.swallow_everything, timeout=0.3, max_attempts=1)
    timed, _ = timed.dispatch(), flow(count, gated).dispatch()
    worker = workers.start(
        *("--grace", 0, "--threads", 2),
        MIDDLEWARE=["queuety.contrib.otel.TracingMiddleware"],
        **project(WITH_SLOW_EXPORTER),
    )
    wait_until(lambda: status(timed) == "failed" and "gated" in trail.steps())
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert {"nothing", "count"} <= set((tmp_path / "spans").read_text().split())


@any_database
def test_a_temporary_folder_of_the_project_outlives_its_first_process(workers, project, tmp_path):
    flow(count, count).dispatch()
    set_up = f"import tempfile\nfolder = tempfile.TemporaryDirectory(dir={str(tmp_path)!r})"
    workers.start("--max-jobs", 1, **project(set_up))
    wait_until(lambda: all_completed() and not is_alive(trail.read()[0].pid))
    assert len(list(tmp_path.glob("tmp*"))) == 1


@any_database
def test_a_process_is_judged_by_its_own_memory(workers, project):
    flow(count, count, count).dispatch()
    set_up = "if __name__ == '__main__':\n    len(b'x' * 300 * 2**20)"
    workers.drain("--max-memory", 200, **project(set_up))
    assert len({entry.pid for entry in trail.read()}) == 1


@any_database
def test_gevent_is_refused_at_start_up(workers, project):
    worker = workers.start("--drain", **project("from gevent import monkey\nmonkey.patch_all()"))
    assert worker.wait(20) == 1
    [line] = worker.output.splitlines()
    assert line.startswith("CommandError: gevent has patched this process")


@any_database
def test_once_works_under_gevent(workers, project):
    flow(write).dispatch(), flow(write, timeout=60).dispatch()
    worker = workers.start("--once", **project("from gevent import monkey\nmonkey.patch_all()"))
    assert (worker.wait(20), Write.objects.count()) == (0, 2), worker.output


@any_database
def test_reload_waits_for_a_syntax_error_to_be_fixed(workers, tmp_path):
    source, options = editable_app(tmp_path, "jobs")
    worker = workers.start_and_wait("--reload", **options)
    wait_until(lambda: "has changed" in worker.output or not source.write_text("def broken("))
    wait_until(lambda: "SyntaxError" in worker.output)
    source.write_text(STEP.format("second"))
    flow("editable.jobs.step").dispatch()
    wait_until(lambda: trail.read("second") or not worker.is_running)
    worker.signal(signal.SIGTERM)
    assert (worker.wait(), worker.family(), len(trail.read("second"))) == (0, [], 1)


@pytest.mark.django_db
def test_one_flag_can_name_several_queues():
    runs = [flow(count, queue=name).dispatch() for name in ("mail", "sms", "mail, sms", "other")]
    once("--queue", "mail, sms")
    assert [status(run) for run in runs] == ["completed"] * 3 + ["running"]
