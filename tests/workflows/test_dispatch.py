from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction

import queuety
from queuety.engine import definitions
from queuety.models import Definition, Job, Workflow
from tests.support import trail
from tests.support.driving import (
    all_at_once,
    all_rows,
    drain,
    events,
    flow,
    in_thread,
    query,
    state,
    status,
    wait_until,
    with_row_locks,
)
from tests.support.handlers import count, nothing
from tests.support.models import ProxyWrite, Write

pytestmark = pytest.mark.django_db
committing = pytest.mark.django_db(transaction=True)

one_step = flow(count)


def test_a_new_workflow_is_running_on_its_first_step(clock):
    run = flow(count, nothing).dispatch({"price": Decimal("1.50"), "_token": "x"})
    assert queuety.workflow_status(run) == queuety.WorkflowSnapshot(
        id=run,
        name="flow",
        status=queuety.WorkflowStatus.RUNNING,
        state={"price": Decimal("1.50")},
        current_step=0,
        step_name="count",
        total_steps=2,
        error_message=None,
        deadline_at=None,
        deadline_exceeded=False,
        waiting_for=[],
        created_at=datetime.now(UTC),
        finished_at=None,
        visit=0,
        expected_at=None,
        at_risk=False,
        tenant=None,
        progress=None,
        reason="No live worker serves queue 'default'.",
        version=None,
        run_at=None,
        result=None,
        slas={},
    )
    assert events(run) == ["workflow_started"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"state": [1]}, "must be a dict"),
        ({"state": {"a": {1}}}, "a is of type set"),
        ({"deadline": datetime(2030, 1, 1)}, "needs a time zone"),
        ({"deadline": datetime.max.replace(tzinfo=UTC)}, "year 9000"),
        ({"deadline": timedelta(0)}, "more than zero"),
        ({"deadline": 60}, "aware datetime or a timedelta"),
        ({"idempotency_key": 7}, "must be a string"),
        ({"subject": "order 7"}, "model instance"),
        ({"subject": Write()}, "saved first"),
    ],
)
def test_a_bad_argument_is_refused_and_nothing_is_written(arguments, said):
    before = all_rows()
    with pytest.raises(queuety.InvalidValue, match=said):
        one_step.dispatch(**arguments)
    assert all_rows() == before


def test_dispatch_many_returns_ids_in_order_in_a_few_statements(django_assert_max_num_queries):
    with django_assert_max_num_queries(20):
        runs = one_step.dispatch_many({"n": n} for n in range(1200))
    assert [state(run)["n"] for run in runs[::100]] == list(range(0, 1200, 100))
    assert list(Job.objects.order_by("id").values_list("workflow", flat=True)) == runs
    assert one_step.dispatch_many([]) == []


def test_dispatch_many_is_all_or_nothing():
    with pytest.raises(queuety.InvalidState, match=r"states\[1\]"):
        one_step.dispatch_many([{}, {"a": float("nan")}])
    with pytest.raises(queuety.InvalidValue, match="list of states"):
        one_step.dispatch_many({"a": 1})
    assert not Workflow.objects.exists()


def test_it_can_be_awaited():
    run = async_to_sync(one_step.adispatch)({"n": 4})
    async_to_sync(queuety.apause_workflow)(run)
    assert async_to_sync(queuety.aworkflow_status)(run).status == "paused"


def test_a_subject_finds_its_workflows():
    order, other = (Write.objects.create(workflow_id=0) for _ in range(2))
    run = one_step.dispatch(subject=order)
    one_step.dispatch(subject=other)
    assert Workflow.objects.about(order).get().pk == run
    assert Workflow.objects.about(ProxyWrite.objects.get(pk=order.pk)).get().pk == run


def test_a_run_keeps_the_definition_that_it_started_with(monkeypatch):
    old = queuety.workflow("flow").then(count, "a").then(count, "b").dispatch()
    new = queuety.workflow("flow").then(count, "x").then(count, "b").then(count, "a").dispatch()
    monkeypatch.setattr(definitions, "_definitions", {})
    drain()
    assert (trail.steps(old), trail.steps(new)) == (["a", "b"], ["x", "b", "a"])


def test_a_definition_is_stored_once_and_again_after_a_rollback():
    with transaction.atomic():
        one_step.dispatch()
        transaction.set_rollback(True)
    one_step.dispatch()
    one_step.dispatch()
    assert Definition.objects.count() == 1


