"""Durable workflows with deadlines, for Django. It can be imported before Django is set up."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from queuety import durable, signals
from queuety.builders.batches import JobGroup, batch, chain
from queuety.builders.jobs import JobCall, JobFunction, job
from queuety.builders.machines import MachineBuilder, machine
from queuety.builders.registry import adispatch, dispatch
from queuety.builders.slas import Sla
from queuety.builders.workflows import WorkflowBuilder, workflow
from queuety.control.copies import afork_workflow, arewind_workflow, fork_workflow, rewind_workflow
from queuety.control.erasure import aerase, erase
from queuety.control.exports import (
    aexport_workflow,
    areplay_workflow,
    export_workflow,
    replay_workflow,
)
from queuety.control.history import aworkflow_state_at, workflow_state_at
from queuety.control.jobs import (
    acancel_job,
    apause_queue,
    aresume_queue,
    aretry_job,
    aretry_jobs,
    cancel_job,
    pause_queue,
    resume_queue,
    retry_job,
    retry_jobs,
)
from queuety.control.machines import (
    MachineSnapshot,
    amachine_event,
    amachine_status,
    machine_event,
    machine_status,
)
from queuety.control.schedules import (
    adelete_schedule,
    apause_schedule,
    aresume_schedule,
    arun_schedule,
    aset_schedule,
    delete_schedule,
    pause_schedule,
    resume_schedule,
    run_schedule,
    set_schedule,
)
from queuety.control.workflows import (
    aapprove,
    acancel_workflow,
    aextend_deadline,
    apause_workflow,
    approve,
    apublish,
    areject,
    aresume_workflow,
    aretry_compensation,
    aretry_workflow,
    aset_deadline,
    asignal,
    asubmit_input,
    cancel_workflow,
    extend_deadline,
    pause_workflow,
    publish,
    reject,
    resume_workflow,
    retry_compensation,
    retry_workflow,
    set_deadline,
    signal,
    submit_input,
)
from queuety.exceptions import (
    ArtifactNotFound,
    Fail,
    InvalidContext,
    InvalidDefinition,
    InvalidExport,
    InvalidState,
    InvalidTransition,
    InvalidValue,
    JobNotFound,
    QueuetyError,
    WorkflowNotFound,
)
from queuety.following.streams import StreamChunk, astream, stream
from queuety.following.waits import await_job, await_workflow, wait_job, wait_workflow
from queuety.jobs.artifacts import aget_artifact, get_artifact
from queuety.jobs.context import Current, current
from queuety.jobs.debounce import Debounce
from queuety.jobs.lifecycle import RetryLater
from queuety.jobs.limits import Concurrency, Rate
from queuety.jobs.middleware import Run
from queuety.jobs.options import step
from queuety.jobs.tenants import subject, tenant
from queuety.reports.progress import Progress
from queuety.reports.status import (
    JobSnapshot,
    SlaSnapshot,
    WorkflowSnapshot,
    ajob_status,
    aworkflow_status,
    job_status,
    workflow_status,
)
from queuety.reports.timeline import TimelineEntry, aworkflow_timeline, workflow_timeline
from queuety.schedules.declared import schedule
from queuety.statuses import JobStatus, SlaStatus, WorkflowStatus
from queuety.workflows.calendars import BusinessHours
from queuety.workflows.steps.base import END

if TYPE_CHECKING:
    from queuety import testing
    from queuety.worker.once import acheck_deadlines, check_deadlines
else:

    def __getattr__(name: str) -> Any:
        """Load the names that run handlers on first use, since most processes only dispatch."""
        if name == "testing":
            return import_module("queuety.testing")
        if name in ("check_deadlines", "acheck_deadlines"):
            return getattr(import_module("queuety.worker.once"), name)
        raise AttributeError(f"module 'queuety' has no attribute {name!r}")


__all__ = [
    "END",
    "ArtifactNotFound",
    "BusinessHours",
    "Concurrency",
    "Current",
    "Debounce",
    "Fail",
    "InvalidContext",
    "InvalidDefinition",
    "InvalidExport",
    "InvalidState",
    "InvalidTransition",
    "InvalidValue",
    "JobCall",
    "JobFunction",
    "JobGroup",
    "JobNotFound",
    "JobSnapshot",
    "JobStatus",
    "MachineBuilder",
    "MachineSnapshot",
    "Progress",
    "QueuetyError",
    "Rate",
    "RetryLater",
    "Run",
    "Sla",
    "SlaSnapshot",
    "SlaStatus",
    "StreamChunk",
    "TimelineEntry",
    "WorkflowBuilder",
    "WorkflowNotFound",
    "WorkflowSnapshot",
    "WorkflowStatus",
    "aapprove",
    "acancel_job",
    "acancel_workflow",
    "acheck_deadlines",
    "adelete_schedule",
    "adispatch",
    "aerase",
    "aexport_workflow",
    "aextend_deadline",
    "afork_workflow",
    "aget_artifact",
    "ajob_status",
    "amachine_event",
    "amachine_status",
    "apause_queue",
    "apause_schedule",
    "apause_workflow",
    "approve",
    "apublish",
    "areject",
    "areplay_workflow",
    "aresume_queue",
    "aresume_schedule",
    "aresume_workflow",
    "aretry_compensation",
    "aretry_job",
    "aretry_jobs",
    "aretry_workflow",
    "arewind_workflow",
    "arun_schedule",
    "aset_deadline",
    "aset_schedule",
    "asignal",
    "astream",
    "asubmit_input",
    "await_job",
    "await_workflow",
    "aworkflow_state_at",
    "aworkflow_status",
    "aworkflow_timeline",
    "batch",
    "cancel_job",
    "cancel_workflow",
    "chain",
    "check_deadlines",
    "current",
    "delete_schedule",
    "dispatch",
    "durable",
    "erase",
    "export_workflow",
    "extend_deadline",
    "fork_workflow",
    "get_artifact",
    "job",
    "job_status",
    "machine",
    "machine_event",
    "machine_status",
    "pause_queue",
    "pause_schedule",
    "pause_workflow",
    "publish",
    "reject",
    "replay_workflow",
    "resume_queue",
    "resume_schedule",
    "resume_workflow",
    "retry_compensation",
    "retry_job",
    "retry_jobs",
    "retry_workflow",
    "rewind_workflow",
    "run_schedule",
    "schedule",
    "set_deadline",
    "set_schedule",
    "signal",
    "signals",
    "step",
    "stream",
    "subject",
    "submit_input",
    "tenant",
    "testing",
    "wait_job",
    "wait_workflow",
    "workflow",
    "workflow_state_at",
    "workflow_status",
    "workflow_timeline",
]
