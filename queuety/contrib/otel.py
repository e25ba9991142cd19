"""Middleware that gives each attempt an OpenTelemetry span, in the trace of its dispatcher."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction

from queuety.extras import extra
from queuety.jobs.context import running_claim
from queuety.jobs.lifecycle import RetryLater, decisive, describe
from queuety.jobs.middleware import Run
from queuety.jobs.redaction import redacted

with extra("otel"):
    from opentelemetry import context as otel_context
    from opentelemetry import propagate, trace

_tracer = trace.get_tracer("queuety")


class TracingMiddleware:
    sync_capable = async_capable = True

    def __init__(self, call_next: Callable[[Run], Any]) -> None:
        self._call_next = call_next
        self._is_async = iscoroutinefunction(call_next)
        if self._is_async:
            markcoroutinefunction(self)

    def on_dispatch(self, context: dict[str, Any]) -> None:
        propagate.inject(carrier := dict[str, str]())
        if carrier:
            context["trace"] = carrier

    def __call__(self, run: Run) -> Any:
        if self._is_async:
            return self._await(run)
        with _span(run):
            return self._call_next(run)

    async def _await(self, run: Run) -> Any:
        with _span(run):
            return await self._call_next(run)


@contextmanager
def _span(run: Run) -> Iterator[None]:
    attributes = {
        "messaging.system": "queuety",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": run.queue,
        "messaging.message.id": str(run.job_id),
        "queuety.attempt": run.attempt,
    }
    if run.workflow_id:
        attributes |= {"queuety.workflow_id": run.workflow_id, "queuety.step": run.step_name}
    carried = propagate.extract(run.context.get("trace", {}))
    dispatcher = trace.get_current_span(carried).get_span_context()
    # A schedule's runs only link to the trace that set it, which would otherwise never end.
    token = otel_context.attach(otel_context.Context() if run.scheduled_for else carried)
    try:
        # This is not an attempt, but the key function's own spans join the trace.
        if run.is_for_key:
            yield
            return
        with _tracer.start_as_current_span(
            run.handler,
            kind=trace.SpanKind.CONSUMER,
            attributes=attributes,  # type: ignore[arg-type]
            links=[trace.Link(dispatcher)] if dispatcher.is_valid else [],
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except BaseException as error:
                if not isinstance(meant := decisive(error), RetryLater):
                    span.set_attribute("error.type", _class_name(type(meant)))
                    span.record_exception(shown := redacted(error, running_claim.get()))
                    span.set_status(trace.StatusCode.ERROR, describe(decisive(shown)))
                raise
    finally:
        otel_context.detach(token)


def _class_name(kind: type) -> str:
    """Name an exception's class as the SDK does in `exception.type`."""
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
