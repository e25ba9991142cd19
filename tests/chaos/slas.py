"""The SLAs of a chaos run, and their audit."""

from collections import Counter

from django.db.models import Sum

import queuety
from queuety.db.metrics import Series
from queuety.models import Job, LogEvent, SlaClock, SlaResult, Tally
from tests.support import trail
from tests.support.slas import missed

#: These time a sleep of 0.1 s and a timeout of 0.2 s, so no fault may change their results.
ample = queuety.Sla("ample", 0.15, on_missed=missed)
scant = queuety.Sla("scant", 0.15, on_missed=missed)
whole = queuety.Sla("whole", 2.5, on_missed=missed)


def audit_slas(workflows):
    clocks = list(SlaClock.objects.all())
    for clock in clocks:
        has_failed = workflows[clock.workflow_id].status == "failed"
        expected = {"ample": ["met"], "scant": ["missed"], "whole": ["met", "missed"]}[clock.name]
        if clock.status not in expected and not (has_failed and clock.status != "met"):
            yield f"#{clock.workflow_id} has its SLA {clock.name} {clock.status}"
    started = Counter(clock.workflow_id for clock in clocks if clock.name == "whole")
    if set(started.values()) != {1}:
        yield "a whole run's SLA was measured twice"
    outcomes = Counter(clock.status for clock in clocks)
    if not (outcomes["met"] and outcomes["missed"]):
        yield f"the SLAs did not have both outcomes: {outcomes}"
    misses = Counter((c.workflow_id, c.name) for c in clocks if c.status == "missed")
    logged = LogEvent.objects.filter(event="sla_missed").values_list("workflow", "message")
    runs = trail.read("missed")
    told = Counter({run.job: (run.workflow, run.sla) for run in runs}.values())
    for found in (Counter(logged), told):
        for pk, name in (found - misses) + (misses - found):
            yield f"#{pk} was not told exactly once of each miss of {name}"
    hooks = Job.objects.filter(role="on_sla_missed").values("pk")
    deaths = LogEvent.objects.filter(event="attempt_interrupted", job_id__in=hooks)
    again = Counter(run.job for run in runs) - Counter(deaths.values_list("job", flat=True))
    for job_id in (job_id for job_id, count in again.items() if count > 1):
        yield f"job #{job_id} told of a miss again, although its process had not died"
    totals = Tally.objects.filter(series=Series.SLA_TOTALS).aggregate(n=Sum("count"))["n"] or 0
    waiting = SlaResult.objects.exclude(is_missed=True, used_microseconds__isnull=False).count()
    if totals + waiting != outcomes["met"] + outcomes["missed"]:
        yield f"{totals + waiting} results were counted, for {outcomes}"
