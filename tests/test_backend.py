import pickle
import subprocess
import sys
from datetime import datetime, timedelta
from importlib import import_module
from signal import SIGTERM

import django
import pytest
from asgiref.sync import async_to_sync
from django.core.checks import run_checks
from django.db import transaction

import queuety
from queuety.backend import InvalidTask, QueuetyBackend, TaskResultDoesNotExist, task_backends
from queuety.jobs.lifecycle import Ending
from queuety.models import Job
from tests.support import jobs, tasks, trail
from tests.support.driving import START, claim, finish, once, wait_until
from tests.support.tasks import task

default_task_backend = import_module(tasks.PACKAGE).default_task_backend
signals = import_module(f"{tasks.PACKAGE}.signals")
TaskResultMismatch = import_module(f"{tasks.PACKAGE}.exceptions").TaskResultMismatch

pytestmark = pytest.mark.django_db


@pytest.fixture
def configure(settings):
    def configure(**params):
        backend = {"BACKEND": "queuety.backend.QueuetyBackend"} | params
        settings.TASKS = {"default": backend, "other": backend}

    return configure


@pytest.fixture
def heard():
    """Every signal, to a receiver that then raises."""
    log = []

    def receiver(signal, sender, task_result, **kwargs):
        log.append((names[signal], sender, task_result.status, sys.exception()))
        raise RuntimeError("a broken receiver")

    names = {getattr(signals, f"task_{name}"): name for name in ("enqueued", "started", "finished")}
    for signal in names:
        signal.connect(receiver)
    yield log
    for signal in names:
        signal.disconnect(receiver)


def finished(result):
    once()
    result.refresh()
    return result


def test_the_example_in_djangos_documentation(mailoutbox):
    result = tasks.email_users.enqueue(
        emails=["user@example.com"], subject="You have a message", message="Hello there!"
    )
    assert Job.objects.values_list("queue", "priority").get() == ("emails", 2)
    with pytest.raises(ValueError, match="not finished"):
        result.return_value  # noqa: B018
    assert (finished(result).status, result.return_value) == ("SUCCESSFUL", 1)
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert [mail.subject for mail in mailoutbox] == ["You have a message"]


def test_it_supports_everything_and_can_be_built_before_django_is_set_up():
    flags = [name for name in dir(QueuetyBackend) if name.startswith("supports_")]
    assert [getattr(QueuetyBackend, name) for name in flags] == [True] * 4
    program = (
        "from django.conf import settings;"
        "settings.configure(TASKS={'default': {'BACKEND': 'queuety.backend.QueuetyBackend'}});"
        f"from {tasks.PACKAGE} import task; import json, sys; task(json.loads);"
        "assert 'queuety.models' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_what_enqueue_returns_equals_a_fresh_result_with_its_options(configure):
    configure(QUEUES=[])
    task = tasks.echo.using(priority=-7, queue_name="any", run_after=START, backend="other")
    result = task.enqueue(value={"pair": (1, b"two"), 3: None})
    assert result.kwargs == {"value": {"pair": [1, "two"], "3": None}}
    assert result == task_backends["other"].get_result(result.id) == task.get_result(result.id)
    assert (result.task, result.attempts, result.status) == (task, 0, "READY")


def test_the_async_forms_work():
    result = async_to_sync(tasks.async_echo.aenqueue)(3)
    once()
    assert async_to_sync(tasks.async_echo.aget_result)(result.id).return_value == 3


def test_enqueue_validates_again_and_writes_nothing_for_bad_arguments(configure):
    with pytest.raises(TypeError, match="Unsupported type"):
        tasks.echo.enqueue(datetime.now())
    configure(QUEUES=["default"])
    with pytest.raises(InvalidTask, match="emails"):
        default_task_backend.enqueue(tasks.email_users, [], {})
    assert not Job.objects.exists()


def test_a_task_is_rolled_back_with_its_transaction():
    with transaction.atomic():
        tasks.echo.enqueue()
        transaction.set_rollback(True)
    assert not Job.objects.exists()


def test_an_id_that_is_not_this_tasks_is_refused():
    for given in ["404404", "not a number", "", None, "9" * 50, "-1", str(jobs.echo.dispatch())]:
        with pytest.raises(TaskResultDoesNotExist):
            default_task_backend.get_result(given)
    with pytest.raises(TaskResultMismatch):
        tasks.explode.get_result(tasks.echo.enqueue().id)


def test_a_task_is_tried_once_and_keeps_its_error(sim):
    result = tasks.explode.enqueue()
    sim.advance(days=1)
    [error] = finished(result).errors
    assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, ValueError)
    assert error.traceback.endswith("ValueError: boom\n")


