"""A backend for `django.tasks`, and on Django 5.2 for the django-tasks package. A task is a job."""

import json
from asyncio import CancelledError
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from functools import cached_property
from inspect import iscoroutinefunction, isfunction
from typing import TYPE_CHECKING, Any, TypeAlias

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core import checks
from django.utils import timezone

from queuety import clock, codec, undocumented
from queuety.builders.jobs import apply_options, stored_options, valid_declaration
from queuety.db import database
from queuety.db.records import EventRecord, JobRecord
from queuety.db.tables import EVENTS, WHOLE_JOBS
from queuety.durations import valid_moment
from queuety.engine import dispatch
from queuety.exceptions import Fail, HandlerNotFound, InvalidDefinition, InvalidValue, QueuetyError
from queuety.extras import extra
from queuety.handlers import arguments, paths
from queuety.jobs import debounce, lifecycle, middleware
from queuety.jobs.context import current
from queuety.jobs.lifecycle import Ending, Outcome, RetryLater, decisive
from queuety.jobs.options import read_options
from queuety.jobs.tenants import active_labels
from queuety.statuses import Event, JobStatus
from queuety.validation import as_id, valid_name
from queuety.worker.running.timeouts import Interrupted

if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import TaskError
    from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
    from django.tasks.signals import task_enqueued, task_finished, task_started
    from django.utils.json import normalize_json
else:
    with extra("tasks"):
        from django_tasks import TaskContext, TaskResult, TaskResultStatus, task_backends
        from django_tasks.backends.base import BaseTaskBackend
        from django_tasks.base import Task, TaskError
        from django_tasks.exceptions import InvalidTaskError as InvalidTask
        from django_tasks.exceptions import TaskResultDoesNotExist
        from django_tasks.signals import task_enqueued, task_finished, task_started
        from django_tasks.utils import normalize_json

RUNNER = f"{__name__}.runner"

_STATUSES = {
    JobStatus.PENDING: TaskResultStatus.READY,
    JobStatus.PROCESSING: TaskResultStatus.RUNNING,
    JobStatus.COMPLETED: TaskResultStatus.SUCCESSFUL,
    JobStatus.BURIED: TaskResultStatus.FAILED,
}

AnyTask: TypeAlias = "Task[..., Any]"
Result: TypeAlias = "TaskResult[..., Any]"


@dataclass(frozen=True, slots=True, kw_only=True, init=False)
class QueuetyTask(Task):  # type: ignore[type-arg]
    """A task that also takes the options of a job, such as `max_attempts`."""

    job_options: Mapping[str, Any] = field(compare=False)

    def __init__(self, *, job_options: Mapping[str, Any] | None = None, **given: Any) -> None:
        djangos = {each.name: given.pop(each.name) for each in fields(Task) if each.name in given}
        object.__setattr__(self, "job_options", job_options or _valid_options(given))
        Task.__init__(self, **djangos)


def _valid_options(given: Mapping[str, object]) -> dict[str, Any]:
    if given.keys() & {"queue", "priority"}:
        raise InvalidDefinition(
            "The queue and the priority belong on each @task, as queue_name and priority."
        )
    return valid_declaration(given)


