"""A support ticket, with a clock for each reply and one for the whole ticket."""

from typing import Any

from django.conf import settings
from django.core.mail import send_mail

import queuety
from queuety import durable


def tell_the_lead(state: dict[str, Any]) -> None:
    subject = f"Ticket {state['number']} has missed its {queuety.current().sla} SLA"
    send_mail(subject, state["topic"], None, settings.SUPPORT_LEADS)


office = queuety.BusinessHours(settings.TIME_ZONE, {"mon-fri": "09:00-17:30"})
reply = queuety.Sla("reply", hours=4, calendar=office, warn_at=0.75, on_missed=tell_the_lead)
resolve = queuety.Sla("resolve", days=2, calendar=office, warn_at=0.75, on_missed=tell_the_lead)


@durable.workflow(sla=resolve)
async def solve_ticket(number: int, topic: str) -> None:
    """An agent sends the signal `agent`, with the data "asked" or "solved"."""
    while True:
        with reply:
            answer = await durable.wait_for_signal("agent")
        if answer == "solved":
            return
        with resolve.paused():
            await durable.wait_for_signal("customer")