def test_options_give_more_attempts_and_a_task_that_will_run_again_is_ready(sim, configure, heard):
    configure(OPTIONS={"max_attempts": 3, "backoff": 5})
    result = tasks.look_around.enqueue(succeed_at=2)
    assert (finished(result).status, result.attempts, result.finished_at) == ("READY", 1, None)
    sim.advance(5)
    assert finished(result).return_value == [2, result.id, "RUNNING", 1, True]
    assert (len(result.worker_ids), result.started_at) == (2, START)
    assert result.last_attempted_at == START + timedelta(seconds=5)
    assert [name for name, *_ in heard] == ["enqueued", "started", "started", "finished"]


@pytest.mark.parametrize("options", [{"max_attempts": 0}, {"queue": "mail"}, {"retries": 1}])
def test_bad_options_are_a_check_error(configure, options):
    configure(OPTIONS=options)
    assert "queuety.E004" in [each.id for each in run_checks()]


@pytest.mark.parametrize("ending", [Ending.CRASHED, Ending.INTERRUPTED])
def test_a_task_whose_worker_is_lost_runs_again_and_one_that_raises_does_not(ending):
    lost, raising = tasks.echo.enqueue(1), tasks.explode.enqueue()
    finish(*claim(1), ending)
    assert (finished(lost).return_value, finished(raising).status) == (1, "FAILED")
    assert (lost.attempts, raising.attempts) == (2, 1)


def test_a_task_that_outlasts_a_deploy_runs_again(workers):
    result = tasks.gated.enqueue()
    worker = workers.start("--grace", 0)
    wait_until(lambda: trail.read("job"))
    worker.signal(SIGTERM)
    assert worker.wait() == 0
    trail.open_gate()
    assert finished(result).status == "SUCCESSFUL"


def test_a_cancelled_lost_or_timed_out_task_with_one_attempt_has_failed(configure):
    configure(OPTIONS={"timeout": 1, "max_attempts": 1})
    results = [tasks.echo.enqueue() for _ in range(4)]
    queuety.cancel_job(results[0].id)
    lost, overran, given_back = claim()
    assert tasks.echo.get_result(results[1].id).status == "RUNNING"
    finish(lost, Ending.CRASHED), finish(overran, Ending.FAILED)
    finish(given_back, Ending.UNSTARTED)
    found = [(each.status, each.attempts, len(each.errors)) for each in map(finished, results)]
    assert found == [("FAILED", 0, 1), ("FAILED", 1, 1), ("FAILED", 1, 1), ("SUCCESSFUL", 1, 0)]
    assert results[0].errors[0].exception_class is queuety.QueuetyError


def test_a_return_value_that_cannot_be_normalised_fails_with_type_error():
    assert finished(tasks.return_a_date.enqueue()).errors[0].exception_class is TypeError


@pytest.mark.parametrize(
    ("enqueue", "status", "raised"),
    [
        (lambda: tasks.echo.enqueue(), "SUCCESSFUL", type(None)),
        (lambda: tasks.explode.enqueue(), "FAILED", ValueError),
        (lambda: tasks.async_echo.enqueue(1), "SUCCESSFUL", type(None)),
        (lambda: tasks.async_echo.enqueue("bad"), "FAILED", KeyError),
    ],
)
def test_the_three_signals_are_sent_and_a_receiver_changes_nothing(heard, enqueue, status, raised):
    assert finished(enqueue()).status == status
    assert [entry[:3] for entry in heard] == [
        ("enqueued", QueuetyBackend, "READY"),
        ("started", QueuetyBackend, "RUNNING"),
        ("finished", QueuetyBackend, status),
    ]
    assert type(heard[-1][3]) is raised


def test_larger_priorities_go_first_and_run_after_waits(sim):
    tasks.echo.using(run_after=START + timedelta(hours=1), priority=100).enqueue("last")
    tasks.echo.using(priority=-100).enqueue("second")
    tasks.echo.using(priority=100.0).enqueue("first")
    sim.advance(hours=1)
    assert jobs.values() == ["first", "second", "last"]


