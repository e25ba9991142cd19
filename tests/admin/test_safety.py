import re
import sys
from functools import partial

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.contrib.messages import get_messages
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import path

import queuety
import queuety.admin
from queuety.engine import definitions
from queuety.models import Action, AuditRecord, Definition, Job, Queue, Schedule, Step, Workflow
from queuety.schedules import declared
from tests.admin import pages
from tests.admin.pages import (
    HOSTILE,
    JOBS,
    LISTS,
    ROOT,
    WORKFLOWS,
    do,
    every_page,
    failed_workflow,
    offered,
)
from tests.support import handlers, jobs
from tests.support.driving import HOUR, PAST, all_at_once, all_rows, drain, flow
from tests.support.machines import ticket

pytestmark = pytest.mark.django_db

VIEW = [f"view_{name}" for name in LISTS if name not in ("overview", "deadlines")]


def waiting():
    return queuety.workflow("w").wait_for_approval().dispatch()


def outdated():
    run = waiting()
    queuety.workflow("w").wait_for_approval().then(handlers.count).register()
    return run


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr("queuety.builders.registry._registered", {})


def paused():
    queuety.pause_workflow(run := waiting())
    return run


def timed():
    return flow().wait_for_approval(sla=queuety.Sla("reply", hours=4)).dispatch(deadline=HOUR)


def buried():
    job = jobs.explode.dispatch()
    drain()
    return job


def failed_hook():
    built = flow().delay(days=1).on_deadline(handlers.alert_and_explode)
    run = built.dispatch(deadline=PAST)
    queuety.check_deadlines()
    return Job.objects.get(workflow=run).pk


def paused_queue():
    queuety.pause_queue("q")
    return "q"


def schedule(pause=False):
    queuety.schedule("s", jobs.echo, every=60)
    if pause:
        queuety.pause_schedule("s")
    return "s"


OPERATIONS = {
    ("workflow", "retry"): (failed_workflow, {}),
    ("workflow", "upgrade"): (outdated, {}),
    ("workflow", "approve"): (waiting, {}),
    ("workflow", "reject"): (waiting, {}),
    ("workflow", "pause"): (waiting, {}),
    ("workflow", "resume"): (paused, {}),
    ("workflow", "extend"): (timed, {"more": "1h"}),
    ("workflow", "goal"): (timed, {"sla": "reply", "goal": "1h", "reason": "Urgent"}),
    ("workflow", "publish"): (
        lambda: flow().wait_for_event("key").dispatch({"key": "paid"}),
        {"key": "paid"},
    ),
    ("workflow", "signal"): (waiting, {"name": "go"}),
    ("workflow", "cancel"): (waiting, {}),
    ("workflow", "rewind"): (failed_workflow, {"step": "count"}),
    ("workflow", "fork"): (failed_workflow, {}),
    ("workflow", "event"): (ticket.dispatch, {"event": "drop"}),
    ("job", "retry"): (buried, {}),
    ("job", "dismiss"): (failed_hook, {}),
    ("job", "cancel"): (jobs.echo.dispatch, {}),
    ("queue", "pause"): (lambda: "q", {}),
    ("queue", "resume"): (paused_queue, {}),
    ("schedule", "run"): (schedule, {}),
    ("schedule", "delete"): (lambda: queuety.set_schedule("s", jobs.echo, every=60) or "s", {}),
    ("schedule", "pause"): (schedule, {}),
    ("schedule", "resume"): (lambda: schedule(pause=True), {}),
    ("worker", "restart"): (lambda: pages.register_worker(7) or 7, {}),
}
EVERY_OPERATION = {
    (model._meta.model_name, button.name): button
    for model, model_admin in admin.site._registry.items()
    for button in getattr(model_admin, "buttons", ())
}
assert EVERY_OPERATION.keys() == OPERATIONS.keys()


def rights_for(*key):
    return {f"{EVERY_OPERATION[key].permission}_{key[0]}"}


