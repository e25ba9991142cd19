import functools
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import transaction

import queuety
from queuety import InvalidValue
from queuety.builders import registry
from queuety.models import Job, Step
from tests.support import handlers, jobs
from tests.support.driving import all_rows, drain, flow, state, status
from tests.support.handlers import async_count, count, nothing

base = queuety.workflow("flow")


class Counter:
    def __init__(self):
        self.calls = 0

    def handle(self, state):
        self.calls += 1
        return {"calls": state.get("calls", 0) + self.calls}

    class Nested:
        @staticmethod
        def handle(state):
            return {"nested": True}


class AsyncCounter:
    async def handle(self, state):
        return {"async": True}


class NoHandle:
    pass


class NeedsArguments(Counter):
    def __init__(self, size):
        pass


class HandleWithoutState:
    def handle(self):
        pass


def no_arguments():
    pass


def generator(state):
    yield


@queuety.step(queue="declared", priority=2)
def decorated(state):
    pass


def closure():
    def inner(state):
        pass

    return inner


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: base.then(lambda state: None), "module-level function"),
        (lambda: base.then(jobs.echo), "echo is a job"),
        (lambda: base.wait_for_input(timeout=1, on_timeout=count), "takes a step's name"),
        (lambda: base.then(closure()), "defined inside a function"),
        (lambda: base.then(NoHandle), "handle(self, state)"),
        (lambda: base.then(NeedsArguments), "no arguments"),
        (lambda: base.then(HandleWithoutState), "handle(self, state)"),
        (lambda: base.then(Counter()), "not an instance"),
        (lambda: base.then(Counter().handle), "not an instance"),
        (lambda: base.then(functools.partial(count)), "Put arguments in the state"),
        (lambda: base.then(transaction.atomic(count)), "decorators on the definition"),
        (lambda: base.then(no_arguments), "the arguments (state)"),
        (lambda: base.then(None), "cannot be a handler"),
        (lambda: base.then("count"), "dotted path"),
        (lambda: base.then("app.steps:count"), "dotted path"),
        (lambda: base.on_deadline(lambda state: None), "module-level function"),
        (lambda: base.on_deadline(count, timeout=0), "more than zero"),
        (lambda: base.then(async_count, atomic=True), "atomic=True is refused"),
        (lambda: base.then(AsyncCounter, atomic=True), "atomic=True is refused"),
        (lambda: base.then(generator, atomic=True), "atomic=True is refused"),
        (lambda: queuety.step(atomic=True)(async_count), "atomic=True is refused"),
        (lambda: base.then(count, atomic="yes"), "True or False"),
        (lambda: base.then(count, retries=3), "no option 'retries'"),
        (lambda: base.then(count, priority=101), "-100 to 100"),
        (lambda: base.with_priority(1.5), "-100 to 100"),
        (lambda: base.max_attempts(0), "positive"),
        (lambda: base.then(count, backoff=[]), "backoff"),
        (lambda: base.then(count, backoff=[1, -1]), "backoff"),
        (lambda: base.then(count, timeout="5"), "must be a number"),
        (lambda: base.on_queue(""), "not empty"),
        (lambda: base.on_queue("q" * 151), "at most 150"),
        (lambda: base.then(count, "a").then(count, "a"), "already has a step named 'a'"),
        (lambda: base.then(count, "a\0"), "control characters"),
        (lambda: queuety.workflow(None), "must be a string"),
        (lambda: base.wait_for_signal(""), "not empty"),
        (lambda: base.wait_for_signal("go", result_key=1), "result_key"),
        (lambda: base.parallel([]), "not empty"),
        (lambda: base.parallel(count), "must be a list"),
        (lambda: base.parallel([count], mode="most"), "'all', 'any' or 'quorum'"),
        (lambda: base.parallel([count], quorum=1), "needs mode='quorum'"),
        (lambda: base.parallel([count], mode="quorum", quorum=0), "positive"),
        (lambda: base.parallel([count], mode="quorum", quorum=2), "cannot be met by 1"),
        (lambda: base.for_each("xs", count), "(state, item, index)"),
        (lambda: base.for_each("xs", Counter), "handle(self, state, item, index)"),
        (lambda: base.for_each("xs", handlers.double, reducer=count), "(state, outcomes)"),
        (lambda: base.for_each("xs", handlers.double, max_parallel=0), "positive"),
        (lambda: base.then(count, when=lambda state: True), "module-level function"),
        (lambda: base.then(count).repeat_until("later", "done"), "the steps before it are count"),
        (lambda: base.then(count).repeat_while("count", "go", 0), "positive"),
        (lambda: base.wait_for_signals(["a", "a"]), "named twice"),
        (lambda: base.wait_for_signal("a", match=[1]), "must be a dict"),
        (lambda: base.wait_for_signal("a", on_timeout="x"), "needs a timeout"),
        (lambda: base.wait_for_approval(timeout=1, on_timeout="x").register(), "jumps to 'x'"),
        (lambda: base.wait_for_workflows([1, "x"]), "an id or a key"),
        (lambda: base.run_workflow(count), "queuety.workflow()"),
        (lambda: base.start_workflows("xs", base), "has no steps"),
        (lambda: base.compensate_with(count), "must follow the step"),
        (lambda: base.then(count).compensate_with(count).compensate_with(count), "already"),
        (lambda: base.max_transitions(0), "positive"),
        (lambda: base.prune_state_after(True), "positive"),
        (lambda: base.wait_for_workflow(0), "an id or a key"),
        (lambda: base.wait_for_workflow(True), "an id or a key"),
        (lambda: base.must_complete_within(1, even_while_waiting="no"), "True or False"),
    ],
)
def test_a_bad_definition_is_refused_when_it_is_built(build, said):
    with pytest.raises(InvalidValue) as refusal:
        build()
    assert said in str(refusal.value)


