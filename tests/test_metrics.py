import sys
from datetime import timedelta
from importlib import import_module

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry, generate_latest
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
    assert collector.describe() == []


def test_the_dispatchers_trace_continues_through_every_step(sim, settings, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(otel, "_tracer", tracer := provider.get_tracer("test"))
    settings.QUEUETY = {"MIDDLEWARE": ["queuety.contrib.otel.TracingMiddleware"]}
    sim.replace(handlers.nothing, lambda state: {"job": jobs.echo.dispatch()})
    built = flow(handlers.nothing).delay(days=1).run_workflow(flow(handlers.async_count))
    with tracer.start_as_current_span("request") as request:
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


@pytest.mark.parametrize(
    ("extra", "needs"), [("prometheus", "prometheus_client"), ("otel", "opentelemetry")]
)
def test_a_missing_extra_is_named(monkeypatch, extra, needs):
    for name in [name for name in sys.modules if name.startswith(needs)]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"queuety.contrib.{extra}")
    with pytest.raises(ImportError, match=rf"django-queuety\[{extra}\]"):
        import_module(f"queuety.contrib.{extra}")
