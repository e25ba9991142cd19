"""Schedules as the code declares them."""

import logging
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from functools import cached_property
from typing import Any

from django.urls import get_urlconf

from queuety import undocumented
from queuety.builders.jobs import JobCall
from queuety.durations import Seconds
from queuety.exceptions import InvalidContext, InvalidDefinition, InvalidValue
from queuety.jobs.context import running_claim
from queuety.schedules import targets
from queuety.schedules.targets import Schedulable, Target
from queuety.schedules.timetable import Overlap, Timetable, valid_timetable
from queuety.text import brief
from queuety.validation import valid_name

#: Django calls a view from one of these modules, or from asgiref if it has to change threads.
_CALLERS_OF_VIEWS = ("django.core.handlers.", "asgiref.")

logger = logging.getLogger("queuety.schedules")


@dataclass(frozen=True)
class DeclaredSchedule:
    name: str
    target: Target
    timetable: Timetable

    @property
    def runs(self) -> str:
        return targets.name_of(self.target)

    @property
    def payload(self) -> object:
        target = self.target
        return [target.args, target.kwargs] if isinstance(target, JobCall) else target.state

    @cached_property
    def problem(self) -> str | None:
        """Why the schedule could never run, or None."""
        try:
            targets.write_payload(self.target)
        except InvalidValue as error:
            return str(error)
        return self.timetable.problem


schedules: dict[str, DeclaredSchedule] = {}


def schedule(
    name: str,
    job_or_workflow: Schedulable,
    cron: str | None = None,
    *,
    every: Seconds | None = None,
    timezone: str | tzinfo | None = None,
    overlap: Overlap = "allow",
    catch_up: bool = False,
    payload: dict[str, Any] | None = None,
) -> None:
    """Declare a schedule, which dispatches a job or a workflow once for each tick.

    Call this at the top level of an app's `jobs`, `workflows` or `schedules` module, which every
    worker imports. In a request or a handler it raises `InvalidContext`: use `set_schedule` there.

    Give either `cron`, with its `timezone`, or `every`. `payload` is a job's keyword arguments, or
    a workflow's state. `overlap` says what becomes of a tick that comes while the last run is
    unfinished. With `catch_up`, downtime is followed by each missed run instead of one.
    """
    _refuse_at_run_time(name)
    timetable = valid_timetable(cron, every, timezone, overlap, catch_up)
    name = valid_schedule_name(name)
    new = DeclaredSchedule(name, targets.with_payload(job_or_workflow, payload), timetable)
    # An equal schedule may come again, if its module is imported under two names.
    known = schedules.setdefault(name, new)
    if (known.timetable, known.runs, known.payload) != (timetable, new.runs, new.payload):
        raise InvalidDefinition(f"Another schedule is named {name!r} already.")


def valid_schedule_name(name: object) -> str:
    return valid_name(name, "A schedule's name")


def _refuse_at_run_time(name: object) -> None:
    """Refuse a call from a request or a handler, because no worker would hear of the schedule.

    A module may be imported for the first time by either, and that must not fail.
    """
    in_handler = running_claim.get(None) is not None
    if not (in_handler or get_urlconf()):  # Django sets the URLconf for each request.
        return
    here = sys._getframe()
    callers = {str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(here)}
    if any(map(undocumented.is_being_imported, callers)):
        if in_handler:
            logger.warning(
                "The schedule %s will not tick, because its module was first imported by a "
                "handler. Declare it in an app's jobs, workflows or schedules module.",
                brief(name),
            )
    elif in_handler or any(module.startswith(_CALLERS_OF_VIEWS) for module in callers):
        raise InvalidContext(
            f"queuety.schedule() has no effect in a {'handler' if in_handler else 'request'}, "
            "because it only declares a schedule to its own process. Use queuety.set_schedule()."
        )


def problems() -> Iterator[str]:
    for declared in schedules.values():
        if declared.problem:
            yield f"The schedule {declared.name!r} cannot run. {declared.problem}"
