"""Jobs, and the worker processes that claim them."""

from django.db import models

from queuety.models.fields import (
    FinishedIndex,
    InstantField,
    MessageField,
    NameField,
    SparseIndex,
    TenantIndex,
    actions,
    choices,
    subject_field,
    tenant_field,
)
from queuety.models.workflow import Workflow
from queuety.statuses import UNRANKED, JobStatus, Lane, Role
from queuety.text import NAME_LENGTH

#: The order of the jobs in a queue or at a gate. Each tenant's are together, so that tenants can
#: take turns.
IN_LINE = ("-priority", "tenant", "rank_at", "run_at", "id")


class Job(models.Model):
    """One call of a handler, with all its attempts.

    A pending job is `ready`, sleeps until `wake_at`, waits at a `gate`, or is held by its workflow
    and has none of the three. A positive gate is a limit, and a negative one means it is blocked.
    """

    workflow = models.ForeignKey(
        Workflow, models.CASCADE, "jobs", null=True, db_constraint=False, db_index=False
    )
    visit = models.BigIntegerField()
    item = models.IntegerField(null=True, help_text="Which branch or item of its step it is.")
    step_name = NameField(max_length=NAME_LENGTH)
    role = NameField(max_length=16, choices=choices(Role))
    lane = NameField(max_length=8, choices=choices(Lane))
    queue = NameField(max_length=NAME_LENGTH)
    tenant = tenant_field()
    subject_type = subject_field()
    subject_id = subject_field()
    priority = models.SmallIntegerField()
    status = NameField(max_length=16, choices=choices(JobStatus))
    attempts = models.BigIntegerField()
    crashes = models.IntegerField()
    ready = models.BooleanField(null=True)
    run_at = InstantField()
    rank_at = InstantField(
        null=True,
        db_default=UNRANKED,
        help_text="Its place in line: when it fell due, or an earlier time if it is urgent.",
    )
    expires_at = InstantField(null=True, help_text="When it is buried, unless it has started.")
    urgent_at = InstantField(null=True, help_text="When it becomes urgent, if it still waits.")
    urgent_line = NameField(
        max_length=NAME_LENGTH + 10, null=True, help_text="Where it waits, if it is urgent."
    )
    wake_at = InstantField(null=True)
    gate = models.BigIntegerField(null=True, help_text="The limit that it waits for.")
    worker_id = models.BigIntegerField(null=True, help_text="The process that may be running it.")
    token = models.BigIntegerField(null=True, help_text="The claim that may record its outcome.")
    created_at = InstantField()
    started_at = InstantField(null=True)
    finished_at = InstantField(null=True)
    handler = MessageField()
    options = models.TextField()
    error_message = MessageField(null=True)
    payload = models.TextField(null=True, help_text="Its own state, if it is not a step.")
    arguments = models.TextField(null=True, help_text="What it is given besides any state.")
    result = models.TextField(null=True, help_text="Unless it is the output of its step.")
    limits = models.TextField(null=True, help_text="The gates that each attempt has to pass.")
    context = models.TextField(null=True, help_text="What middleware carries from the dispatch.")
    unique_digest = NameField(max_length=64, null=True)
    progress = models.TextField(null=True, help_text="What its handler last reported.")
    attempt_log = models.TextField(null=True, help_text="Who began each attempt, and when.")

    class Meta:
        indexes = (
            SparseIndex(
                fields=("ready", "lane", "queue", *IN_LINE),
                name="queuety_job_ready",
            ),
            SparseIndex(fields=("gate", *IN_LINE), name="queuety_job_gate"),
            SparseIndex(fields=("urgent_line", *IN_LINE), name="queuety_job_urgent"),
            SparseIndex(fields=("workflow", "visit", "item"), name="queuety_job_workflow"),
            FinishedIndex(fields=("status", "role", "finished_at"), name="queuety_job_finished"),
            SparseIndex(fields=("wake_at",), name="queuety_job_wake"),
            SparseIndex(fields=("worker_id",), name="queuety_job_worker"),
            SparseIndex(fields=("expires_at",), name="queuety_job_expires"),
            SparseIndex(fields=("urgent_at",), name="queuety_job_urgent_at"),
            SparseIndex(fields=("subject_id", "subject_type"), name="queuety_job_subject"),
            TenantIndex(fields=("tenant", "id"), name="queuety_job_tenant"),
        )
        default_permissions = ("view",)
        permissions = actions("job", "retry", "cancel", "dismiss")

    def __str__(self) -> str:
        return f"{self.handler.rpartition('.')[2]} #{self.pk}"


class UniqueKey(models.Model):
    """The latest job to have had a `unique_key`. The key is free once that job has finished.

    So a worker never writes here, and never waits for a dispatcher's transaction.
    """

    digest = NameField(primary_key=True, max_length=64)
    job = models.ForeignKey(Job, models.CASCADE, "+", null=True, db_constraint=False)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.digest)


class Dismissal(models.Model):
    """An operator has seen that a hook or a compensation failed, and does not want it retried.

    It has a table of its own so that adding it takes no lock on the jobs table.
    """

    job = models.OneToOneField(
        Job, models.CASCADE, primary_key=True, related_name="+", db_constraint=False
    )
    workflow = models.ForeignKey(Workflow, models.CASCADE, "+", db_constraint=False)
    failed_at = InstantField(help_text="The job's `finished_at`. A later failure is not dismissed.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Dismissal of job #{self.pk}"


class Queue(models.Model):
    """Only a queue that has ever been paused has a row."""

    name = NameField(primary_key=True, max_length=NAME_LENGTH)
    paused = models.BooleanField()

    class Meta:
        default_permissions = ("view",)
        permissions = actions("queue", "pause", "resume")

    def __str__(self) -> str:
        return str(self.name)


class Worker(models.Model):
    """A process that may hold jobs. Those of a process with no row here are free to take."""

    id = models.BigIntegerField(primary_key=True)
    host = MessageField()
    pid = models.IntegerField()
    heartbeat_at = InstantField(help_text="By the database's clock.")
    lane = NameField(max_length=8, null=True, help_text="Null for `--once`.")
    queues = models.TextField(help_text="A JSON list, or null for all of them.")
    started_at = InstantField()
    must_restart = models.BooleanField()
    timeout = models.FloatField(null=True, help_text="Its WORKER_TIMEOUT, in seconds.")
    progress = models.TextField(null=True, help_text="What its atomic handlers last reported.")

    class Meta:
        default_permissions = ("view",)
        permissions = actions("worker", "restart")

    def __str__(self) -> str:
        return f"{self.host}:{self.pid}"
