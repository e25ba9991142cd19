"""An action happens once, on what the operator saw, and reaches every row that was chosen."""

import re
from datetime import date, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from django.contrib.admin.models import LogEntry
from django.db import connection
from django.test import Client

import queuety
from queuety.admin import lists, operating
from queuety.models import Action, Job, LogEvent, Workflow
from tests.admin.pages import (
    JOBS,
    ROOT,
    WORKFLOWS,
    Form,
    choose,
    do,
    failed_workflow,
    form_on,
    in_bulk,
    listed,
    offered,
    page,
    said,
    words,
)
from tests.support import handlers, jobs
from tests.support.driving import HOUR, PAST, all_rows, drain, flow, job_state, once, state, status
from tests.support.handlers import count, explode

pytestmark = [pytest.mark.django_db, pytest.mark.any_database]

gated = flow(count).wait_for_approval(name="manager").wait_for_approval(name="finance")
paid = flow(count).then(count, "charge").compensate_with(count).wait_for_approval().then(count)


def waiting(built=gated, **options):
    run = built.dispatch(**options)
    drain()
    return run


def deadline(run):
    return queuety.workflow_status(run).deadline_at


def test_a_repeated_rewind_does_not_run_the_steps_again(admin_client):
    run = waiting(flow(count, count).wait_for_input())
    form = form_on(admin_client, "rewind", run)
    for _ in range(3):
        assert said(form.post(admin_client, step="count")) == [f"Workflow flow #{run} was rewound."]
        drain()
    assert Job.objects.filter(step_name="count_2").count() == 2


def test_a_repeated_fork_links_to_the_first_copy_and_other_values_make_another(admin_client):
    form = form_on(admin_client, "fork", waiting())
    pages = [form.post(admin_client, **edit).text for edit in ({}, {}, {"place": "n", "value": 5})]
    _, first, other = Workflow.objects.order_by("pk").values_list("pk", flat=True)
    for text, copy in zip(pages, (first, first, other), strict=True):
        assert f'was forked as <a href="{WORKFLOWS}{copy}/change/">#{copy}</a>.' in text


@pytest.mark.parametrize(
    ("meanwhile", "change"),
    [
        (queuety.approve, "it has moved on, and is now at finance"),
        (queuety.pause_workflow, "its status was waiting for signal, and is now paused"),
        (lambda run: queuety.signal(run, "other"), "it has had another signal"),
        (lambda run: queuety.extend_deadline(run, 60), "its deadline is now 20"),
        (lambda run: Workflow.objects.all().delete(), "there is no workflow"),
    ],
)
def test_a_post_from_an_outdated_page_is_refused_and_says_what_has_changed(
    admin_client, meanwhile, change
):
    form = form_on(admin_client, "approve", run := waiting())
    meanwhile(run)
    before = all_rows()
    admin_client.post(form.url, form.fields)
    [message] = said(admin_client.get(WORKFLOWS))
    assert ("was not approved, because" in message, change in message) == (True, True)
    assert all_rows() == before


def test_an_approval_after_someone_elses_rejection_names_them_and_their_reason(admin_client):
    form = form_on(admin_client, "approve", run := waiting())
    text = words(do(admin_client, "workflow", "reject", run, reason="Too dear, isn't it"))
    assert (
        "Failed at manager Rejected: Too dear, isn't it Rejected by admin: Too dear, isn't it"
        in text
    )
    [message] = said(form.post(admin_client))
    assert message.endswith(
        "is now failed. Its latest action: Rejected by admin: Too dear, isn't it."
    )


def test_a_workflow_that_is_moving_can_be_extended_and_cancelled(admin_client):
    run = flow(count).repeat_while("count", "n").dispatch(deadline=HOUR)
    for operation, fields in [("extend", {"more": "1h"}), ("cancel", {})]:
        form, fork = form_on(admin_client, operation, run), form_on(admin_client, "fork", run)
        once()
        assert "has moved on" in said(fork.post(admin_client))[0]
        assert "was not" not in said(form.post(admin_client, **fields))[0]
    assert status(run) == "cancelled"


