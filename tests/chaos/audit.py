"""Compares the database with the trail that handlers left, and lists every broken promise."""

from collections import Counter, defaultdict

from queuety.models import Job, LogEvent, Step, Workflow
from tests.support import trail
from tests.support.models import Write

#: A process that froze between its last look at the clock and the handler's first line starts that
#: handler when it thaws. Nothing can prevent that, and its result must still be dropped.
THAW_SECONDS = 0.25


def audit(fates, thaws):
    workflows = {workflow.pk: workflow for workflow in Workflow.objects.all()}
    runs = defaultdict(list)
    for run in trail.read("step"):
        runs[run.workflow, run.step].append(run)
    steps = list(Step.objects.filter(status__in=["completed", "late"]).order_by("visit"))
    signed = [step for step in steps if "path" in step.output]
    return [
        *_fates(fates, workflows),
        *_histories(workflows, signed, runs),
        *_reruns(signed, runs, thaws),
        *_atomic_writes(signed),
        *_alerts(workflows),
    ]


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
        if step.output["path"][-1] not in [run.nonce for run in runs[step.workflow_id, step.name]]:
            yield f"#{step.workflow_id} recorded a run of {step.name} that never happened"
    for pk, workflow in workflows.items():
        if workflow.state["path"] != paths[pk] or (
            workflow.status == "completed" and len(paths[pk]) != 4
        ):
            yield f"#{pk} has a state that is not what its steps returned"
    for (pk, name), some in runs.items():
        if any(run.path != paths[pk][: len(run.path)] for run in some):
            yield f"#{pk} ran {name} on a result that was later lost"


def _reruns(signed, runs, thaws):
    """The run that was recorded must be the last to start."""
    for step in signed:
        some = runs[step.workflow_id, step.name]
        recorded_at = [run.at for run in some if run.nonce == step.output["path"][-1]]
        for run in some if recorded_at else ():
            if run.at <= recorded_at[0] or any(0 <= run.at - thaw < THAW_SECONDS for thaw in thaws):
                continue
            if run.at > step.finished_at.timestamp():
                yield f"#{step.workflow_id} ran {step.name} again after it was committed"
            else:
                yield f"#{step.workflow_id} recorded {step.name} under a claim that had passed on"


def _atomic_writes(signed):
    expected = Counter(
        (step.workflow_id, step.output["path"][-1])
        for step in signed
        if step.name.startswith("atomic")
    )
    written = Counter(Write.objects.values_list("workflow_id", "step"))
    for pk, _ in (expected - written) + (written - expected):
        yield f"#{pk} has an atomic write that did not happen exactly once"


def _alerts(workflows):
    failed = Counter(pk for pk, workflow in workflows.items() if workflow.status == "failed")
    expiries = LogEvent.objects.filter(event="workflow_deadline_exceeded")
    logged = Counter(expiries.values_list("workflow", flat=True))
    for pk in (failed - logged) + (logged - failed):
        yield f"#{pk} did not log exactly one expiry"
    alerts = Counter(trail.alerts())
    for pk in alerts.keys() ^ failed.keys():
        yield f"#{pk} expired without an alert, or alerted without expiring"
    deaths = LogEvent.objects.filter(
        event="attempt_interrupted", job_id__in=Job.objects.filter(role="on_deadline").values("pk")
    )
    for pk in alerts - failed - Counter(deaths.values_list("workflow", flat=True)):
        yield f"#{pk} alerted again although no process had died"
