"""The builder's methods that concern a whole workflow: defaults, deadlines, hooks and budgets."""

from dataclasses import replace
from typing import Self

from queuety.builders import compiler
from queuety.builders.compiler import Backoff
from queuety.builders.dispatchable import Dispatchable
from queuety.builders.slas import Sla, Slas, specs_of
from queuety.durations import Seconds
from queuety.handlers.paths import Handler
from queuety.jobs.options import valid_options
from queuety.statuses import Role
from queuety.validation import valid_count, valid_flag, valid_name
from queuety.workflows.calendars import BusinessHours, length_of, write_calendar
from queuety.workflows.definition import JobSpec
from queuety.workflows.hooks import HOOK_TIMEOUT


class PolicyBuilder(Dispatchable):
    """These methods may come anywhere in a chain. A later call replaces an earlier one."""

    def version(self, label: str) -> Self:
        """Set a label that the admin shows beside the definition's digest."""
        return self._with(version=valid_name(label, "A version"))

    def compensate_on_failure(self) -> Self:
        """Run the compensations on failure and expiry, as well as on cancellation.

        Once a compensation has begun, the run cannot be retried.
        """
        return self._with(compensate_on_failure=True)

    # Defaults for every step

    def on_queue(self, queue: str) -> Self:
        """Put the jobs of every step on this queue, unless the step or its handler names one."""
        return self._default(queue=queue)

    def with_priority(self, priority: int) -> Self:
        """Give every step this priority, unless the step or its handler has one.

        It is from -100 to 100, and 0 by default. Jobs with a higher priority are claimed first.
        """
        return self._default(priority=priority)

    def max_attempts(self, attempts: int) -> Self:
        """Try each step's jobs this many times, unless the step or its handler says otherwise."""
        return self._default(max_attempts=attempts)

    def _default(self, **option: object) -> Self:
        return replace(self, _defaults={**self._defaults, **valid_options(option)})

    # Deadlines and hooks

    def must_complete_within(
        self,
        seconds: Seconds = 0,
        minutes: float = 0,
        hours: float = 0,
        days: float = 0,
        *,
        even_while_waiting: bool = False,
        calendar: BusinessHours | None = None,
    ) -> Self:
        """Fail a run that is still running this long after its dispatch, or its `run_at`.

        The parts of the duration add up. The deadline does not end a wait for a signal or for other
        workflows, unless `even_while_waiting` is true. It never expires a paused run.
        With a `calendar`, only working time counts, and `days` are working days.
        """
        return self._with(
            deadline_calendar=write_calendar(calendar),
            deadline=length_of(calendar, seconds, minutes, hours, days).total_seconds(),
            even_while_waiting=valid_flag(even_while_waiting, "even_while_waiting"),
        )

    def should_complete_within(
        self,
        seconds: Seconds = 0,
        minutes: float = 0,
        hours: float = 0,
        days: float = 0,
        *,
        calendar: BusinessHours | None = None,
    ) -> Self:
        """Log a run as overdue after this long, and let it carry on.

        The parts of the duration add up. Add `on_overdue` to have a handler told.
        With a `calendar`, only working time counts, and `days` are working days.
        """
        return self._with(
            soft_deadline_calendar=write_calendar(calendar),
            soft_deadline=length_of(calendar, seconds, minutes, hours, days).total_seconds(),
        )

    def with_sla(self, sla: Slas, *more: Sla) -> Self:
        """Add SLAs that start with each run, or at its tick, and are met when it completes."""
        added = specs_of([sla, *more] if more else sla, "with_sla()")
        by_name = {spec.name: spec for spec in (*(self._outline.slas or ()), *added)}
        return self._with(slas=tuple(by_name.values()) or None)

    def on_deadline(
        self,
        handler: Handler,
        timeout: Seconds | None = HOOK_TIMEOUT,
        *,
        max_attempts: int = 1,
        backoff: Backoff | None = None,
    ) -> Self:
        """Call a handler with the public state, once for each expiry.

        A worker runs it in a process kept for hooks, so it never waits behind other jobs, and stops
        it after `timeout`. An exception or a timeout is retried only if `max_attempts` is more than
        1, after the waits in `backoff`. The handler runs again in any case if its process dies.
        """
        return self._on(Role.ON_DEADLINE, compiler.hook(handler, timeout, max_attempts, backoff))

    def on_overdue(
        self,
        handler: Handler,
        timeout: Seconds | None = HOOK_TIMEOUT,
        *,
        max_attempts: int = 1,
        backoff: Backoff | None = None,
    ) -> Self:
        """Call a handler with the public state when `should_complete_within` has passed.

        `timeout`, `max_attempts` and `backoff` are as for `on_deadline`.
        """
        return self._on(Role.ON_OVERDUE, compiler.hook(handler, timeout, max_attempts, backoff))

    def on_at_risk(
        self,
        handler: Handler,
        timeout: Seconds | None = HOOK_TIMEOUT,
        *,
        max_attempts: int = 1,
        backoff: Backoff | None = None,
    ) -> Self:
        """Call a handler with the public state when a run is forecast to miss its deadline.

        It is also called for a run that waits or is paused past its deadline, but only once in all
        for each deadline.

        `timeout`, `max_attempts` and `backoff` are as for `on_deadline`.
        """
        return self._on(Role.ON_AT_RISK, compiler.hook(handler, timeout, max_attempts, backoff))

    def on_failure(
        self,
        handler: Handler,
        timeout: Seconds | None = HOOK_TIMEOUT,
        *,
        max_attempts: int = 1,
        backoff: Backoff | None = None,
    ) -> Self:
        """Call a handler with the public state, once for each failure, after any compensations.

        `timeout`, `max_attempts` and `backoff` are as for `on_deadline`.
        """
        return self._on(Role.ON_FAILURE, compiler.hook(handler, timeout, max_attempts, backoff))

    def on_cancel(
        self,
        handler: Handler,
        timeout: Seconds | None = HOOK_TIMEOUT,
        *,
        max_attempts: int = 1,
        backoff: Backoff | None = None,
    ) -> Self:
        """Call a handler with the public state on cancellation, after any compensations.

        `timeout`, `max_attempts` and `backoff` are as for `on_deadline`.
        """
        return self._on(Role.ON_CANCEL, compiler.hook(handler, timeout, max_attempts, backoff))

    def _on(self, role: Role, task: JobSpec) -> Self:
        return self._with(hooks={**(self._outline.hooks or {}), role: task})

    # Budgets. Passing one fails the workflow at once.

    def max_transitions(self, n: int) -> Self:
        """Fail a run that would make more than `n` visits to steps. Each round of a loop counts."""
        return self._with(max_transitions=valid_count(n, "max_transitions"))

    def max_for_each_items(self, n: int) -> Self:
        """Fail a run if one of its `for_each` steps is given more than `n` items."""
        return self._with(max_for_each_items=valid_count(n, "max_for_each_items"))

    def max_state_bytes(self, n: int) -> Self:
        """Fail a run whose encoded state would be larger than `n` bytes."""
        return self._with(max_state_bytes=valid_count(n, "max_state_bytes"))

    def max_started_workflows(self, n: int) -> Self:
        """Fail a run that would start more than `n` workflows, its children included."""
        return self._with(max_started_workflows=valid_count(n, "max_started_workflows"))

    def prune_state_after(self, steps: int = 2) -> Self:
        """Keep only the keys of the dispatch, and those that this many latest steps returned.

        Delays, repeats and skipped steps do not count. The history keeps every output.
        """
        return self._with(prune_state_after=valid_count(steps, "steps"))
