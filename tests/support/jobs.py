"""Job functions that tests share. Real workers import them too."""

import asyncio
import inspect
import time
from contextvars import ContextVar

from django.utils.decorators import sync_and_async_middleware

import queuety
from tests.support import trail
from tests.support.models import Write


@queuety.job
def echo(value=None, *, twice=False):
    trail.leave("job", value=value)
    return [value, value] if twice else value


@queuety.job(queue="mail", max_attempts=2, backoff=10)
def flaky(value=None):
    trail.leave("job", value=value)
    if not (trail.folder() / "mended").exists():
        raise ValueError("boom")
    return value


@queuety.job(max_attempts=1)
def explode(value=None):
    raise ValueError("boom")


@queuety.job
async def async_echo(value=None):
    await asyncio.sleep(0)
    return [value, queuety.current().job_id]


@queuety.job
def scripted(*args, **kwargs):
    """Does what the test has put in `handlers.script`."""
    from tests.support import handlers

    return handlers.script(*args, **kwargs)


@queuety.job(atomic=True)
def write(fail=False):
    Write.objects.create(workflow_id=queuety.current().job_id, step="job")
    if fail:
        raise queuety.Fail("no")


@queuety.job
def occupy(key="", seconds=0.0, hold=False):
    """Leaves a mark as it comes and goes. With `hold`, its first run stays until it is stopped."""
    stays = hold and not trail.read("in")
    trail.leave("in", key=key)
    time.sleep(seconds)
    while stays and not queuety.current().should_stop():
        trail.leave("alive")
        time.sleep(0.02)
    time.sleep(0.3 * stays)
    trail.leave("out", key=key)


@queuety.job
def report_progress():
    trail.leave("in")
    queuety.current().progress(3, 4, "rows")
    trail.wait_at_gate()


@queuety.job
def log_in(user, password, *rest, api_key=None, _private=None):
    return {"token": password, "user": user}


@queuety.job(concurrency=queuety.Concurrency(1, key=lambda tenant: tenant))
def for_tenant(number, tenant="a"):
    trail.leave("job", value=number)


@queuety.step(concurrency=queuety.Concurrency(1, key=lambda state: state["tenant"]))
def step_for_tenant(state):
    trail.leave("step")


def tenant_of(state):
    return state["tenant"]


def values():
    return [entry.value for entry in trail.read("job")]


tenant = ContextVar("tenant", default=None)


@queuety.job
def whose():
    return tenant.get()


@queuety.job
async def async_whose():
    return tenant.get()


def step_whose(state):
    return {"tenants": [*state.get("tenants", []), tenant.get()]}


class TenantMiddleware:
    def __init__(self, call_next):
        self.call_next = call_next

    def on_dispatch(self, context):
        context["tenant"] = tenant.get()

    def __call__(self, run):
        tenant.set(run.context.get("tenant"))
        return self.call_next(run)


@sync_and_async_middleware
def label_result(call_next):
    async def around_async(run):
        return ["async", await call_next(run)]

    def around_sync(run):
        return ["sync", call_next(run)]

    return around_async if inspect.iscoroutinefunction(call_next) else around_sync


def async_only(call_next):
    async def around(run):
        return ["async only", await call_next(run)]

    return around


async_only.sync_capable, async_only.async_capable = False, True
