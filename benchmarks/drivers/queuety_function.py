"""queuety with a durable function in place of the builder."""

import queuety
from queuety import durable

from driver import STEPS, WORKLOAD, Kind, State, first_state, run_step
from drivers import queuety as builder


@queuety.job(atomic=WORKLOAD == "once")
def step(state: State) -> State:
    return run_step(state)


@durable.workflow
async def child(state: State) -> State:
    return await step.call(state)


@durable.workflow
async def function(state: State) -> int:
    for _ in range(STEPS):
        state = state | await (child if WORKLOAD == "children" else step).call(state)
    return state["n"]


DRAIN = {"workflows": {"n": 6000}}
PLAN = DRAIN | {name: builder.DISPATCHES[name] for name in ("enqueue-workflow", "lone")}


class Peer(builder.Peer):
    plans = {"postgres": PLAN | builder.REAL_WORK, "sqlite": PLAN, "mariadb": DRAIN, "mysql": DRAIN}

    def enqueue(self, kind: Kind, ids: range) -> None:
        for i in ids:
            function.dispatch(first_state(i))

    def enqueue_bulk(self, kind: Kind, ids: range) -> None:
        function.dispatch_many([{"state": first_state(i)} for i in ids])