def test_times_are_naive_and_local_when_time_zones_are_off(settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    run_after = datetime(2030, 1, 1, 9)
    result = tasks.echo.get_result(tasks.echo.using(run_after=run_after).enqueue().id)
    assert (Job.objects.get().run_at, result.task.run_after) == (START, run_after)
    assert abs(result.enqueued_at - datetime.now()) < timedelta(minutes=5)


def test_the_simulator_can_replace_and_list_a_task(sim):
    sim.replace(tasks.explode, lambda: "faked")
    tasks.explode.enqueue()
    sim.drain()
    assert [job.result for job in sim.dispatched(tasks.explode)] == ["faked"]


def test_tasks_run_on_a_real_worker(workers):
    results = [tasks.look_around.enqueue(), tasks.async_echo.enqueue(2), tasks.explode.enqueue()]
    workers.drain()
    assert [finished(each).status for each in results] == ["SUCCESSFUL", "SUCCESSFUL", "FAILED"]
    assert results[0].return_value == [1, results[0].id, "RUNNING", 0, True]


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("double_task", 6),
        ("async_double_task", 6),
        ("add_attempt_task", 4),
        ("negated_double_task", -6),
        ("negated_echo_task", -3),
    ],
)
def test_a_task_that_was_made_by_calling_task_runs_as_it_was_made(name, value):
    made = getattr(tasks, name)
    result = finished(made.enqueue(3))
    assert (result.status, result.return_value) == ("SUCCESSFUL", value)
    assert made.get_result(result.id).task == made


@pytest.mark.any_database
def test_the_simulator_can_replace_a_task_that_was_made_by_calling_task(sim):
    sim.replace(tasks.double_task, lambda value: "faked")
    assert finished(tasks.double_task.enqueue(3)).return_value == "faked"


unnamed = [lambda: None]


@pytest.mark.any_database
def test_a_task_that_a_worker_could_not_find_is_refused_at_enqueue():
    with pytest.raises(InvalidTask, match="another function"):
        task(tasks.negated(tasks.double)).enqueue(3)
    with pytest.raises(InvalidTask, match="could not import"):
        task(unnamed[0]).enqueue()
    assert not Job.objects.exists()


@pytest.mark.any_database
def test_a_task_runs_and_has_a_result_after_its_queue_has_left_the_settings(configure):
    result = tasks.echo.using(queue_name="old").enqueue(3)
    configure(QUEUES=["default"])
    assert tasks.echo.get_result(result.id).task.queue_name == "old"
    assert finished(result).return_value == 3


@pytest.mark.any_database
def test_a_task_runs_and_has_a_result_after_its_backend_has_left_the_settings(configure, settings):
    configure()
    result = tasks.echo.using(backend="other").enqueue(3)
    settings.TASKS = {"default": settings.TASKS["default"]}
    once()
    assert tasks.echo.get_result(result.id).return_value == 3


takes_options = pytest.mark.skipif(django.VERSION[:2] == (6, 0), reason="Its @task takes none.")


@takes_options
def test_a_tasks_own_options_win_over_its_backends_and_survive_using(sim, configure):
    configure(OPTIONS={"max_attempts": 2, "backoff": 5})
    patient = task(tasks.fail_until, takes_context=True, max_attempts=3).using(priority=1)
    plain = task(tasks.fail_until, takes_context=True)
    results = [patient.enqueue(3), plain.enqueue(3)]
    sim.advance(10)
    assert [plain.get_result(each.id).status for each in results] == ["SUCCESSFUL", "FAILED"]
    assert [plain.get_result(each.id).attempts for each in results] == [3, 2]


@takes_options
def test_a_task_takes_a_unique_key_a_debounce_and_an_expiry(sim):
    unique = task(tasks.double, unique_key=lambda value: value)
    first, again, other = unique.enqueue(1), unique.enqueue(1), unique.enqueue(2)
    assert first.id == again.id != other.id
    debounced = task(tasks.async_double, debounce=queuety.Debounce(10))
    merged = [debounced.enqueue(n) for n in (1, 2)]
    sim.advance(10)
    assert [debounced.get_result(each.id).return_value for each in merged] == [4, 4]
    with pytest.raises(queuety.InvalidValue, match="would expire before it is due"):
        task(tasks.double, expires=5).using(run_after=sim.now + timedelta(hours=1)).enqueue(1)


@takes_options
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_attempts": 0}, "max_attempts must be"),
        ({"retries": 3}, "There is no option 'retries'"),
        ({"queue": "mail"}, "as queue_name"),
    ],
)
def test_a_wrong_option_is_refused_where_the_task_is_declared(options, message):
    with pytest.raises(queuety.InvalidDefinition, match=message):
        task(tasks.double, **options)


@pytest.mark.skipif(django.VERSION < (6, 1), reason="Tasks could not be pickled before.")
def test_a_pickled_task_keeps_its_options():
    copy = pickle.loads(pickle.dumps(task(tasks.echo.func, max_attempts=4)))
    assert copy.job_options == {"max_attempts": 4}
