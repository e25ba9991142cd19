"""`Sla`: a named clock, and its use from a function, a handler or anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias, TypedDict, Unpack

from queuety.builders import compiler
from queuety.builders.awaitable import running_scope
from queuety.durations import Seconds, span
from queuety.engine.unit_of_work import apply
from queuety.exceptions import InvalidContext, InvalidDefinition, InvalidValue
from queuety.handlers.paths import Handler
from queuety.jobs.context import running_claim
from queuety.jobs.options import check_option_names
from queuety.make_async import make_async
from queuety.statuses import Role
from queuety.text import brief
from queuety.validation import valid_name
from queuety.workflows import slas
from queuety.workflows.calendars import BusinessHours, length_of, write_calendar
from queuety.workflows.definition import SlaSpec, read_node
from queuety.workflows.hooks import HOOK_TIMEOUT
from queuety.workflows.slas import SAME_CALENDAR, Call, Verb
from queuety.workflows.steps.base import Step

DEFAULT_WARN_AT = 0.8

#: One SLA or several.
Slas: TypeAlias = "Sla | list[Sla] | tuple[Sla, ...]"


class Goal(TypedDict, total=False):
    """The parts of a duration, and its calendar. With `calendar=None`, all time counts."""

    seconds: Seconds
    minutes: float
    hours: float
    days: float
    calendar: BusinessHours | None


class Sla:
    """A named clock with a goal. It can be paused, and a miss never fails its run.

    The parts of the goal add up. With a `calendar`, only working time counts. `on_missed` runs once
    for a miss, and `on_warning` once the share `warn_at` of the goal is used, which is 0.8 by
    default. Both are hooks: they get the public state, and `timeout`, `max_attempts` and `backoff`
    are as for `on_deadline`.

    `with sla:` starts the clock and meets it. An exception that leaves the block cancels it. But if
    a durable function fails with that exception, the clock goes on, since the run may be retried.

    In a durable function or a handler, leave out the workflow's id. With an id, a method works in
    the caller's transaction. A call that is repeated changes nothing.
    """

    def __init__(
        self,
        name: str,
        seconds: Seconds = 0,
        minutes: float = 0,
        hours: float = 0,
        days: float = 0,
        *,
        calendar: BusinessHours | None = None,
        warn_at: float | None = None,
        on_warning: Handler | None = None,
        on_missed: Handler | None = None,
        timeout: Seconds | None = HOOK_TIMEOUT,
        max_attempts: int = 1,
        backoff: compiler.Backoff | None = None,
    ) -> None:
        self.name = valid_name(name, "An SLA's name")
        """The name by which a run's status and the reports know it."""
        if warn_at is not None and not (isinstance(warn_at, float) and 0 < warn_at < 1):
            raise InvalidDefinition(
                f"warn_at must be a share between 0 and 1, such as 0.75, not {brief(warn_at)}."
            )
        self._parts, self._calendar = (seconds, minutes, hours, days), calendar
        written, goal = write_calendar(calendar), length_of(calendar, *self._parts)
        handlers = {Role.ON_SLA_WARNING: on_warning, Role.ON_SLA_MISSED: on_missed}
        hooks = {
            str(role): compiler.hook(handler, timeout, max_attempts, backoff)
            for role, handler in handlers.items()
            if handler is not None
        }
        share = warn_at or (DEFAULT_WARN_AT if on_warning else None)
        self._draft = SlaSpec(self.name, goal.total_seconds(), written, share, hooks or None)

    def __repr__(self) -> str:
        return f"<SLA {self.name}>"

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._call(Verb.MEET if error is None else Verb.CANCEL, None, error=error)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock for the length of a `with` block."""
        self.pause()
        try:
            yield
        except BaseException as error:
            self._call(Verb.RESUME, None, error=error)
            raise
        self.resume()

    def start(self, id: int | None = None, **goal: Unpack[Goal]) -> None:
        """Begin a measurement, unless one is open.

        `seconds`, `minutes`, `hours`, `days` and `calendar` replace the SLA's own goal. A run that
        has completed or been cancelled raises `InvalidTransition`.
        """
        spec = self._draft
        if goal:
            parts, calendar = _parts_of(goal), goal.get("calendar", self._calendar)
            written = write_calendar(calendar)
            length = length_of(calendar, *(parts if any(parts) else self._parts))
            spec = replace(spec, seconds=length.total_seconds(), calendar=written)
        self._call(Verb.START, id, spec.written)

    def change(self, id: int | None = None, **goal: Unpack[Goal]) -> None:
        """Give the open measurement another goal, as for `start`. The time that it has used counts.

        If the run has never started this SLA, a call with an id raises `InvalidTransition`.
        """
        seconds, *others = parts = _parts_of(goal)
        written = write_calendar(goal["calendar"]) if "calendar" in goal else SAME_CALENDAR
        if any(parts):
            length_of(goal.get("calendar", self._calendar), *parts)  # This refuses a mistake now.
        elif "calendar" not in goal:
            raise InvalidValue("change() needs a duration or a calendar, such as hours=4.")
        numbers = [span(seconds, "seconds").total_seconds(), *map(float, others)]
        self._call(Verb.CHANGE, id, [numbers, written])

    def pause(self, id: int | None = None) -> None:
        """Stop the clock until it is resumed."""
        self._call(Verb.PAUSE, id)

    def resume(self, id: int | None = None) -> None:
        """Let a paused clock count again."""
        self._call(Verb.RESUME, id)

    def meet(self, id: int | None = None) -> None:
        """End the measurement, because the promised thing is done. A miss stays a miss."""
        self._call(Verb.MEET, id)

    def cancel(self, id: int | None = None) -> None:
        """End the measurement, and leave it out of the reports unless it has been missed."""
        self._call(Verb.CANCEL, id)

    astart = make_async(start)
    achange = make_async(change)
    apause = make_async(pause)
    aresume = make_async(resume)
    ameet = make_async(meet)
    acancel = make_async(cancel)

    def _call(self, verb: Verb, id: int | None, detail: Any = None, error: object = None) -> None:
        if id is None and (scope := running_scope.get()):
            if error is not None:
                scope.sla_errors[len(scope.sla_calls)] = error
            scope.sla_calls.append(Call(verb, self.name, scope.now.isoformat(), detail))
            return
        call, claim = with_final_hooks(Call(verb, self.name, "", detail)), running_claim.get(None)
        job = claim.job if claim and not running_scope.get() else None
        if job and job.workflow_id and id in (None, job.workflow_id):
            # A retry may give a step another job, but it keeps its visit.
            work = f"{job.visit} {job.item}" if job.role is Role.STEP else job.id
            id, call = job.workflow_id, call._replace(handler=f"{work} {job.token}")
        elif id is None:
            raise InvalidContext(
                f"Outside a workflow, an SLA needs the workflow's id, as in {verb}(workflow_id)."
            )
        apply(id, lambda ctx: slas.apply_from_outside(ctx, call))


def _parts_of(goal: Goal) -> list[Any]:
    check_option_names(goal, Goal.__annotations__)
    return [goal.get(unit, 0) for unit in ("seconds", "minutes", "hours", "days")]


def with_final_hooks(call: Call) -> Call:
    """Add to a start the options that its hooks declare.

    This imports the hooks, which a durable function must not do. So it is done after the call.
    """
    return call._replace(detail=_finished(call.detail)) if call.verb == Verb.START else call


@lru_cache(maxsize=1024)
def _finished(draft: str) -> str:
    spec: SlaSpec = compiler.finished(read_node(draft), {})
    return spec.written


def timed(step: Step, sla: "Slas | None", pauses: "Slas | None") -> Step:
    """Return a step with the SLAs that time it, and those that it pauses."""
    timed_by, paused = specs_of(sla, "sla="), [spec.name for spec in specs_of(pauses, "pauses=")]
    if both := [spec.name for spec in timed_by if spec.name in paused]:
        raise InvalidDefinition(f"A step cannot pause {both[0]!r}, which is to time it.")
    return replace(step, timed_by=timed_by, pauses=tuple(paused))


def specs_of(given: Any, label: str) -> tuple[SlaSpec, ...]:
    """Return the specs of one SLA or of several. `label` names the argument in an error."""
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(isinstance(each, Sla) for each in listed):
        raise InvalidDefinition(
            f"{label} takes a queuety.Sla or a list of them, not {brief(given)}."
        )
    if len({each.name for each in listed}) < len(listed):
        raise InvalidDefinition(f"{label} was given two SLAs with one name: {brief(given)}.")
    return tuple(each._draft for each in listed)
