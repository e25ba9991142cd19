"""The workflows of a chaos run. Each run of a step signs its work with a nonce."""

import asyncio
import random
import time
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4

from django.db import Error, connection

import queuety
from tests.chaos import functions, jobs, slas
from tests.support import trail
from tests.support.handlers import alert, failure_hook
from tests.support.models import Write


def sign(state):
    nonce = uuid4().hex[:12]
    trail.leave("step", job=queuety.current().job_id, nonce=nonce, path=state["path"])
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


def branch(state, item=None, index=None):
    return {"nonce": sign(state)["path"][-1]}


@queuety.step(atomic=True)
def atomic_branch(state, item=None, index=None):
    return {"nonce": atomic(state)["path"][-1]}


def count_items(state, outcomes):
    return {"items_done": sum(outcome["error"] is None for outcome in outcomes)}


def path_is_even(state):
    return len(state["path"]) % 2 == 0


def skip_to_the_end(state):
    return {"_next_step": queuety.END}


@queuety.step(atomic=True)
def undo(state):
    Write.objects.create(
        workflow_id=queuety.current().workflow_id, step=f"undo {state['path'][-1]}"
    )


side_work = queuety.workflow("side").max_attempts(1000).parallel([branch, atomic_branch])

#: What may come between the steps that sign the path.
INTERLUDES = [
    lambda built: built.delay(0.1, sla=slas.ample),
    lambda built: built.wait_for_signal("go", pauses=slas.whole),
    lambda built: built.wait_for_signals(["go", "never"], mode="any"),
    lambda built: built.wait_for_approval(
        timeout=0.2, sla=slas.scant, on_timeout=f"after {len(built.draft.steps)}"
    ).delay(0.01, name=f"after {len(built.draft.steps)}"),
    lambda built: built.parallel([branch, atomic_branch], backoff=0.05),
    lambda built: built.parallel([branch, branch, atomic_branch], mode="quorum", quorum=2),
    lambda built: built.for_each("xs", atomic_branch, "ys", max_parallel=2, backoff=0.05),
    lambda built: built.for_each("xs", branch, reducer=count_items),
    lambda built: built.then(plain, when=path_is_even),
    lambda built: built.then(plain, name := f"loop {len(built.draft.steps)}").repeat_until(
        name, path_is_even
    ),
    lambda built: built.run_workflow(side_work),
    lambda built: built.start_workflows("one", side_work, "ids").wait_for_workflows(
        "ids", result_key="_unused"
    ),
]


def random_definition(chance, interlude):
    built = queuety.workflow("chaos").max_attempts(1000).on_deadline(alert).on_failure(failure_hook)
    handlers = chance.choices([plain, flaky, atomic, busy, slow], [4, 1, 3, 1, 2], k=3)
    place = chance.randrange(3)
    for number, handler in enumerate(handlers):
        built = built.then(handler, f"{handler.__name__} {number}", backoff=0.05)
        if chance.random() < 0.4:
            built = built.compensate_with(undo, backoff=0.05)
        if number == place:
            built = interlude(built)
    return built.compensate_on_failure().with_sla(slas.whole)


class Producer:
    """Dispatches as a web process would, and remembers what it was told had been dispatched."""

    def __init__(self, seed, neighbours):
        self._chance = random.Random(seed)
        self._neighbours = neighbours
        self.job_ids = set()
        self._definitions = [random_definition(self._chance, each) for each in INTERLUDES * 4]
        #: Each workflow's id, and whether it has time to complete, has none, or may go either way.
        self.fates = {}

    def dispatch_one(self):
        """Dispatch a workflow, and often a job. Each bad neighbour comes up in its turn."""
        self._dispatch_workflow()
        rounds, rest = divmod(len(self.fates), 25)
        if not rest:
            self.job_ids.add(persist(self._neighbours[rounds % len(self._neighbours)].dispatch))
        elif rest % 4 == 0:
            self.job_ids.add(persist(self._chance.choice(jobs.DISPATCHERS)))

    def _dispatch_workflow(self):
        chance, key = self._chance, str(len(self.fates))
        built = chance.choice(self._definitions)
        [fate] = chance.choices(["completes", "expires", "races"], [80, 5, 15])
        seconds = 86_400 if fate == "completes" else chance.uniform(0.01, 3)
        deadline = timedelta(seconds=seconds)
        if chance.random() < 0.25:
            plan = functions.random_plan(chance) + ["day"] * (fate == "expires")
            keyed = functions.follow.using(deadline=deadline, idempotency_key=key)
            self._note(persist(lambda: keyed.dispatch(plan)), fate, plan.count("signal"))
            return
        if fate == "expires":
            built = built.delay(days=1)
        elif chance.random() < 0.1:
            built = built.then(skip_to_the_end).delay(days=1)
        state = {"path": [], "xs": [1, 2, 3], "one": [1]}
        run = persist(lambda: built.dispatch(state, deadline=deadline, idempotency_key=key))
        self._note(run, fate, sum(s.kind.startswith("wait_for_signal") for s in built.draft.steps))

    def _note(self, run, fate, signals):
        assert run not in self.fates, "the database lost a workflow, and gave its id to another"
        self.fates[run] = fate
        for _ in range(signals):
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
