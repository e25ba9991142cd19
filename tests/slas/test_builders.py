"""SLAs of whole runs and of steps, and deadlines that keep office hours or are moved."""

import inspect
from datetime import timedelta
from typing import Unpack

import pytest

import queuety
from queuety import InvalidDefinition, InvalidTransition, InvalidValue, durable
from queuety.builders import workflows
from queuety.models import Job, SlaClock, Workflow
from tests.slas.conftest import standing
from tests.support import handlers, trail
from tests.support.driving import HOUR, START, drain, events, flow, status
from tests.support.slas import office, reply, resolve, told

NEW = queuety.workflow("flow")


def test_every_method_that_adds_a_step_takes_slas():
    methods = filter(inspect.isfunction, vars(queuety.WorkflowBuilder).values())
    wanted = [Unpack[workflows.CommonOptions], Unpack[workflows.HandlerOptions]]
    steps = [each for each in methods if any(a in wanted for a in each.__annotations__.values())]
    assert len(steps) > 10
    for options in (workflows.CommonOptions, workflows.HandlerOptions):
        assert {"when", "sla", "pauses"} <= options.__optional_keys__


@pytest.mark.parametrize(
    "add",
    [
        lambda b, **k: b.then(handlers.scripted, **k),
        lambda b, **k: b.parallel([handlers.scripted], **k),
        lambda b, **k: b.delay(hours=2, **k),
        lambda b, **k: b.wait_for_input(**k),
        lambda b, **k: b.run_workflow(NEW.delay(hours=2), **k),
    ],
)
def test_a_step_is_timed_and_pauses_others(sim, script, add):
    script(lambda state: (sim.advance(hours=2) and None) or None)
    built = add(NEW.delay(hours=1, name="first"), sla=reply, pauses=[resolve])
    run = built.delay(hours=1, name="last").with_sla(resolve).dispatch()
    sim.advance(hours=3)
    if status(run) == "waiting_for_signal":
        queuety.submit_input(run)
    sim.advance(hours=9)
    assert [standing(run), standing(run, "resolve")] == [("met", 2), ("met", 2)]


def test_steps_that_ended_in_time_during_an_outage_raise_no_alarm(down):
    built = NEW.delay(hours=3, sla=reply).wait_for_signal("go", pauses=resolve).then(handlers.count)
    run = built.with_sla(resolve).dispatch()
    down(100)
    queuety.check_deadlines()
    assert [standing(run), standing(run, "resolve"), told()] == [("met", 3), ("paused", 3), []]


def test_a_skipped_step_is_not_timed_and_a_timeout_is_no_reply(sim):
    built = NEW.delay(1, when="never", sla=resolve)
    run = built.wait_for_input(timeout=3600, on_timeout=queuety.END, sla=reply).dispatch()
    sim.advance(hours=9)
    assert (standing(run), SlaClock.objects.count()) == (("cancelled", 1), 1)


def test_each_visit_is_measured_once_however_often_it_is_retried(sim):
    built = NEW.then(handlers.explode_until_mended, "try", max_attempts=2, sla=reply)
    run = built.wait_for_signal("go").repeat_until("try", "stop").dispatch()
    sim.advance(hours=1)
    trail.open_gate("mended")
    queuety.retry_workflow(run)
    sim.drain()
    assert standing(run) == ("met", 1)
    queuety.signal(run, "go")
    sim.drain()
    assert (standing(run), SlaClock.objects.count()) == (("met", 0), 2)


def test_a_machines_state_is_timed_until_the_machine_leaves_it(sim):
    built = queuety.machine("m").state("new", handlers.count, sla=reply).on("answer", "open")
    run = built.state("open").on("close", "done").state("done", final=True).dispatch()
    for event in ("close", "answer"):
        sim.advance(hours=1)
        queuety.signal(run, event)
    assert (standing(run), SlaClock.objects.count()) == (("met", 2), 1)


def test_a_rewind_and_an_upgrade_end_the_clocks_of_the_step_that_they_leave(sim):
    first = NEW.then(handlers.count).delay(hours=1).with_sla(resolve)
    rewound, upgraded = first.wait_for_input(sla=reply, pauses=resolve).dispatch_many([{}, {}])
    sim.advance(hours=2)
    queuety.rewind_workflow(rewound, "count")
    first.wait_for_input().upgrade(upgraded)
    for run in (rewound, upgraded):
        assert [standing(run), standing(run, "resolve")] == [("cancelled", 1), ("running", 1)]


@pytest.mark.parametrize("action", [None, handlers.count])
def test_a_clock_that_was_met_from_outside_is_not_started_again_in_the_same_state(sim, action):
    built = queuety.machine("m").state("new", action, sla=reply).on("answer", "open")
    run = built.state("open").on("close", "done").state("done", final=True).dispatch()
    reply.meet(run)
    queuety.signal(run, "close")
    sim.advance(hours=9)
    assert (standing(run), told(), "event_dropped" in events(run)) == (("met", 0), [], True)