@pytest.mark.parametrize("method", ["delay", "must_complete_within", "should_complete_within"])
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"seconds": -1},
        {"hours": 1, "minutes": -60},
        {"seconds": timedelta(0)},
        {"seconds": 1e-9},
        {"days": float("inf")},
        {"days": float("nan")},
        {"days": 10**400},
        {"seconds": timedelta.max},
        {"seconds": "60"},
        {"seconds": True},
        {"hours": None},
        {"hours": timedelta(hours=1)},
    ],
    ids=lambda given: str(given)[:30],
)
def test_a_bad_duration_is_a_value_error(method, given):
    with pytest.raises(ValueError, match="must"):
        getattr(base, method)(**given)


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("built", "said"),
    [
        (base, "has no steps"),
        (base.wait_for_input(timeout=1, on_timeout="x"), "jumps to 'x'"),
        (flow(count).on_overdue(count), "should_complete_within"),
        (flow(f"{__name__}.NoHandle"), "handle"),
        (flow(f"{__name__}.base"), "not a function or a class"),
        (flow("tests.support.handlers.async_count", atomic=True), "atomic=True is refused"),
    ],
)
def test_what_only_the_whole_chain_shows_is_refused_at_dispatch(built, said):
    before = all_rows()
    with pytest.raises(queuety.InvalidDefinition, match=said):
        built.dispatch()
    assert all_rows() == before


@pytest.mark.django_db
def test_a_builder_is_not_changed_by_building_on_it():
    short = flow(count)
    short.dispatch()
    long = short.then(count).must_complete_within(5)
    first, second = (queuety.workflow_status(each.dispatch()) for each in (long, short))
    assert (first.total_steps, second.total_steps, second.deadline_at) == (2, 1, None)


@pytest.mark.django_db
def test_a_handler_is_a_function_a_class_or_a_path_sync_or_async():
    path = "tests.support.handlers.count"
    run = flow(count, path, async_count, Counter, Counter, Counter.Nested, AsyncCounter).dispatch()
    drain()
    assert state(run) == {"n": 3, "calls": 2, "nested": True, "async": True}


@pytest.mark.django_db
def test_a_default_name_is_numbered_if_it_repeats():
    flow(count, count, nothing).then(nothing, "count_3").then(count).dispatch()
    drain()
    names = list(Step.objects.values_list("name", flat=True))
    assert names == ["count", "count_2", "nothing", "count_3", "count_4"]


@pytest.mark.django_db
def test_the_nearest_option_wins():
    built = flow(nothing, decorated, f"{__name__}.decorated").then(decorated, priority=3)
    built.on_queue("built").with_priority(1).dispatch()
    drain()
    assert list(Job.objects.order_by("id").values_list("queue", "priority")) == [
        ("built", 1),
        ("declared", 2),
        ("declared", 2),
        ("declared", 3),
    ]


@pytest.mark.django_db
def test_extreme_but_legal_options_survive(clock):
    name = "😀" * 150
    built = queuety.workflow(name).must_complete_within(days=36_500).wait_for_signal(name, name)
    options = {"queue": name, "priority": -100, "max_attempts": 10**30}
    century = timedelta(days=36_500)
    run = built.then(handlers.explode, name, backoff=century, timeout=century, **options).dispatch()
    queuety.signal(run, name)
    drain()
    job = Job.objects.get()
    assert (job.queue, job.step_name, job.workflow.name) == (name, name, name)
    assert job.run_at == job.workflow.deadline_at
    assert status(run) == "running"


@pytest.mark.django_db
def test_a_registered_workflow_is_dispatched_by_name(monkeypatch, capsys):
    of_the_example = {name: registry.find(name) for name in ("data_import", "fulfil_order")}
    monkeypatch.setattr(registry, "_registered", of_the_example)
    for _ in range(2):
        queuety.workflow("named").then(count).register()
    with pytest.raises(queuety.InvalidDefinition, match="registered as 'named' already"):
        queuety.workflow("named").then(nothing).register()
    assert state(queuety.dispatch("named", {"n": 1})) == {"n": 1}
    call_command("queuety", "workflow", "dispatch", "named", '{"n": 2}')
    assert state(capsys.readouterr().out) == {"n": 2}
    for arguments, said in (
        (["unknown"], "Registered: data_import, fulfil_order, named"),
        (["unknown"], r"app in INSTALLED_APPS.*found: example_project\.catalogue\.workflows, "),
        (["named", "{"], "JSON"),
    ):
        with pytest.raises(CommandError, match=said):
            call_command("queuety", "workflow", "dispatch", *arguments)


@pytest.mark.any_database
def test_the_workflows_modules_of_apps_are_imported_at_start_up(workers):
    assert workers.command("queuety", "workflow", "dispatch", "data_import").wait() == 0
    assert Job.objects.get().step_name == "ReadFile"
