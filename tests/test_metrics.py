import asyncio
import sys
from datetime import timedelta
from importlib import import_module
from urllib.request import urlopen

import pytest
from asgiref.testing import ApplicationCommunicator
from django.db import connection
from django.db.backends.signals import connection_created
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry, generate_latest, make_asgi_app, start_http_server
from prometheus_client.parser import text_string_to_metric_families

import queuety
from queuety.contrib import otel
from queuety.contrib.prometheus import QueuetyCollector
from tests.support import handlers, jobs
from tests.support.driving import flow, prune


def scrape():
    registry = CollectorRegistry()
    registry.register(QueuetyCollector())
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {
        (
            sample.name.removeprefix("queuety_"),
            *dict(sorted(sample.labels.items())).values(),
        ): sample.value
        for family in families
        for sample in family.samples
    }


def test_prometheus_gets_depth_outcomes_durations_and_deadlines(sim):
    assert scrape()["deadline_check_age_seconds",] == float("inf")
    odd, echo = 'a "queue"\\', jobs.echo.path
    queuety.pause_queue(odd)
    sim.replace(jobs.echo, lambda: sim.advance(2))
    (
        jobs.echo.dispatch_many([{}] * 3),
        jobs.explode.dispatch(),
        jobs.echo.using(queue=odd).dispatch(),
    )
    flow().delay(days=1).dispatch(deadline=timedelta(seconds=30))
    sim.advance(100)
    expected = {
        ("queue_depth", odd): 1,
        ("queue_oldest_wait_seconds", odd): 100,
        ("queue_paused", odd): 1,
        ("workflows", "failed"): 1,
        ("attempts_total", echo, "succeeded"): 3,
        ("attempts_total", jobs.explode.path, "failed"): 1,
        ("attempt_duration_seconds_bucket", echo, "1.024"): 0,
        ("attempt_duration_seconds_bucket", echo, "4.096"): 3,
        ("attempt_duration_seconds_sum", echo): 6,
        ("deadlines_missed_total",): 1,
        ("deadline_check_age_seconds",): 40,
    }
    assert scrape().items() >= expected.items()
    sim.advance(days=2)
    prune()
    assert scrape().items() >= {key: n for key, n in expected.items() if "total" in key[0]}.items()


def test_registering_the_collector_makes_no_query():
    CollectorRegistry(auto_describe=True).register(collector := QueuetyCollector())
    assert [family.samples for family in collector.describe()] == [[]] * 14


@pytest.fixture
def registry():
    registry = CollectorRegistry()
    registry.register(QueuetyCollector())
    return registry


@pytest.fixture
def opened(transactional_db, monkeypatch):
    """The connections that are opened from now on, in a project that keeps connections."""
    monkeypatch.setitem(connection.settings_dict, "CONN_MAX_AGE", 600)
    connection.close()
    connection.ensure_connection()
    found = []

    def note(connection, **kwargs):
        found.append(connection)

    connection_created.connect(note)
    yield found
    connection_created.disconnect(note)


def test_a_scrape_of_the_clients_own_server_leaves_no_connection_open(registry, opened):
    server, _ = start_http_server(0, "127.0.0.1", registry)
    try:
        for _ in range(3):
            with urlopen(f"http://127.0.0.1:{server.server_port}/") as response:
                assert b"queuety_worker_processes 0" in response.read()
    finally:
        server.shutdown()
        server.server_close()
    assert [each.connection for each in opened] == [None] * 3


@pytest.mark.any_database
def test_a_scrape_keeps_a_connection_that_its_thread_already_had(registry, opened):
    before = connection.connection
    generate_latest(registry)
    assert connection.connection is before


@pytest.mark.any_database
def test_the_clients_asgi_app_serves_the_metrics(registry, opened):
    async def get():
        app = ApplicationCommunicator(make_asgi_app(registry), {"type": "http", "headers": []})
        await app.send_input({"type": "http.request"})
        return (await app.receive_output(30))["status"], (await app.receive_output())["body"]

    jobs.echo.dispatch()
    status, body = asyncio.run(get())
    assert (status, b'queuety_queue_depth{queue="default"} 1' in body) == (200, True)
    assert [each.connection for each in opened] == [None]


@pytest.mark.any_database
def test_every_sample_can_be_selected_by_its_name(sim, registry):
    jobs.echo.dispatch(), sim.drain(), jobs.echo.dispatch()
    names = {sample.name for family in registry.collect() for sample in family.samples}
    assert {"queuety_queue_depth", "queuety_attempt_duration_seconds_bucket"} < names
    for name in names:
        selected = registry.restricted_registry([name]).collect()
        assert {sample.name for family in selected for sample in family.samples} == {name}


@pytest.fixture
def exporter(settings, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(otel, "_tracer", provider.get_tracer("test"))
    settings.QUEUETY = {"MIDDLEWARE": ["queuety.contrib.otel.TracingMiddleware"]}
    return exporter


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("raised", "error_type"),
    [
        (None, None),
        (queuety.RetryLater(60), None),
        (ValueError("boom"), "ValueError"),
        (queuety.Fail("no"), "queuety.exceptions.Fail"),
    ],
)
def test_a_span_follows_the_messaging_conventions(sim, exporter, script, raised, error_type):
    @script
    def handle():
        if raised:
            raise raised

    with otel._tracer.start_as_current_span("request") as request:
        job = jobs.scripted.dispatch()
    sim.drain()
    _, span = exporter.get_finished_spans()
    assert dict(span.attributes) == {
        "messaging.system": "queuety",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "default",
        "messaging.message.id": str(job),
        "queuety.attempt": 1,
    } | ({"error.type": error_type} if error_type else {})
    assert [link.context.span_id for link in span.links] == [request.get_span_context().span_id]


def test_the_dispatchers_trace_continues_through_every_step(sim, exporter):
    sim.replace(handlers.nothing, lambda state: {"job": jobs.echo.dispatch()})
    built = flow(handlers.nothing).delay(days=1).run_workflow(flow(handlers.async_count))
    with otel._tracer.start_as_current_span("request") as request:
        run = built.then(handlers.explode, max_attempts=2).dispatch()
    sim.advance(days=2)
    _, first, job, *rest = spans = exporter.get_finished_spans()
    assert {span.context.trace_id for span in spans} == {request.get_span_context().trace_id}
    assert (job.parent.span_id, first.attributes["queuety.workflow_id"]) == (
        first.context.span_id,
        run,
    )
    assert [
        (s.name.split(".")[-1], s.attributes["queuety.attempt"], s.status.is_ok) for s in rest
    ] == [
        ("async_count", 1, True),
        ("explode", 1, False),
        ("explode", 2, False),
    ]
    assert rest[-1].kind is trace.SpanKind.CONSUMER


def test_the_runs_of_a_schedule_only_link_to_the_trace_that_set_it(sim, exporter):
    with otel._tracer.start_as_current_span("request") as request:
        queuety.set_schedule("s", jobs.echo, every=60)
    sim.advance(120)
    spans = exporter.get_finished_spans()
    assert len({span.context.trace_id for span in spans}) == 3
    assert spans[-1].links[0].context.span_id == request.get_span_context().span_id


@pytest.mark.parametrize(
    ("extra", "needs"), [("prometheus", "prometheus_client"), ("otel", "opentelemetry")]
)
def test_a_missing_extra_is_named(monkeypatch, extra, needs):
    for name in [name for name in sys.modules if name.startswith(needs)]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"queuety.contrib.{extra}")
    with pytest.raises(ImportError, match=rf"django-queuety\[{extra}\]"):
        import_module(f"queuety.contrib.{extra}")