def test_an_upgrade_does_not_start_a_clock_again(sim):
    built = NEW.wait_for_input(sla=reply)
    reply.meet(run := built.dispatch())
    built.then(handlers.count).upgrade(run)
    sim.advance(hours=9)
    assert (standing(run), told()) == (("met", 0), [])


@pytest.mark.parametrize("first", [drain, queuety.check_deadlines])
def test_a_child_that_ended_in_time_during_an_outage_meets_its_parents_clock(down, first):
    middle = queuety.workflow("middle").run_workflow(queuety.workflow("child").delay(hours=1))
    run = NEW.run_workflow(middle).with_sla(reply).dispatch()
    down(100)
    first()
    drain()
    queuety.check_deadlines()
    assert (standing(run), told()) == (("met", 1), [])


def test_a_childs_timer_does_not_keep_back_the_alarm_while_no_worker_is_up(down):
    child = queuety.workflow("child").delay(hours=1).then(handlers.count)
    NEW.run_workflow(child).with_sla(reply).dispatch()
    down(5)
    queuety.check_deadlines()
    assert told() == ["reply"]


def test_a_run_that_a_scheduled_handler_dispatches_counts_from_its_own_start(down, script):
    script(lambda state: {"run": NEW.wait_for_input().with_sla(reply).dispatch()})
    queuety.set_schedule("nightly", flow(handlers.scripted), cron="0 1 * * *")
    down(6)
    drain()
    assert standing(Workflow.objects.latest("pk").pk) == ("running", 0)


def test_a_scheduled_run_counts_from_its_tick_and_its_child_and_fork_do_not(down):
    child = queuety.workflow("child").wait_for_input().with_sla(reply)
    queuety.set_schedule("nightly", NEW.run_workflow(child).with_sla(reply), cron="0 1 * * *")
    down(6)
    drain()
    queuety.check_deadlines()
    run, child_id = Workflow.objects.order_by("pk").values_list("pk", flat=True)
    assert [standing(run), standing(child_id)] == [("missed", 5), ("running", 0)]
    assert standing(queuety.fork_workflow(run)) == ("running", 0)


def test_a_run_that_starts_later_counts_from_then(sim):
    run = flow(handlers.count).with_sla(reply).dispatch(run_at=START + 9 * HOUR)
    reply.pause(run)
    sim.advance(hours=1)
    reply.resume(run)
    assert queuety.workflow_status(run).slas["reply"].due_at == START + 13 * HOUR
    sim.advance(hours=20)
    assert standing(run) == ("met", 0)


@durable.workflow(must_complete_within={"days": 2}, should_complete_within=3600, calendar=office)
async def in_office_hours():
    await durable.wait_for_signal("go")


def test_deadlines_keep_office_hours(sim):
    built = NEW.wait_for_input().must_complete_within(days=2, calendar=office)
    runs = [built.should_complete_within(hours=1, calendar=office).dispatch()]
    runs.append(in_office_hours.dispatch())
    times = set(Workflow.objects.values_list("deadline_at", "overdue_at"))
    assert times == {(START + (48 + 17.5) * HOUR, START + 34 * HOUR)}
    sim.advance(days=7)
    copy = queuety.fork_workflow(runs[0])
    assert queuety.workflow_status(copy).deadline_at == sim.now + (24 + 17.5) * HOUR
    with pytest.raises(InvalidValue, match="timedelta cannot tell"):
        NEW.must_complete_within(timedelta(days=1), calendar=office)
    with pytest.raises(InvalidDefinition, match="is for deadlines"):
        durable.workflow(calendar=office, name="other")(in_office_hours.function)


def test_a_deadline_can_be_moved_to_any_time_or_removed(down):
    built = NEW.run_workflow(flow(handlers.count)).must_complete_within(hours=9)
    run = built.on_deadline(handlers.alert).dispatch()
    job = Job.objects.filter(workflow=run + 1)
    queuety.set_deadline(run, START + timedelta(seconds=30))
    assert job.get().rank_at < START
    queuety.set_deadline(run, None)
    down(10)
    assert (queuety.check_deadlines(), job.get().rank_at) == (0, START)
    assert Workflow.objects.filter(risk=None, parents_deadline_at=None).count() == 2
    for _ in range(2):
        queuety.set_deadline(run, START)
    assert (queuety.check_deadlines(), trail.alerts()) == (1, [run])
    assert events(run).count("workflow_deadline_set") == 3
    with pytest.raises(InvalidValue, match="needs a time zone"):
        queuety.set_deadline(run, START.replace(tzinfo=None))
    queuety.cancel_workflow(run)
    with pytest.raises(InvalidTransition, match="cancelled"):
        queuety.set_deadline(run, None)
