from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.auth.models import Permission
from django.db import connection
from django.test.utils import CaptureQueriesContext

import queuety
from queuety.models import Definition, Job, Workflow
from queuety.workflows import store
from tests.support import trail
from tests.support.driving import all_rows, drain, flow, status
from tests.support.handlers import alert_and_explode, count, explode, explode_until_mended, scripted

pytestmark = pytest.mark.django_db

LIST = "/admin/queuety/workflow/"
PAST = datetime(2020, 1, 1, tzinfo=UTC)
HOSTILE = "<script>alert(1)</script>"


def failed_workflow(state=None):
    run = flow(count, explode, count, max_attempts=1).dispatch(state)
    drain()
    return run


def page(client, run):
    response = client.get(f"{LIST}{run}/change/")
    assert response.status_code == 200
    return response.text


def test_the_list_is_filtered_by_status(admin_client):
    failed, running = failed_workflow(), flow(count).dispatch()
    listed = admin_client.get(LIST, {"status__exact": "failed"}).text
    assert f"flow #{failed}" in listed
    assert f"flow #{running}" not in listed
    assert "2 of 3: explode" in listed


def test_the_list_takes_no_more_queries_for_more_rows(admin_client):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            admin_client.get(LIST)
        return len(captured)

    failed_workflow()
    few = queries()
    flow(count, explode, count, max_attempts=1).dispatch_many([{}] * 50)
    assert queries() == few


def test_one_page_has_the_error_traceback_steps_and_log(admin_client):
    text = page(admin_client, failed_workflow())
    for expected in (
        "Failed at explode",
        "ValueError: boom",
        "handlers.py",
        "count_2",
        "not started",
    ):
        assert expected in text
    assert (
        text.index("workflow_started")
        < text.index("attempt_failed")
        < text.index("workflow_failed")
    )


def test_a_deadline_handlers_traceback_is_shown(admin_client):
    run = flow(count).on_deadline(alert_and_explode).dispatch(deadline=PAST)
    queuety.check_deadlines()
    text = page(admin_client, run)
    assert "Deadline exceeded" in text
    assert "in alert_and_explode" in text


def test_private_and_secret_looking_values_are_never_shown(admin_client, script):
    script(lambda state: {"_later": "hidden-2", "nested": [{"password": "hidden-3"}]})
    run = flow(scripted).dispatch({"_key": "hidden-1", "api_token": "hidden-4", "plain": "shown"})
    drain()
    text = page(admin_client, run)
    assert "shown" in text
    assert "hidden-" not in text
    assert admin_client.get(LIST, {"encoded_state__contains": "hidden"}).status_code == 400


def test_users_text_stays_text(admin_client, script):
    @script
    def fail(state):
        raise ValueError(HOSTILE)

    built = queuety.workflow(HOSTILE).then(scripted, HOSTILE, max_attempts=1)
    run = built.dispatch({HOSTILE: HOSTILE, "odd": "\0\ud800"})
    drain()
    for text in (page(admin_client, run), admin_client.get(LIST).text):
        assert HOSTILE not in text
        assert "&lt;script&gt;alert(1)" in text


def test_a_damaged_row_still_renders(admin_client, monkeypatch):
    run = failed_workflow()
    Workflow.objects.update(encoded_state="{")
    Definition.objects.all().delete()
    monkeypatch.setattr(store, "_definitions", {})
    assert "cannot be decoded" in page(admin_client, run)
    assert admin_client.get(LIST).status_code == 200


def test_a_large_state_gives_a_small_page(admin_client):
    run = flow(count).dispatch({"rows": [{"text": "x" * 5000}] * 2000, "n": 10**5000})
    assert len(page(admin_client, run)) < 100_000


@pytest.mark.parametrize("missing", ["999999", "9" * 30, "abc"])
def test_an_unknown_id_is_not_found(admin_client, missing):
    assert admin_client.get(f"{LIST}{missing}/change/").status_code == 404


def retry_selected(client, *runs):
    return client.post(LIST, {"action": "retry", "_selected_action": runs}, follow=True)


def test_the_retry_action_retries_what_has_failed(admin_client):
    failed, running = failed_workflow(), flow(count).dispatch()
    text = retry_selected(admin_client, failed, running).text
    assert "Retried 1 workflow." in text
    assert "Skipped 1 that had not failed." in text
    assert status(failed) == "running"


def test_a_retry_after_a_missed_deadline_warns_or_is_given_more_time(admin_client):
    run = flow().delay(600).dispatch(deadline=PAST)
    queuety.check_deadlines()
    assert "will fail again" in retry_selected(admin_client, run).text
    queuety.check_deadlines()
    refused = admin_client.post(f"{LIST}{run}/retry/", {"minutes": "-1"}, follow=True)
    assert ("More time:" in refused.text, status(run)) == (True, "failed")
    admin_client.post(f"{LIST}{run}/retry/", {"minutes": "30"})
    assert queuety.workflow_status(run).deadline_at > datetime.now(UTC) + timedelta(minutes=29)
    assert "its status is running" in admin_client.post(f"{LIST}{run}/retry/", follow=True).text


@pytest.mark.parametrize(
    ("rights", "sees", "retries"),
    [
        ([], False, False),
        (["view"], True, False),
        (["retry"], False, False),
        (["view", "retry"], True, True),
    ],
)
def test_each_right_is_needed(client, django_user_model, rights, sees, retries):
    staff = django_user_model.objects.create(username="staff", is_staff=True)
    staff.user_permissions.set(
        Permission.objects.filter(codename__in=[f"{r}_workflow" for r in rights])
    )
    client.force_login(staff)
    first, second = failed_workflow(), failed_workflow()
    for url in (LIST, f"{LIST}{first}/change/", f"{LIST}{first}/history/"):
        assert client.get(url).status_code == (200 if sees else 403)
    client.post(f"{LIST}{first}/retry/")
    retry_selected(client, second)
    assert {status(first), status(second)} == {"running" if retries else "failed"}


def test_not_even_a_superuser_can_edit_add_or_delete(admin_client):
    run = failed_workflow()
    before = all_rows()
    for url in (f"{LIST}add/", f"{LIST}{run}/change/", f"{LIST}{run}/delete/"):
        assert admin_client.post(url, {"post": "yes", "status": "running"}).status_code == 403
    assert admin_client.get(f"{LIST}{run}/retry/").status_code == 405
    assert all_rows() == before


def test_a_buried_compensation_is_shown_and_can_be_retried(admin_client):
    built = flow(count).compensate_with(explode_until_mended).then(explode).max_attempts(1)
    run = built.compensate_on_failure().version("spring-2030").dispatch()
    drain()
    text = page(admin_client, run)
    assert "Undoing count failed" in text
    assert "spring-2030" in text
    assert 'value="Retry"' not in text
    trail.open_gate("mended")
    admin_client.post(f"{LIST}{run}/retry/", {"compensation": "1"})
    drain()
    assert "Undoing count failed" not in page(admin_client, run)
    assert Job.objects.get(role="compensation").status == "completed"
