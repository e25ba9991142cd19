"""The durable functions of a chaos run, and their audit. Each run of a job signs with a nonce."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from uuid import uuid4

import queuety
from queuety import durable
from queuety.models import Step
from tests.chaos import slas
from tests.support import trail
from tests.support.handlers import alert, failure_hook
from tests.support.models import Write

NAME = "chaos function"
SIGNERS = ("sign", "sign_atomically", "sign_slowly")
INTERLUDES = ("sleep", "signal", "timeout", "failure", "gather", "children")


@queuety.job(backoff=0.05)
def sign(path):
    trail.leave("call", nonce=(nonce := uuid4().hex[:12]), path=path)
    return nonce


@queuety.job(atomic=True, backoff=0.05)
def sign_atomically(path):
    nonce = sign(path)
    Write.objects.create(workflow_id=queuety.current().workflow_id, step=f"call {nonce}")
    return nonce


@queuety.job(backoff=0.05)
async def sign_slowly(path):
    nonce = sign(path)
    await asyncio.sleep(0.5)
    return nonce


@queuety.job(atomic=True, backoff=0.05)
def undo(nonce):
    Write.objects.create(workflow_id=queuety.current().workflow_id, step=f"call undo {nonce}")


@queuety.job(backoff=0.05)
def square(number):
    if number < 0:
        raise queuety.Fail("It is negative")
    return number**2


@durable.workflow(max_attempts=1000)
async def fourth_power(number):
    return await square.call(await square.call(number))


@durable.workflow(
    name=NAME,
    max_attempts=1000,
    compensate_on_failure=True,
    sla=slas.whole,
    on_deadline=alert,
    on_failure=failure_hook,
)
async def follow(plan):
    path = []
    for what in plan:
        if what in SIGNERS:
            path.append(await globals()[what].call(path))
            durable.compensate(undo.call(path[-1]))
        elif what == "sleep":
            with slas.ample, slas.whole.paused():
                await durable.sleep(0.1)
        elif what == "day":
            await durable.sleep(86_400)
        elif what == "signal":
            await durable.wait_for_signal("go")
        elif what == "timeout":
            with suppress(durable.TimedOut), slas.scant:
                await durable.wait_for_decision(timeout=0.2)
        elif what == "failure":
            with suppress(durable.StepFailed):
                await square.call(-1)
        else:
            called = square if what == "gather" else fourth_power
            found = await durable.gather(map(called.call, [1, 2, 3]), max_parallel=2)
            assert found == ([1, 4, 9] if what == "gather" else [1, 16, 81])
    return path


def random_plan(chance):
    plan = [*chance.choices(SIGNERS, [4, 2, 1], k=3), *chance.choices(INTERLUDES, k=2)]
    chance.shuffle(plan)
    return plan


def audit_functions(workflows):
    recorded, expected = defaultdict(list), Counter()
    signed = Step.objects.filter(name__in=SIGNERS, status__in=["completed", "late"])
    for step in signed.order_by("visit"):
        recorded[step.workflow_id].append(nonce := step.output["result"])
        expected[step.workflow_id, f"call {nonce}"] += step.name == "sign_atomically"
        expected[step.workflow_id, f"call undo {nonce}"] += (
            workflows[step.workflow_id].status == "failed"
        )
    for pk, workflow in workflows.items():
        if workflow.status == "completed" and (
            workflow.state["result"] != recorded[pk] or len(recorded[pk]) != 3
        ):
            yield f"#{pk} returned something other than what its steps recorded"
    for run in trail.read("call"):
        if run.path != recorded[run.workflow][: len(run.path)]:
            yield f"#{run.workflow} called {run.step} with a result that was later lost"
    writes = Write.objects.filter(step__startswith="call").values_list("workflow_id", "step")
    for pk, what in (expected - Counter(writes)) + (Counter(writes) - expected):
        yield f"#{pk} has an atomic write ({what}) that did not happen exactly once"