@pytest.mark.parametrize(("model", "operation"), EVERY_OPERATION)
@pytest.mark.any_database
def test_an_operation_needs_a_post_a_token_and_its_own_permissions(staff, model, operation):
    make_target, fields = OPERATIONS[model, operation]
    target, needed = make_target(), rights_for(model, operation)
    everything = {*VIEW, *(right for key in EVERY_OPERATION for right in rights_for(*key))}
    before, url = all_rows(), f"{ROOT}{model}/do/{operation}/"
    lacking = [everything - {one} for one in {*needed, f"view_{model}"}]
    for rights in ([], VIEW, *lacking):
        client = staff(*rights)
        assert do(client, model, operation, target, **fields).status_code == 403
        client.post(f"{ROOT}{model}/", {"action": operation, "_selected_action": [target]})
    client = staff(*needed, f"view_{model}")
    data = {"selection": pages.selection_of(model, target), **fields}
    assert "Nothing was done" in client.get(url, data, follow=True).text
    assert "Nothing was done" in client.post(url, data | {"selection": "x"}, follow=True).text
    strict = Client(enforce_csrf_checks=True)
    strict.cookies = client.cookies
    assert strict.post(url, data).status_code == 403
    assert Client().post(url, data).url.startswith("/admin/login/")
    assert all_rows() == before
    assert do(client, model, operation, target, **fields).status_code == 200
    assert all_rows() != before


@pytest.mark.django_db(transaction=True)
def test_two_posts_at_the_same_instant_act_once_and_both_say_so(admin_user):
    clients = [Client(), Client()]
    for client in clients:
        client.force_login(admin_user)
    for model, operation in EVERY_OPERATION:
        make_target, fields = OPERATIONS[model, operation]
        data = {"selection": pages.selection_of(model, make_target()), **fields}
        is_set_at_run_time = model == "schedule" and Schedule.objects.exclude(target=None).exists()
        records = (AuditRecord if is_set_at_run_time else LogEntry, Action)
        before = [each.objects.count() for each in records]
        post = partial(post_and_read, clients, f"{ROOT}{model}/do/{operation}/", data)
        first, second = all_at_once(2, post)
        assert first == second == [first[0]], operation
        assert "was not" not in first[0]
        assert [each.objects.count() - 1 for each in records] == before
        rows = all_rows()
        assert (post(0), all_rows()) == (first, rows)
        declared.schedules.clear()
        Schedule.objects.all().delete()
        Queue.objects.all().delete()


def post_and_read(clients, url, data, n):
    clients[n].cookies.pop("messages", None)
    response = clients[n].post(url, data)
    assert response.status_code == 302
    return [str(message) for message in get_messages(response.wsgi_request)]


@pytest.mark.parametrize("name", ["approval", " rejection "])
def test_the_right_to_signal_is_not_the_right_to_approve(staff, name):
    client = staff("view_workflow", "signal_workflow")
    assert do(client, "workflow", "signal", waiting(), name=name).status_code == 403


@pytest.mark.any_database
def test_each_page_needs_its_view_permission_and_offers_a_viewer_nothing(staff, admin_user):
    pages.fill_with("plain", admin_user)
    for url in every_page():
        needed = "view_" + re.sub("overview|deadlines", "workflow", url.split("/")[3])
        assert staff().get(url).status_code == 403
        assert staff(*set(VIEW) - {needed}).get(url).status_code == 403
        assert staff(needed).get(url).status_code == 200
        assert offered(staff(*VIEW), url) == []
    overview = staff("view_workflow").get(f"{ROOT}overview/").text
    assert ("Buried jobs" in overview, "queuety-workers" in overview) == (False, False)


@pytest.mark.any_database
def test_not_even_a_superuser_can_edit_add_or_delete(admin_client):
    run = failed_workflow()
    before = all_rows()
    for name in LISTS:
        for tail in ("add/", f"{run}/change/", f"{run}/delete/"):
            response = admin_client.post(f"{ROOT}{name}/{tail}", {"post": "yes", "name": "x"})
            assert response.status_code in (403, 404)
        admin_client.post(
            f"{ROOT}{name}/",
            {"action": "delete_selected", "_selected_action": [run], "post": "yes"},
        )
    assert all_rows() == before