def test_a_key_returns_the_first_id_whatever_its_outcome():
    run = one_step.dispatch({"n": 1}, idempotency_key="k")
    queuety.cancel_workflow(run)
    assert one_step.dispatch({"n": 2}, idempotency_key="k") == run
    assert queuety.workflow("other").then(count).dispatch(idempotency_key="k") != run
    Workflow.objects.filter(pk=run).delete()
    assert state(one_step.dispatch({"n": 3}, idempotency_key="k")) == {"n": 3}


def test_keys_are_any_string_compared_exactly():
    keys = ["", " ", "a", "A", "a ", "á", "\0", "\ud83d\ude00", "😀", "k" * 99_999, "k" * 100_000]
    first = [one_step.dispatch(idempotency_key=key) for key in keys]
    assert len(set(first)) == len(keys)
    assert [one_step.dispatch(idempotency_key=key) for key in keys] == first


@committing
def test_a_workflow_exists_exactly_if_its_transaction_commits():
    with transaction.atomic():
        kept = one_step.dispatch()
        with transaction.atomic():
            one_step.dispatch()
            transaction.set_rollback(True)
    with transaction.atomic():
        one_step.dispatch()
        transaction.set_rollback(True)
    assert list(Workflow.objects.values_list("pk", flat=True)) == [kept]
    assert Job.objects.get().workflow_id == kept


@committing
def test_no_worker_sees_a_workflow_before_the_commit(workers):
    workers.start_and_wait()
    with transaction.atomic():
        held = one_step.dispatch()
        if connection.vendor != "sqlite":
            later = in_thread(one_step.dispatch).result()  # Not held up by this transaction.
            wait_until(lambda: trail.steps(later))
        assert in_thread(Workflow.objects.filter(pk=held).count).result() == 0
        assert trail.steps(held) == []
    wait_until(lambda: status(held) == "completed")


@committing
def test_a_process_that_exits_right_after_the_commit_has_dispatched(workers):
    program = (
        "import os\nfrom django.db import transaction\n"
        f"from {__name__} import one_step\n"
        "with transaction.atomic():\n    one_step.dispatch()\n"
        "os._exit(0)"
    )
    assert workers.command("shell", "-c", program).wait() == 0
    drain()
    assert Workflow.objects.get().status == "completed"


def dispatch_with_key_and_write(n):
    with transaction.atomic():
        run = one_step.dispatch(idempotency_key="k")
        Write.objects.create(workflow_id=run)
    return run


@committing
def test_twenty_transactions_with_one_key_share_one_workflow():
    runs = all_at_once(20, dispatch_with_key_and_write)
    assert set(runs) == {Workflow.objects.get().pk}
    assert (Job.objects.count(), Write.objects.count()) == (1, 20)


def transactions_waiting_for_locks():
    sql = {
        "postgresql": "SELECT count(*) FROM pg_stat_activity "
        "WHERE wait_event_type = 'Lock' AND datname = current_database()",
        "mysql": "SELECT count(*) FROM information_schema.processlist WHERE db = database() "
        "AND id <> CONNECTION_ID() "
        "AND (state = 'User lock' OR info LIKE '%INSERT INTO queuety_idempotencykey%')",
    }
    return query(sql[connection.vendor])


@committing
def test_twenty_transactions_with_one_key_survive_the_first_rolling_back():
    with transaction.atomic():
        one_step.dispatch(idempotency_key="k")
        others = [in_thread(dispatch_with_key_and_write, n) for n in range(19)]
        if connection.vendor != "sqlite":
            wait_until(lambda: in_thread(transactions_waiting_for_locks).result() == 19)
        transaction.set_rollback(True)
    assert {other.result() for other in others} == {Workflow.objects.get().pk}
    assert Write.objects.count() == 19


@committing
@with_row_locks
def test_a_key_taken_after_an_old_snapshot_gives_its_id_or_says_why_not():
    with transaction.atomic():
        connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        assert not Workflow.objects.exists()
        first = in_thread(lambda: one_step.dispatch(idempotency_key="k")).result()
        if connection.vendor == "mysql":
            assert one_step.dispatch(idempotency_key="k") == first
        else:
            with pytest.raises(queuety.InvalidContext, match="isolation level"):
                one_step.dispatch(idempotency_key="k")
        Write.objects.create(workflow_id=0)
    assert Workflow.objects.count() == 1
