"""The public functions that change schedules. They work in the caller's transaction."""

from collections.abc import Callable
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, TypeVar

from queuety import clock
from queuety.builders.jobs import JobCall
from queuety.db import Database, database
from queuety.db.schedules import key_of, named
from queuety.durations import Seconds
from queuety.engine import schedules as stored
from queuety.engine.erasure import unless_erased
from queuety.exceptions import InvalidValue, Mismatch
from queuety.jobs.middleware import captured_context
from queuety.jobs.tenants import active_labels, active_tenant
from queuety.make_async import make_async
from queuety.schedules import declared, progress, runs, targets
from queuety.schedules.declared import valid_schedule_name
from queuety.schedules.targets import Schedulable
from queuety.schedules.ticking import Ticking
from queuety.schedules.timetable import Overlap, read_timetable, valid_timetable
from queuety.text import one_line

if TYPE_CHECKING:
    from queuety.models import Schedule

T = TypeVar("T")


def set_schedule(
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
    """Create or replace a schedule that is kept in the database. It takes what `schedule` takes.

    It commits with your transaction, and workers follow it within two seconds. It belongs to the
    active tenant and subject, and its runs get those and the middleware's context of this call.
    Replacing a schedule loses no tick that is due, and does not resume a paused one.

    A bad expression or zone raises `InvalidValue`, with a message that is fit to show in a form. So
    does a name that the code declares. If the code declares the name later, the schedule that was
    set wins. A key function or a `Debounce` cannot be stored, so put those on the job's decorator.
    """
    if (name := valid_schedule_name(name)) in declared.schedules:
        raise _is_declared(name)
    given = valid_timetable(cron, every, timezone, overlap, catch_up)
    if given.problem:
        raise InvalidValue(given.problem)
    timetable = read_timetable(written := given.written())
    if timetable.problem:  # A zone of another library may have a name that zoneinfo lacks.
        raise InvalidValue(timetable.problem)
    target, db = targets.with_payload(job_or_workflow, payload), database()
    about = target.function.options.get("subject") if isinstance(target, JobCall) else None
    labels = active_labels(about)
    columns = labels._asdict() | {
        "timetable": written,
        "runs": targets.name_of(target),
        "target": targets.write(target),
        "payload": targets.write_payload(target),
        "context": captured_context(),
    }
    db.check_storable("".join(filter(None, columns.values())))

    def replace(row: "Schedule") -> Ticking:
        progress.mend(row)
        now, ticking = clock.now(), Ticking(db, runs_project_code=False)
        old = progress.timetable_of(row) if row.is_stored and not progress.damage(row) else None
        if not old or old.timing != timetable.timing:
            if old and not row.problem:
                ticking.close_timing(row, old, now)
            row.rules, row.done_until = "{}", max(row.done_until, now)
        for column, value in columns.items():
            setattr(row, column, value)
        progress.note_timing(timetable, row, now)
        progress.look_at(row, progress.next_tick(timetable, row))
        return ticking

    def write() -> None:
        if ticking := stored.change(db, key_of(name, labels.tenant), replace, create=True):
            ticking.log()

    unless_erased(labels, write)


def delete_schedule(name: str) -> bool:
    """Delete the active tenant's schedule that `set_schedule` made. Return whether there was one.

    It commits with your transaction. Runs that have been dispatched already go on. A tick that has
    not been dispatched is dropped.
    """
    db, name = database(), valid_schedule_name(name)
    row = db.rows("Schedule").filter(key=key_of(name, active_tenant())).exclude(target=None)
    if row.delete()[0]:
        return True
    if name in declared.schedules:
        raise _is_declared(name)
    _refuse_if_a_tenant_has(db, name)
    return False


def pause_schedule(name: str) -> None:
    """Stop a schedule's ticks. It stays paused across deploys, and when it is replaced."""

    def pause(row: "Schedule") -> None:
        row.paused = True
        progress.look_at(row, None)

    _change(name, pause)


def resume_schedule(name: str) -> None:
    """Let a schedule run from its next tick. Ticks that fell in the pause are not made up.

    This also restarts a schedule that has stopped because its row is damaged.
    """

    def resume(row: "Schedule") -> None:
        if row.paused:
            row.paused, row.done_until = False, max(row.done_until, clock.now())
        progress.look_at(row, clock.now())

    _change(name, resume)


def run_schedule(name: str) -> int:
    """Dispatch a schedule now, beside its ticks. Return the id of the job or workflow."""

    def run(row: "Schedule") -> int:
        try:
            target = runs.target_of(row) if row.is_stored else declared.schedules[name].target
        except Mismatch as error:
            raise InvalidValue(str(error)) from error
        return runs.prepare(row, target, clock.now())(row)

    return _change(name, run)


def _change(name: str, work: Callable[["Schedule"], T]) -> T:
    """Change the active tenant's schedule of this name, or else the declared one."""
    db, name, tenant = database(), valid_schedule_name(name), active_tenant()

    def mend_first(row: "Schedule") -> tuple[T] | None:
        if not (row.is_stored or row.key in declared.schedules):
            return None  # The row has outlived its declaration.
        progress.mend(row)
        return (work(row),)

    done = stored.change(db, key_of(name, tenant), mend_first) if tenant else None
    if not done and (not tenant or name in declared.schedules):
        done = stored.change(db, name, mend_first, create=name in declared.schedules)
    if not done:
        raise no_schedule(db, name)
    return done[0]


def no_schedule(db: Database, name: str) -> InvalidValue:
    _refuse_if_a_tenant_has(db, name)
    whose = f" for the tenant {tenant!r}" if (tenant := active_tenant()) else ""
    known = one_line(", ".join(sorted(declared.schedules)) or "none", 1000)
    return InvalidValue(
        f"No schedule is declared as {name!r}, or set under that name{whose}. Declared: {known}."
    )


def _refuse_if_a_tenant_has(db: Database, name: str) -> None:
    """Catch a call that has left out the tenant, which would otherwise seem to find nothing."""
    if not active_tenant() and named(db, name).exclude(key=name).exists():
        raise InvalidValue(
            f"The schedule {name!r} belongs to a tenant. Name that tenant with queuety.tenant(), "
            "or with --tenant on the command line."
        )


def _is_declared(name: str) -> InvalidValue:
    return InvalidValue(
        f"The schedule {name!r} is declared in the code, so it cannot be set or deleted."
    )


aset_schedule = make_async(set_schedule)
adelete_schedule = make_async(delete_schedule)
apause_schedule = make_async(pause_schedule)
aresume_schedule = make_async(resume_schedule)
arun_schedule = make_async(run_schedule)
