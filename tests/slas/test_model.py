"""Clocks agree with a model that counts hour by hour, whenever workers happen to be up."""

import random

import pytest
from django.db import connection

import queuety
from queuety import durable
from queuety.db.tables import CLOCKS
from queuety.models import SlaClock
from queuety.workflows.clocks import Clock
from tests.support import slas
from tests.support.driving import HOUR, START, drain
from tests.support.slas import told

NIGHTS = queuety.BusinessHours("UTC", {"mon-sat": "20:00-04:00, 09:00-12:00"})
SLA = queuety.Sla(
    "sla", hours=5.75, calendar=NIGHTS, warn_at=0.5, on_warning=slas.warned, on_missed=slas.missed
)
VERBS = ["start", "start", "pause", "resume", "resume", "change", "meet", "cancel"]


def make(verb, hours, *run):
    getattr(SLA, verb)(*run, **({"hours": hours} if verb == "change" else {}))


@durable.workflow
async def obedient():
    while True:
        make(*await durable.wait_for_signal("call"))


class Model:
    def __init__(self):
        self.measurements, self.open = [], None

    def call(self, verb, hours):
        if not (it := self.open):
            if verb == "start":
                self.open = {"status": "running", "used": 0, "goal": hours or 6, "warned": False}
                self.measurements.append(self.open)
                self.is_paused = False
        elif verb in ("meet", "cancel"):
            self.open, ending = None, {"meet": "met", "cancel": "cancelled"}[verb]
            it["status"] = "missed" if it["status"] == "missed" else ending
        elif verb != "start":
            self.is_paused = {"pause": True, "resume": False}.get(verb, self.is_paused)
            it["goal"] = hours if verb == "change" else it["goal"]
            self.judge()

    def pass_hour(self, hour):
        day, hour = (START + hour * HOUR).weekday(), hour % 24
        is_open = day != 0 if hour < 4 else day != 6 and (hour >= 20 or 9 <= hour < 12)
        if self.open and is_open and not self.is_paused:
            self.open["used"] += 1
            self.judge()

    def judge(self):
        if (it := self.open)["status"] != "missed":
            it["warned"] |= it["used"] >= it["goal"] / 2
            in_time = "paused" if self.is_paused else "running"
            it["status"] = "missed" if it["used"] >= it["goal"] else in_time


@pytest.mark.parametrize("caller", ["function", "outside", "both"])
@pytest.mark.parametrize("seed", range(4 if connection.vendor == "sqlite" else 2))
def test_clocks_agree_with_the_model_under_random_calls_and_outages(down, seed, caller):
    rng, model, run, is_up = random.Random(seed), Model(), obedient.dispatch(), True
    # No goal ends on the hour, since a reply at the very instant of a check could go either way.
    for hour in range(120):
        if hour == 0 or rng.random() < 0.3:
            verb, hours = rng.choice(VERBS) if hour else "start", rng.randrange(1, 9) - 0.25
            model.call(verb, 5.75 if verb == "start" else hours)
            if caller == "function" or (caller == "both" and rng.random() < 0.5):
                queuety.signal(run, "call", [verb, hours])
            else:
                make(verb, hours, run)
        model.pass_hour(hour)
        down(1)
        is_up ^= rng.random() < 0.1
        if is_up and rng.random() < 0.2:
            rng.choice([drain, queuety.check_deadlines])()
    queuety.check_deadlines()
    drain()
    found = [
        {
            "status": clock.row.status,
            "used": clock.used(START + 120 * HOUR) / HOUR,
            "goal": clock.goal / HOUR,
            "warned": clock.row.is_warned,
        }
        for clock in (Clock(CLOCKS.record_of(row)) for row in SlaClock.objects.order_by("pk"))
    ]
    assert found == model.measurements
    assert len(told()) == sum(each["status"] == "missed" for each in found)
    assert len(told("warned")) == sum(each["warned"] for each in found)
