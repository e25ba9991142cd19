"""Compares the database with the trail that handlers left, and lists every broken promise."""

import json
from collections import Counter, defaultdict
from itertools import chain

from queuety.models import Job, LogEvent, Step, Workflow
from tests.chaos import functions, slas
from tests.support import trail
from tests.support.models import Write

#: A process that froze between its last look at the clock and the handler's first line starts that
#: handler when it thaws. Nothing can prevent that, and its result must still be dropped.
THAW_SECONDS = 0.25


def audit(fates, thaws):
    workflows = {workflow.pk: workflow for workflow in Workflow.objects.all()}
    roots = {pk: workflow for pk, workflow in workflows.items() if not workflow.parent_id}
    runs = defaultdict(list)
    for run in trail.read("step"):
        runs[run.job].append(run)
    steps = list(Step.objects.filter(status__in=["completed", "late"]).order_by("visit"))
    signed = [step for step in steps if "path" in step.output and step.name != "side"]
    recorded = _recorded_nonces(signed)
    return [
        *_fates(fates, roots),
        *_children(workflows, steps),
        *_histories({pk: w for pk, w in roots.items() if w.name != functions.NAME}, signed, runs),
        *functions.audit_functions({pk: w for pk, w in roots.items() if w.name == functions.NAME}),
        *_reruns(recorded, runs, thaws),
        *_atomic_writes(recorded, signed, roots),
        *_alerts(roots),
        *_lateness(workflows),
        *slas.audit_slas(workflows),
    ]


def _recorded_nonces(signed):
    """Each completed job that signs its work, with the nonce that the database has for it."""
    by_visit = {(step.workflow_id, step.visit): step.output["path"][-1] for step in signed}
    recorded = {}
    for job in Job.objects.filter(role="step", status="completed"):
        if job.item is None and (job.workflow_id, job.visit) in by_visit:
            recorded[job] = by_visit[job.workflow_id, job.visit]
        elif job.result and "nonce" in job.result:
            recorded[job] = json.loads(job.result)["nonce"]
    return recorded


def _children(workflows, steps):
    started = Counter(workflow.parent_id for workflow in workflows.values())
    for step in steps:
        if step.name == "side" and started[step.workflow_id] != 1:
            yield f"#{step.workflow_id} did not start exactly one child"
        if step.output.get("items_done", 3) != 3 or None in step.output.get("ys", []):
            yield f"#{step.workflow_id} joined before all its items were done"
    for pk, child in workflows.items():
        called_off = child.status == "cancelled" and workflows[child.parent_id].status == "failed"
        if child.parent_id and child.status != "completed" and not called_off:
            yield f"#{pk}, a child, is {child.status}"


def _fates(fates, workflows):
    for lost_or_extra in fates.keys() ^ workflows.keys():
        yield f"#{lost_or_extra} was lost, or dispatched twice"
    allowed = {"completes": ["completed"], "expires": ["failed"], "races": ["completed", "failed"]}
    for pk, workflow in workflows.items():
        if pk in fates and workflow.status not in allowed[fates[pk]]:
            yield f"#{pk}, which {fates[pk]}, is {workflow.status}"
        if workflow.status == "failed" and workflow.error_message != "Deadline exceeded":
            yield f"#{pk} failed with {workflow.error_message}"
    for job in Job.objects.filter(status__in=["pending", "processing"]):
        yield f"#{job.workflow_id} has a job that is stuck {job.status}"


def _histories(workflows, signed, runs):
    """Every run of a step must have seen exactly the results that are in the end recorded."""
    paths = defaultdict(list)
    for step in signed:
        if step.output["path"][:-1] != paths[step.workflow_id]:
            yield f"#{step.workflow_id} recorded {step.name} twice, or out of order"
        if step.status == "completed":
            paths[step.workflow_id] = step.output["path"]
    for pk, workflow in workflows.items():
        if workflow.state["path"] != paths[pk] or (
            workflow.status == "completed" and len(paths[pk]) < 3
        ):
            yield f"#{pk} has a state that is not what its steps returned"
    for run in chain(*runs.values()):
        if run.workflow in workflows and run.path != paths[run.workflow][: len(run.path)]:
            yield f"#{run.workflow} ran {run.step} on a result that was later lost"


def _reruns(recorded, runs, thaws):
    """The run that was recorded must be the last to start."""
    for job, nonce in recorded.items():
        what = f"#{job.workflow_id} {job.step_name}"
        if not (started := [run.at for run in runs[job.pk] if run.nonce == nonce]):
            yield f"{what} was recorded from a run that never happened"
            continue
        for run in runs[job.pk]:
            if run.at > started[0] and not any(0 <= run.at - thaw < THAW_SECONDS for thaw in thaws):
                yield f"{what} ran again after the run that was recorded"


def _atomic_writes(recorded, signed, workflows):
    expected = Counter(
        (job.workflow_id, n) for job, n in recorded.items() if "atomic" in job.handler
    )
    expected.update(
        (step.workflow_id, f"undo {step.output['path'][-1]}")
        for step in signed
        if step.undo_state and workflows[step.workflow_id].status == "failed"
    )
    written = Counter(
        Write.objects.exclude(step__regex="^(job|call)").values_list("workflow_id", "step")
    )
    for pk, what in (expected - written) + (written - expected):
        yield f"#{pk} has an atomic write ({what}) that did not happen exactly once"


def _lateness(workflows):
    """A run completes only on time, expires only when late, and starts no step once it is late."""
    for pk, workflow in workflows.items():
        if workflow.deadline_at and workflow.finished_at:
            is_on_time = workflow.finished_at < workflow.deadline_at
            if is_on_time != (workflow.status == "completed"):
                yield f"#{pk} is {workflow.status}, and was {'on time' if is_on_time else 'late'}"
    attempts = Job.objects.filter(role="step", status="completed")
    for job in attempts.exclude(handler__startswith="queuety."):
        workflow = workflows[job.workflow_id]
        deadline_at = workflow.deadline_at or workflow.parents_deadline_at
        if deadline_at and job.started_at >= deadline_at:
            yield f"#{workflow.pk} started {job.step_name} after its deadline"


def _alerts(workflows):
    failed = Counter(pk for pk, workflow in workflows.items() if workflow.status == "failed")
    expiries = LogEvent.objects.filter(event="workflow_deadline_exceeded")
    logged = Counter(expiries.values_list("workflow", flat=True))
    for pk in (failed - logged) + (logged - failed):
        yield f"#{pk} did not log exactly one expiry"
    for pk in {entry.workflow for entry in trail.read("on_failure")} ^ failed.keys():
        yield f"#{pk} failed without its hook, or ran its hook without failing"
    alerts = Counter(trail.alerts())
    for pk in alerts.keys() ^ failed.keys():
        yield f"#{pk} expired without an alert, or alerted without expiring"
    deaths = LogEvent.objects.filter(
        event="attempt_interrupted", job_id__in=Job.objects.filter(role="on_deadline").values("pk")
    )
    for pk in alerts - failed - Counter(deaths.values_list("workflow", flat=True)):
        yield f"#{pk} alerted again although no process had died"