def test_users_text_stays_text_on_every_page(admin_client, admin_user):
    pages.fill_with(HOSTILE, admin_user)
    texts = [admin_client.get(url).text for url in every_page()]
    texts += [
        admin_client.get(url, {key: HOSTILE}).text
        for url, key in [
            (WORKFLOWS, "q"),
            (WORKFLOWS, "parent"),
            (JOBS, "queue"),
            (JOBS, "workflow"),
        ]
    ]
    texts.append(do(admin_client, "queue", "pause", HOSTILE).text)
    assert not any("<script>alert" in text for text in texts)
    assert all("&lt;script&gt;alert(1)" in text for text in texts)


def test_private_and_secret_looking_values_are_never_shown(admin_client, script):
    script(lambda state: {"_later": "hidden-2", "nested": [{"password": "hidden-3"}]})
    built = flow(handlers.scripted).for_each("_items", handlers.double, "_doubled")
    built.dispatch({"_items": ["hidden-1"], "api_token": "hidden-4", "plain": "shown-1"})
    call = jobs.log_in.call(
        "shown-2", "hidden-5", "hidden-6", api_key="hidden-7", _private="hidden-8"
    )
    call.dispatch(), queuety.batch([call]).dispatch()
    drain()
    text = "".join(admin_client.get(url).text for url in every_page())
    assert ("shown-1" in text, "shown-2" in text, "hidden-" in text) == (True, True, False)
    for url, lookup in [(WORKFLOWS, "encoded_state__contains"), (JOBS, "arguments__contains")]:
        assert admin_client.get(url, {lookup: "hidden"}).status_code == 400


def test_damaged_rows_and_a_removed_handler_render_and_import_nothing(admin_client, monkeypatch):
    failed_workflow(), jobs.echo.dispatch("given"), flow(handlers.count).dispatch()
    Workflow.objects.update(encoded_state="{", memo="{")
    Step.objects.update(encoded_output="{")
    Job.objects.update(handler="this.removed", options="{", arguments="{", result="{", progress="{")
    Definition.objects.all().delete()
    monkeypatch.setattr(definitions, "_definitions", {})
    monkeypatch.delitem(sys.modules, "this", raising=False)
    text = "".join(pages.words(admin_client.get(url)) for url in every_page())
    assert ("cannot be decoded" in text, "this" in sys.modules) == (True, False)


def test_no_page_takes_more_queries_for_more_rows(admin_client, admin_user):
    pages.fill_with("plain", admin_user)
    failed_workflow()
    urls = every_page()

    def queries(url):
        with CaptureQueriesContext(connection) as captured:
            admin_client.get(url)
        return len(captured)

    few = [queries(url) for url in urls]
    flow(handlers.count, handlers.explode, handlers.count, max_attempts=1).dispatch_many([{}] * 20)
    drain()
    for n in range(10):
        jobs.echo.using(queue=f"queue {n}").dispatch_many([{}] * 6)
        pages.register_worker(n + 100)
    assert [queries(url) for url in urls] == few
    assert max(few) <= 34


own_site = admin.AdminSite(name="own")
queuety.admin.register(own_site)
urlpatterns = [path("own/", own_site.urls)]


@pytest.mark.urls(__name__)
@pytest.mark.any_database
def test_it_works_on_another_site_and_with_other_number_formats(admin_client, admin_user, settings):
    settings.USE_THOUSAND_SEPARATOR, settings.LANGUAGE_CODE, settings.USE_TZ = True, "de", False
    pages.fill_with("plain", admin_user)
    Job.objects.filter(status="pending").update(id=1_000_000_000)
    for url in every_page():
        response = admin_client.get(url.replace("/admin/", "/own/"))
        assert (response.status_code, '"/admin/' in response.text) == (200, False)
        assert "1.000.000.000" not in response.text.replace("#", "")
