import pytest
from django.core.checks import run_checks

import queuety
from tests.support import jobs
from tests.support.driving import drain, flow, state

pytestmark = pytest.mark.django_db


@pytest.fixture
def use(settings):
    def use(*names):
        settings.QUEUETY = {"MIDDLEWARE": [f"tests.support.jobs.{name}" for name in names]}

    return use


def result_of(job):
    drain()
    return queuety.job_status(job).result


@pytest.mark.parametrize("job", [jobs.whose, jobs.async_whose])
def test_context_is_carried_from_dispatch_to_the_run(use, job):
    use("TenantMiddleware")
    token = jobs.tenant.set("acme")
    first = job.dispatch()
    jobs.tenant.reset(token)
    assert (result_of(first), result_of(job.dispatch())) == ("acme", None)


def test_context_reaches_every_step_of_a_workflow_and_its_children(use):
    use("TenantMiddleware")
    token = jobs.tenant.set("acme")
    run = flow(jobs.step_whose, jobs.step_whose).run_workflow(flow(jobs.step_whose)).dispatch()
    jobs.tenant.reset(token)
    drain()
    assert state(run) == {"tenants": ["acme"] * 3}


@pytest.mark.parametrize(
    ("names", "job", "expected"),
    [
        (["label_result"], jobs.whose, ["sync", None]),
        (["label_result"], jobs.async_whose, ["async", None]),
        (["label_result", "TenantMiddleware"], jobs.async_whose, ["sync", None]),
        (["label_result", "async_only"], jobs.whose, ["sync", ["async only", None]]),
        (["async_only", "label_result"], jobs.async_whose, ["async only", ["async", None]]),
    ],
)
def test_the_first_is_outermost_and_each_runs_in_a_mode_that_it_can(use, names, job, expected):
    use(*names)
    assert result_of(job.dispatch()) == expected


def test_middleware_that_cannot_be_loaded_is_a_check_error(use):
    use("Missing")
    [message] = [each for each in run_checks() if each.id == "queuety.E001"]
    assert "MIDDLEWARE" in message.msg
    assert "Missing" in message.msg
