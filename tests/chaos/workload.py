"""The workflows of a chaos run. Each run of a step signs its work with a nonce."""

import asyncio
import random
import time
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4

from django.db import Error, connection

import queuety
from tests.support import trail
from tests.support.handlers import alert
from tests.support.models import Write


def sign(state):
    nonce = uuid4().hex[:12]
    trail.leave("step", nonce=nonce, path=state["path"])
    return {"path": [*state["path"], nonce]}


def plain(state):
    return sign(state)


def flaky(state):
    result = sign(state)
    if queuety.current().attempt == 1:
        raise ValueError("the first attempt fails")
    return result


@queuety.step(atomic=True)
def atomic(state):
    result = sign(state)
    Write.objects.create(workflow_id=queuety.current().workflow_id, step=result["path"][-1])
    return result


def busy(state):
    result = sign(state)
    time.sleep(0.01)
    return result


async def slow(state):
    result = sign(state)
    await asyncio.sleep(1)
    return result


def random_definition(chance):
    built = queuety.workflow("chaos").max_attempts(1000).on_deadline(alert)
    handlers = chance.choices([plain, flaky, atomic, busy, slow], [4, 1, 3, 1, 2], k=4)
    for handler in handlers:
        built = built.then(handler, backoff=0.05)
        if chance.random() < 0.1:
            built = built.delay(0.1)
        if chance.random() < 0.1:
            built = built.wait_for_signal("go")
    return built


class Producer:
    """Dispatches as a web process would, and remembers what it was told had been dispatched."""

    def __init__(self, seed):
        self._chance = random.Random(seed)
        self._definitions = [random_definition(self._chance) for _ in range(40)]
        #: Each workflow's id, and whether it has time to complete, has none, or may go either way.
        self.fates = {}

    def dispatch_one(self):
        chance, key = self._chance, str(len(self.fates))
        built = chance.choice(self._definitions)
        [fate] = chance.choices(["completes", "expires", "races"], [80, 5, 15])
        seconds = 86_400 if fate == "completes" else chance.uniform(0.01, 3)
        if fate == "expires":
            built = built.delay(days=1)
        deadline = timedelta(seconds=seconds)
        run = persist(lambda: built.dispatch({"path": []}, deadline=deadline, idempotency_key=key))
        assert run not in self.fates, "the database lost a workflow, and gave its id to another"
        self.fates[run] = fate
        for step in built._definition().steps:
            if step.kind == "wait_for_signal":
                with suppress(queuety.InvalidTransition):
                    persist(lambda: queuety.signal(run, "go"))


def persist(call):
    """Try until the database is back."""
    give_up_at = time.monotonic() + 120
    while True:
        try:
            return call()
        except Error:
            if time.monotonic() > give_up_at:
                raise
            connection.close()
            time.sleep(0.05)
