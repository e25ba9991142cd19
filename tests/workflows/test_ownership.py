"""An outcome counts only for the claim that it came from."""

import pytest
from django.db import transaction

import queuety
from queuety.db import database
from queuety.engine import atomic, complete, timers
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.models import Job
from tests.support import jobs
from tests.support.driving import flow, state, status, turn
from tests.support.handlers import nothing

pytestmark = pytest.mark.django_db


def claim(worker_id):
    timers.run_all_due(database())
    return turn([], 1, worker_id=worker_id)[0].job


def record(job, ending, **details):
    assert complete.record_outcomes(database(), [Outcome(job, ending, **details)]) == []


@pytest.mark.parametrize("second_worker", [1, 2])
def test_the_result_of_an_earlier_claim_is_dropped(second_worker):
    run = flow(nothing).dispatch()
    first = claim(1)
    record(first, Ending.CRASHED)
    second = claim(second_worker)
    record(first, Ending.SUCCEEDED, output='{"from":"first"}')
    with pytest.raises(atomic.Unwanted), transaction.atomic():
        atomic.complete_in_transaction(database(), Outcome(first, Ending.SUCCEEDED))
    assert status(run) == "running"
    record(second, Ending.SUCCEEDED, output='{"from":"second"}')
    assert state(run) == {"from": "second"}


def test_the_end_of_one_process_does_not_free_a_job_that_another_still_holds():
    job_id = jobs.echo.dispatch()
    queuety.cancel_job((first := claim(1)).id)
    record(first, Ending.CRASHED)
    queuety.retry_job(job_id)
    queuety.cancel_job(claim(2).id)
    queuety.retry_job(job_id)
    record(first, Ending.CRASHED)
    assert Job.objects.values_list("worker_id", "ready").get() == (2, None)


def test_an_atomic_step_is_refused_once_its_workflow_has_expired(clock):
    flow(nothing).must_complete_within(5).dispatch()
    job = claim(1)
    clock.tick(5)
    assert queuety.check_deadlines() == 1
    with pytest.raises(atomic.Unwanted), transaction.atomic():
        atomic.complete_in_transaction(database(), Outcome(job, Ending.SUCCEEDED))
