"""SLAs and workflows that tests share. Real workers import them too."""

import queuety
from queuety import durable
from tests.support import functions, trail


def missed(state):
    trail.leave("missed", sla=queuety.current().sla, state=state)


def warned(state):
    trail.leave("warned", sla=queuety.current().sla)


def told(what="missed", workflow=None):
    return [entry.sla for entry in trail.read(what, workflow)]


office = queuety.BusinessHours("Europe/London", {"mon-fri": "09:00-17:30"}, holidays="GB-ENG")
reply = queuety.Sla("reply", hours=4, on_missed=missed)
resolve = queuety.Sla("resolve", hours=10, warn_at=0.5, on_warning=warned, on_missed=missed)
quick = queuety.Sla("quick", 1.5, on_missed=missed)


@durable.workflow(sla=resolve)
async def ticket():
    with reply:
        await durable.wait_for_signal("agent_replied")
    while await durable.wait_for_signal("status") == "asked_customer":
        with resolve.paused():
            await durable.wait_for_signal("customer_replied")


@durable.workflow(queue="unserved", sla=quick)
async def neglected():
    with quick:
        await durable.wait_for_signal("agent_replied")
    await functions.note.call()