def test_a_job_that_has_failed_again_is_not_retried_from_the_old_page(admin_client):
    job = jobs.explode.dispatch()
    drain()
    form = form_on(admin_client, "retry", job, "job")
    queuety.retry_job(job)
    drain()
    assert "it has run again" in said(form.post(admin_client))[0]


def test_a_form_expires_before_the_record_of_its_action_does(clock, admin_client):
    run = waiting()
    form = form_on(admin_client, "fork", run)
    form.post(admin_client)
    clock.tick(timedelta(days=8, seconds=1))
    assert said(form.post(admin_client))[0].startswith("Nothing was done, because that page is out")
    do(admin_client, "workflow", "pause", run)
    assert (Workflow.objects.count(), Action.objects.count()) == (2, 1)


def test_atomic_requests_does_not_put_a_bulk_action_in_one_transaction(admin_client, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    depths = []
    monkeypatch.setattr(
        operating.actions, "forget_old", lambda db: depths.append(len(connection.atomic_blocks))
    )
    do(admin_client, "workflow", "pause", waiting())
    assert depths == [len(connection.atomic_blocks)]


# Forks and rewinds


def test_a_fork_cannot_start_after_a_step_that_is_undone(admin_client):
    run = waiting(paid.compensate_on_failure())
    queuety.reject(run)
    for _ in ("pending", "done"):
        assert form_on(admin_client, "fork", run).choices == ["count"]
        for step in (None, "charge"):
            with pytest.raises(queuety.InvalidTransition, match="would not run 'charge'"):
                queuety.fork_workflow(run, step)
        assert "was not forked" in said(do(admin_client, "workflow", "fork", run))[0]
        drain()
    assert status(queuety.fork_workflow(run, "count")) == "running"


def test_a_fork_that_would_run_nothing_is_refused(admin_client):
    run = waiting(flow(count, count))
    assert form_on(admin_client, "fork", run).choices == ["count"]
    for step in (None, "count_2"):
        with pytest.raises(queuety.InvalidTransition, match="would run nothing"):
            queuety.fork_workflow(run, step)


def test_only_steps_that_were_passed_are_offered_and_a_forks_earlier_ones_are_inherited(
    admin_client, script
):
    script(lambda state: {"_next_step": "last"})
    run = waiting(flow(count, handlers.scripted, explode).then(count, "last").wait_for_input())
    assert form_on(admin_client, "rewind", run).choices == ["last", "scripted", "count"]
    assert "explode ○ skipped" in page(admin_client, run)
    copy = queuety.fork_workflow(run, "count")
    assert "count ○ inherited scripted ▸ running" in page(admin_client, copy)
    assert "rewind" not in offered(admin_client, f"{WORKFLOWS}{copy}/change/")
    assert f'{run}/change/">From #{run}</a>' in admin_client.get(f"{WORKFLOWS}{copy}/change/").text


TYPED = {
    "total": Decimal("1200.00"),
    "day": date(2030, 1, 2),
    "at": PAST,
    "wait": timedelta(days=1, seconds=5),
    "id": UUID(int=7),
    "blob": b"\xff",
    "zip": "01234",
    "lines": [{"price": Decimal("1.50"), "quantity": 2}],
    "customer": {"_ssn": "1", "password": "2", "url": "https://ann:3@example.com/", "name": "Ann"},
}


def forked_with(client, run, place, value="", **fields):
    response = do(client, "workflow", "fork", run, place=place, value=value, **fields)
    copy = re.search(r"was forked as #(\d+)", words(response))
    return state(int(copy[1])) if copy else words(response)


@pytest.mark.parametrize(
    ("place", "text", "expected"),
    [
        ("total", " 500.00 ", Decimal("500.00")),
        ("day", "2031-03-04", date(2031, 3, 4)),
        ("at", "2020-01-01 01:00", PAST + HOUR),
        ("wait", "2:00:00", 2 * HOUR),
        ("zip", "98765", "98765"),
        ("total", "null", None),
        ("lines[0].price", "2", [{"price": Decimal(2), "quantity": 2}]),
        ('lines[0]["quantity"]', "4", [{"price": Decimal("1.50"), "quantity": 4}]),
        ("customer.name", "Bo", TYPED["customer"] | {"name": "Bo"}),
    ],
)
def test_a_changed_value_keeps_its_type_and_nothing_else_changes(
    admin_client, place, text, expected
):
    forked = forked_with(admin_client, flow().wait_for_input().dispatch(TYPED), place, text)
    assert repr(forked) == repr(TYPED | {re.match(r"\w+", place)[0]: expected})


@pytest.mark.parametrize(
    ("place", "text", "complaint"),
    [
        ("total", "1,200", "total must stay of type Decimal"),
        ("total", "NaN", "is NaN"),
        ("lines[0].quantity", "two", "lines[0].quantity must stay of type int"),
        ("customer.url", "https://bo:********************@example.com/", "has a masked part"),
        ("customer._ssn", "2", "is private"),
        ("customer.nmae", "Bo", "customer has no 'nmae'. Its keys are: password, url, name"),
        ("totl", "1", "the state has no 'totl'"),
        ("lines[1].price", "1", "lines has no 1. Its length is 1"),
        ("lines", "[]", "holds other values"),
        ("lines[", "1", "is not a place"),
        ("", "1", "Say which value"),
        ("total", "", "Either give its new value"),
    ],
)
def test_a_change_that_cannot_be_made_exactly_is_refused(admin_client, place, text, complaint):
    run = flow().wait_for_input().dispatch(TYPED)
    assert complaint in forked_with(admin_client, run, place, text)
    assert Workflow.objects.count() == 1


# Deadlines


def paused(run):
    queuety.pause_workflow(run)


@pytest.mark.parametrize(
    ("operation", "prepare", "fields"),
    [("resume", paused, {}), ("rewind", int, {"step": "count"}), ("approve", int, {})],
)
def test_past_the_deadline_a_form_says_so_first_and_offers_more_time(
    sim, admin_client, operation, prepare, fields
):
    run = flow(count).wait_for_approval().delay(days=1).dispatch(deadline=HOUR)
    sim.drain()
    prepare(run)
    early = form_on(admin_client, operation, run)
    assert "More time" not in early.source
    sim.advance(hours=3)
    assert "its deadline has passed" in said(early.post(admin_client, **fields))[0]
    form = form_on(admin_client, operation, run)
    assert ("Its deadline passed 2 h ago" in form.source, "More time" in form.source) == (
        True,
        True,
    )
    assert "Give its unit" in form.post(admin_client, more="30", **fields).text
    form.post(admin_client, more="30 min", **fields)
    sim.advance(minutes=1)
    assert (deadline(run) - sim.now, status(run) != "failed") == (timedelta(minutes=29), True)


def test_more_time_needs_its_own_permission(staff):
    run = failed_workflow(deadline=PAST)
    form = form_on(client := staff("view_workflow", "retry_workflow"), "retry", run)
    assert ("deadline passed" in form.source, "More time" in form.source) == (True, False)
    assert form.post(client, more="1h").status_code == 403


# Many rows


def test_a_bulk_action_asks_first_gives_each_reason_and_logs_who_did_it(admin_client):
    first, second = failed_workflow(), failed_workflow()
    undone = waiting(paid.compensate_on_failure())
    queuety.reject(undone)
    running = flow(count).dispatch_many([{}] * 2)
    asked = choose(admin_client, "retry")
    assert ("This applies to 2 workflows" in words(asked), status(first)) == (True, "failed")
    for _ in range(2):
        assert said(Form(asked, "retry").post(admin_client)) == [
            "2 workflows were retried.",
            f"Skipped flow #{running[1]} and 1 more like it, because its status is running.",
            f"Skipped flow #{undone}, because its compensation has begun.",
        ]
    assert "Retried by admin" in page(admin_client, first)
    assert sorted(entry.object_id for entry in LogEntry.objects.all()) == sorted(
        map(str, (first, second))
    )


def test_a_bulk_action_reaches_every_row_once_over_several_requests(admin_client, monkeypatch):
    runs = flow().delay(days=1).dispatch_many([{}] * 1100, deadline=HOUR)
    before = deadline(runs[0])
    form = Form(choose(admin_client, "extend"), "extend")
    monkeypatch.setattr(operating, "SECONDS_AT_ONCE", 0)
    halfway = form.post(admin_client, more="1h")
    assert "So far, 1 was given more time, and 1,099 are left" in words(halfway)
    Form(halfway, "extend").post(admin_client)
    monkeypatch.setattr(operating, "SECONDS_AT_ONCE", 600)
    assert said(Form(halfway, "extend").post(admin_client)) == [
        "1,100 workflows were given more time."
    ]
    assert set(Workflow.objects.values_list("deadline_at", flat=True)) == {before + HOUR}


def test_a_row_that_has_changed_since_the_list_was_loaded_is_skipped(admin_client):
    moved, still, gone = waiting(), waiting(), waiting()
    shown = admin_client.get(url := f"{WORKFLOWS}?status=waiting_for_signal")
    queuety.approve(moved), queuety.cancel_workflow(gone)
    asked = choose(admin_client, "approve", [moved, still, gone], url, shown)
    response = Form(asked, "approve").post(admin_client)
    done, *skipped = said(response)
    assert done == f"Workflow flow #{still} was approved."
    assert [
        ("is now at finance" in text, "no longer in this list" in text) for text in skipped
    ] == [(True, False), (False, True)]
    assert response.redirect_chain == [(url, 302)]


def test_a_selection_past_the_limit_is_refused_whole(admin_client, monkeypatch):
    monkeypatch.setattr(lists, "MAX_ROWS", 2)
    flow(count).dispatch_many([{}] * 3)
    assert "at most 2 rows" in said(choose(admin_client, "pause"))[0]


def test_a_bulk_retry_gets_past_buried_steps_and_leaves_cancelled_jobs_alone(sim, admin_client):
    failed, cancelled = jobs.explode.dispatch(), jobs.echo.using(delay=3 * 86_400).dispatch()
    flow(explode, max_attempts=1).dispatch_many([{}] * 60)
    sim.drain()
    queuety.cancel_job(cancelled)
    assert listed(admin_client, JOBS, status="cancelled") == [cancelled]
    assert [queuety.job_status(job).cancelled for job in (failed, cancelled)] == [False, True]
    assert [
        cause.ids
        for cause in admin_client.get(f"{ROOT}overview/").context["overview"].causes["buried_jobs"]
    ] == [[failed]]
    done, *skipped = said(in_bulk(admin_client, "retry", url=JOBS))
    assert done == f"Job explode #{failed} was retried."
    assert [text.partition("because ")[2] for text in skipped] == [
        "it is a step, so its workflow must be retried instead.",
        "it was cancelled, so retry it alone.",
    ]
    assert "was cancelled" in str(queuety.retry_jobs([cancelled])[cancelled])
    do(admin_client, "job", "retry", cancelled)
    sim.advance(days=2)
    assert job_state(cancelled) == "pending"
    sim.advance(days=1)
    assert job_state(cancelled) == "completed"


# Finding the way back


@pytest.mark.parametrize("from_the_list", [False, True])
def test_a_post_after_the_session_has_expired_comes_back_saying_that_nothing_was_done(
    admin_client, from_the_list
):
    form, stranger = form_on(admin_client, "pause", run := waiting()), Client()
    back = f"{WORKFLOWS}?name=flow" if from_the_list else f"{WORKFLOWS}{run}/change/"
    data = {"action": "pause", "_selected_action": [run]}
    login = stranger.post(back, data, follow=True) if from_the_list else form.post(stranger)
    credentials = {"username": "admin", "password": "password", "next": login.context["next"]}
    response = stranger.post("/admin/login/", credentials, follow=True)
    assert (response.redirect_chain[-1][0], status(run)) == (back, "waiting_for_signal")
    assert said(response) == [
        "Nothing was done, because you had to sign in first. Please try again."
    ]


def test_a_form_keeps_the_lists_filters_and_leads_nowhere_else(admin_client):
    run = waiting()
    url = f"{WORKFLOWS}{run}/change/?_changelist_filters=name%3Dflow"
    response = Form(admin_client.get(url), "pause").post(admin_client)
    assert f'href="{WORKFLOWS}?name=flow"' in response.text
    for back in ("//example.com/admin/", "https://example.com/admin/", "/elsewhere/", "/admin/\n"):
        assert admin_client.get(f"{WORKFLOWS}do/pause/", {"back": back}).url == WORKFLOWS
    assert LogEvent.objects.filter(event="operator_acted").count() == 1