class QueuetyBackend(BaseTaskBackend):
    """Its OPTIONS are those of a job, and apply to each task that does not give its own."""

    task_class = QueuetyTask
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def enqueue(self, task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.validate_task(task)
        options, written = self._defaults
        if own := getattr(task, "job_options", None):  # Another backend's task has none.
            options, written = _with_stored(options | own)
        if task.run_after:
            options = options | {"run_at": valid_moment(task.run_after, "run_after")}
        paths.check_options_suit(task.func, options)
        debounce.check_other_options(task.name, options)
        encoded = arguments.write(_as_json(args), _as_json(kwargs))
        queue = valid_name(task.queue_name, "A queue's name")
        job = lifecycle.new_job(
            task.module_path, written, queue, int(task.priority), clock.now(), encoded
        )
        stored: dict[str, object] = {"backend": self.alias, "run_after": task.run_after}
        # After `x = task(f)`, the function does not record this, so the job must.
        if task.takes_context:
            stored["takes_context"] = True
        if path := _own_path(task):
            stored["path"] = path
        job.payload = codec.encode(stored)
        job.attempt_log, job.context = "", middleware.captured_context()
        active_labels().give_to(job)
        if options:
            apply_options(job, options, task.func, [*[None] * task.takes_context, *args], kwargs)
        [job.id] = dispatch.dispatch_jobs([job])  # An earlier job may have its key.
        result = _result(task, job, [])
        task_enqueued.send_robust(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Result:
        for job in database().get(WHOLE_JOBS, [as_id(result_id) or 0]):
            if read_options(job.options).runner == RUNNER:
                return _result(_task_of(job), job, _errors_of(job))
        raise TaskResultDoesNotExist(result_id)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        try:
            self._defaults  # noqa: B018
        except InvalidValue as error:
            return [checks.Error(f"TASKS[{self.alias!r}]['OPTIONS']: {error}", id="queuety.E004")]
        return []

    @cached_property
    def _defaults(self) -> tuple[dict[str, Any], str]:
        return _with_stored(_valid_options({k.lower(): v for k, v in self.options.items()}))


def _with_stored(options: dict[str, Any]) -> tuple[dict[str, Any], str]:
    # Django's tasks are not retried after an exception, but a deploy must not lose them.
    default = {} if "max_attempts" in options else {"max_attempts": 1, "reruns_if_lost": True}
    return options, stored_options(default | options | {"runner": RUNNER})


def runner(found: Any, job: JobRecord) -> Callable[..., Any]:
    """Return what a worker calls for a task. `found` is what the job names, or a test's fake."""
    task = _task_of(job)
    result = _result(task, job, _errors_of(job) if len(_attempts(job)) > 1 else [])
    is_own = found is paths.find(job.handler)
    is_configured = task.backend in task_backends.settings
    sender = type(task.get_backend()) if is_configured else QueuetyBackend
    context = [TaskContext(task_result=result)] if task.takes_context else []

    def run(*args: Any, **kwargs: Any) -> Any:
        task_started.send_robust(sender, task_result=result)
        try:
            value = _returned(result, (task.call if is_own else found)(*context, *args, **kwargs))
        except BaseException as error:
            if _has_failed(result, job, error):
                task_finished.send_robust(sender, task_result=result)
            raise
        if not current().is_unwanted:
            task_finished.send_robust(sender, task_result=result)
        return value

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        await task_started.asend_robust(sender, task_result=result)
        try:
            value = _returned(result, await task.acall(*context, *args, **kwargs))
        except BaseException as error:
            if _has_failed(result, job, error):
                # Django 6.0's asend would hide the exception from the receiver that logs it.
                await sync_to_async(task_finished.send_robust)(sender, task_result=result)
            raise
        if not current().is_unwanted:
            await task_finished.asend_robust(sender, task_result=result)
        return value

    return run_async if is_own and iscoroutinefunction(task.func) else run


def _returned(result: Result, value: object) -> Any:
    value = _as_json(value)
    codec.encode(value, "the task's result")  # A bad result must fail before the signal is sent.
    undocumented.set_return_value(result, value)
    _finish(result, TaskResultStatus.SUCCESSFUL)
    return value


def _has_failed(result: Result, job: JobRecord, error: BaseException) -> bool:
    """Return whether the task has failed for good. Return False if it will run again."""
    has_attempts = job.attempts < read_options(job.options).max_attempts
    meant = decisive(error)
    is_stopped = isinstance(meant, RetryLater | Interrupted | CancelledError)
    if is_stopped or current().is_unwanted or (has_attempts and not isinstance(meant, Fail)):
        return False
    event = Outcome.of_error(job, Ending.FAILED, error).as_event(Event.ATTEMPT_FAILED, clock.now())
    _finish(result, TaskResultStatus.FAILED, errors=[*result.errors, _error(event)])
    return True


def _finish(result: Result, status: TaskResultStatus, **more: object) -> None:
    for name, value in {"status": status, "finished_at": timezone.now(), **more}.items():
        # The result is frozen, and Django's backends do the same.
        object.__setattr__(result, name, value)


def _result(task: AnyTask, job: JobRecord, errors: list[TaskError]) -> Result:
    attempts, (args, kwargs) = _attempts(job), arguments.read(job.arguments or "")
    starts = [datetime.fromisoformat(at) for _, at in attempts]
    result = TaskResult(
        task=task,
        id=str(job.id),
        status=_STATUSES[job.status],
        enqueued_at=_local(job.created_at),
        started_at=_local(min(starts, default=None)),
        last_attempted_at=_local(max(starts, default=None)),
        finished_at=_local(job.finished_at),
        args=list(args),
        kwargs=dict(kwargs),
        backend=task.backend,
        errors=errors,
        worker_ids=[worker_id for worker_id, _ in attempts],
    )
    if job.status is JobStatus.COMPLETED:
        undocumented.set_return_value(result, job.result and codec.decode(job.result))
    return result


def _own_path(task: AnyTask) -> str | None:
    """Return where a worker finds the task, if the path of the task's function is not enough.

    After `@task`, that path leads to the task. After `x = task(f)`, it leads to the function.
    """
    found: object
    try:
        found = paths.find(task.module_path)
        paths.check_importable(task.module_path)
    except (HandlerNotFound, InvalidDefinition) as error:
        raise InvalidTask(paths.cannot_import(task.module_path)) from error

    def is_its_task(value: Any) -> bool:
        return issubclass(type(value), Task) and value.func is task.func

    if found is task.func or is_its_task(found):
        return None
    try:
        # What is not a function is a task that a test has patched, or whose module was reloaded.
        return paths.path_of_wrapper(
            task.module_path, [task.func.__module__], is_its_task, is_shadowed=isfunction(found)
        )
    except InvalidDefinition as refusal:
        raise InvalidTask(str(refusal)) from None


def _task_of(job: JobRecord) -> AnyTask:
    stored = codec.decode(job.payload or "") | {"priority": job.priority, "queue_name": job.queue}
    path = stored.pop("path", job.handler)
    takes_context = stored.pop("takes_context", False)
    found: object = paths.find(path)
    if isinstance(found, Task):
        kind, declared = type(found), {f.name: getattr(found, f.name) for f in fields(found)}
    elif isfunction(found):
        kind = QueuetyTask
        declared = {"func": found, "takes_context": takes_context, "job_options": {}}
    else:
        raise QueuetyError(f"{path} is no longer a task or a function.")
    # The constructor would validate the task against today's settings, but it is already enqueued.
    task = object.__new__(kind)
    for name, value in (declared | stored).items():
        object.__setattr__(task, name, value)
    return task


def _attempts(job: JobRecord) -> list[list[str]]:
    return [line.split() for line in (job.attempt_log or "").splitlines()]


def _errors_of(job: JobRecord) -> list[TaskError]:
    events = database().select(EVENTS, "queuety_event_job", "job_id = %s ORDER BY id", [job.id])
    kinds = (Event.ATTEMPT_FAILED, Event.ATTEMPT_INTERRUPTED, Event.JOB_CANCELLED)
    return [_error(event) for event in events if event.event in kinds]


def _error(event: EventRecord) -> TaskError:
    """Describe an error. A task that was lost or cancelled raised none, so it gets queuety's."""
    path = event.error_type or f"{QueuetyError.__module__}.{QueuetyError.__name__}"
    return TaskError(exception_class_path=path, traceback=event.traceback or event.message)


def _as_json(value: object) -> Any:
    return json.loads(json.dumps(normalize_json(value)))


def _local(moment: datetime | None) -> datetime | None:
    """Return a time in the form that `timezone.now()` has in this project."""
    return moment.astimezone().replace(tzinfo=None) if moment and not settings.USE_TZ else moment
