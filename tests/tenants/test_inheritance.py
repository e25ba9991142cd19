"""Which tenant each kind of work has, and which keys a tenant has to itself."""

from datetime import timedelta
from uuid import UUID

import pytest
from django.dispatch import Signal

import queuety
from queuety import durable, signals
from queuety.models import Job, Workflow
from tests.support import jobs, trail
from tests.support.driving import PAST, all_jobs_finished, error, flow, status
from tests.support.receiver import Receiver
from tests.workflows.test_exports import VERSION_1


@queuety.job
def leaf(name):
    trail.leave("leaf", name=name, tenant=queuety.current().tenant)


def relay(state, *item):
    """Dispatches a job, so that the trail shows the tenant that this handler passes on."""
    leaf.dispatch(state["for"])


async def async_relay(state):
    await leaf.adispatch(state["for"])


def give_up(state):
    raise queuety.Fail("no")


@queuety.job
def relay_job(name):
    leaf.dispatch(name)


@durable.workflow
async def tenants_child(name: str) -> None:
    await relay_job.call(name)


@durable.workflow(compensate_on_failure=True)
async def tenants_parent(name: str) -> None:
    await tenants_child.call(name)
    durable.compensate(relay_job.call(name))
    await durable.gather([relay_job.call(name), relay_job.call(name)])
    raise queuety.Fail("no")


def by_trigger(name):
    fired = Signal()
    flow(relay).trigger_on(fired, state=lambda: {"for": name})
    fired.send(None)


def by_task(name):
    pytest.importorskip("django.tasks").task(relay).enqueue({"for": name})


def start(built, **options):
    return lambda name: built.dispatch({"for": name, "items": [{}, {}]}, **options)


undone = flow(relay).compensate_with(relay).then(give_up).compensate_on_failure()
machine = queuety.machine("machine").state("first", action=relay, final=True)

#: How to dispatch each kind of work, and how many leaves it leads to.
KINDS = {
    "job": (relay_job.dispatch, 1),
    "many jobs": (lambda name: relay_job.dispatch_many([{"name": name}] * 2), 2),
    "steps": (start(flow(relay).then(async_relay).then(relay, atomic=True, timeout=60)), 3),
    "many workflows": (lambda name: flow(relay).dispatch_many([{"for": name}] * 2), 2),
    "items": (start(flow().for_each("items", relay, "done").parallel([relay, async_relay])), 4),
    "children": (start(flow().run_workflow(flow(relay)).start_workflows("items", flow(relay))), 3),
    "compensation and hook": (start(undone.on_failure(relay)), 3),
    "deadline hook": (start(flow().delay(600).on_deadline(relay), deadline=PAST), 1),
    "machine": (start(machine), 1),
    "durable function": (tenants_parent.dispatch, 4),
    "chain": (lambda name: queuety.chain([relay_job.call(name)]).dispatch(), 1),
    "batch": (lambda n: queuety.batch([relay_job.call(n)]).always(relay_job.call(n)).dispatch(), 2),
    "trigger": (by_trigger, 1),
    "task": (by_task, 1),
}
TENANTS = ["acme", "globex", None]


def dispatch_for_each_tenant(dispatch):
    for name in TENANTS:
        with queuety.tenant(name):
            dispatch(name)


def assert_each_has_its_own(count):
    found = [(each.name, each.tenant) for each in trail.read("leaf")]
    assert sorted(found, key=str) == sorted([(name, name) for name in TENANTS] * count, key=str)


@pytest.mark.parametrize("kind", KINDS)
def test_work_passes_its_tenant_on_whatever_block_the_simulator_runs_in(sim, kind):
    dispatch, count = KINDS[kind]
    dispatch_for_each_tenant(dispatch)
    with queuety.tenant("bystander"):
        sim.advance(60)
    assert_each_has_its_own(count)
    for model in (Job, Workflow):
        assert not model.objects.filter(tenant="bystander").exists()


def test_a_worker_gives_each_handler_its_own_tenant(workers):
    kinds = [each for kind, each in KINDS.items() if kind != "task"]
    for dispatch, _ in kinds:
        dispatch_for_each_tenant(dispatch)
    queuety.check_deadlines()
    workers.drain()
    assert all_jobs_finished()
    assert_each_has_its_own(sum(count for _, count in kinds))


def test_a_block_wins_over_an_outer_block_and_over_the_handlers_tenant(sim, script):
    @script
    def dispatch_for_others():
        for name in ("globex", None):
            with queuety.tenant(name):
                leaf.dispatch(name)
        leaf.dispatch("acme")

    with queuety.tenant("outer"), queuety.tenant("acme"):
        jobs.scripted.dispatch()
    sim.drain()
    assert_each_has_its_own(1)


def test_a_fork_keeps_the_originals_tenant(sim):
    dispatch_for_each_tenant(start(flow().delay(60).then(relay)))
    with queuety.tenant("operator"):
        for run in sim.dispatched(flow()):
            assert queuety.workflow_status(queuety.fork_workflow(run.id)).tenant == run.tenant
    sim.advance(60)
    assert_each_has_its_own(2)


def test_a_replayed_export_has_the_blocks_tenant_or_else_the_originals(sim):
    with queuety.tenant("acme"):
        export = queuety.export_workflow(flow(relay).dispatch({"for": "acme"}))
    copies = [queuety.replay_workflow(export), queuety.replay_workflow(VERSION_1.read_bytes())]
    with queuety.tenant("globex"):
        copies.append(queuety.replay_workflow(export))
    assert [queuety.workflow_status(each).tenant for each in copies] == ["acme", None, "globex"]
    queuety.resume_workflow(copies[2])
    sim.drain()
    assert sorted(each.tenant for each in trail.read("leaf")) == ["acme", "globex"]


@durable.workflow
async def change_tenant() -> None:
    with queuety.tenant("globex"):
        await leaf.call("globex")


def test_a_durable_function_cannot_give_a_step_another_tenant(sim):
    run = change_tenant.dispatch()
    sim.drain()
    assert (status(run), trail.read()) == ("failed", [])
    assert "cannot await inside queuety.tenant()" in error(run)


@pytest.fixture
def receive():
    def relay_signal(tenant, **data):
        leaf.dispatch(tenant)

    signals.workflow_cancelled.connect(relay_signal)
    yield
    signals.workflow_cancelled.disconnect(relay_signal)


@pytest.mark.parametrize("in_a_job", [False, True])
def test_a_receiver_has_the_tenant_of_the_work_that_it_hears_of(
    sim, receive, monkeypatch, in_a_job
):
    dispatch_for_each_tenant(start(flow().delay(60)))
    monkeypatch.setattr("queuety.db.backends.connection.Connection.commits_by_hand", in_a_job)
    with queuety.tenant("operator"):
        for run in sim.dispatched(flow()):
            queuety.cancel_workflow(run.id)
    sim.drain()
    assert_each_has_its_own(1)
    senders = Job.objects.filter(handler__endswith="send_signals").order_by("id")
    assert [job.tenant or None for job in senders] == (TENANTS if in_a_job else [])


def test_a_webhook_names_the_tenant_and_is_delivered_as_its_work(queuety_sim, settings):
    (receiver := Receiver()).start()
    try:
        settings.QUEUETY = {"WEBHOOKS": [receiver.endpoint(events=["job.completed"])]}
        dispatch_for_each_tenant(leaf.dispatch)
        queuety_sim.drain()
    finally:
        receiver.stop()
    assert {message["data"]["tenant"] for _, message in receiver.messages} == set(TENANTS)
    deliveries = Job.objects.filter(handler="queuety.webhooks.send").order_by("id")
    assert [job.tenant or None for job in deliveries] == TENANTS


def by_keyed_trigger():
    fired = Signal()
    flow(relay).trigger_on(fired, idempotency_key=lambda: 7)
    fired.send(None)


@pytest.mark.parametrize(
    "dispatch",
    [
        lambda: flow(relay).dispatch(idempotency_key="order-7"),
        lambda: tenants_child.using(idempotency_key="order-7").dispatch("a"),
        lambda: leaf.using(unique_key="order-7").dispatch("a"),
        lambda: leaf.using(debounce=queuety.Debounce(30, key="order-7")).dispatch("a"),
        by_keyed_trigger,
    ],
    ids=["workflow", "function", "unique", "debounce", "trigger"],
)
def test_a_key_belongs_to_its_tenant(db, dispatch):
    for name in ["acme", "Acme", "acme ", 7, None, "acme", "7", ""]:
        with queuety.tenant(name):
            dispatch()
    found = Job.objects.order_by("id").values_list("tenant", flat=True)
    assert list(found) == ["acme", "Acme", "acme ", "7", ""]


def test_a_limits_key_is_shared_by_all_tenants(sim):
    hourly = leaf.using(rate_limit=queuety.Rate(1, per=timedelta(hours=1), key=lambda name: "api"))
    dispatch_for_each_tenant(hourly.dispatch)
    assert [sim.drain(), sim.advance(hours=1), sim.advance(hours=1)] == [1, 1, 1]


def test_a_uuid_is_the_same_tenant_as_its_text(db):
    with queuety.tenant(UUID(int=7)):
        assert queuety.job_status(leaf.dispatch("a")).tenant == str(UUID(int=7))


@pytest.mark.parametrize("name", [True, 1.5, object(), " ", "a\0", "a" * 151])
def test_what_cannot_be_a_tenant_is_refused(name):
    with pytest.raises(queuety.InvalidValue, match="A tenant must"), queuety.tenant(name):
        pass
