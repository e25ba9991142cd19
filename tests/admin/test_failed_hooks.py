"""A failed hook is reported until someone retries or dismisses it."""

import json
from datetime import timedelta
from importlib import import_module
from io import StringIO

import pytest
from django.apps import apps
from django.contrib.admin.models import LogEntry
from django.core.management import CommandError, call_command
from django.db import connection

import queuety
from queuety.models import Job, LogEvent, Workflow
from queuety.reports import failures
from queuety.reports.overview import Overview
from tests.admin.pages import (
    JOBS,
    ROOT,
    WORKFLOWS,
    do,
    in_bulk,
    listed,
    offered,
    register_worker,
    words,
)
from tests.support import handlers, jobs, trail
from tests.support.driving import PAST, all_rows, drain, flow, prune

pytestmark = pytest.mark.django_db

alerting = flow().delay(days=1).on_deadline(handlers.explode_until_mended)


def failed_hooks(count=1):
    runs = alerting.dispatch_many([{}] * count, deadline=PAST)
    queuety.check_deadlines()
    return list(Job.objects.filter(workflow__in=runs).order_by("pk").values_list("pk", flat=True))


def command(*arguments):
    call_command("queuety", *map(str, arguments), stdout=(out := StringIO()))
    return out.getvalue()


def problems():
    register_worker()
    try:
        command("status", "--check")
    except CommandError as error:
        return str(error)
    return ""


def audit():
    acts = LogEvent.objects.filter(event="operator_acted", workflow__isnull=False)
    return sorted(acts.values_list("job", "message"))


def test_a_failed_hook_fails_the_status_check_until_it_is_retried():
    [hook] = failed_hooks()
    assert problems().startswith("1 hook has failed. Retry or dismiss it")
    assert json.loads(command("status", "--json"))["failed_hooks"] == [
        {
            "count": 1,
            "name": "tests.support.handlers.explode_until_mended",
            "hook": "on_deadline",
            "error": "ValueError: boom",
            "latest_id": hook,
        }
    ]
    queuety.retry_workflow(Workflow.objects.get().pk, extend_deadline=60)
    assert problems()
    trail.open_gate("mended")
    command("job", "retry", hook)
    drain()
    assert problems() == ""


def test_every_kind_of_hook_is_reported_but_only_after_its_last_attempt(sim):
    fail = handlers.alert_and_explode
    built = flow().delay(days=1).should_complete_within(1).on_overdue(fail).on_cancel(fail)
    run = (
        built.on_failure(fail)
        .on_deadline(fail, max_attempts=2, backoff=600)
        .dispatch(deadline=PAST)
    )
    queuety.check_deadlines()
    assert problems() == ""
    sim.advance(minutes=10)
    queuety.cancel_workflow(run)
    flow().delay(days=1).should_complete_within(1).on_overdue(fail).dispatch()
    queuety.batch([]).always(jobs.explode.call()).dispatch()
    jobs.explode.dispatch()
    sim.advance(minutes=2)
    kinds = {cause.step for cause in Overview().causes["failed_hooks"]}
    assert kinds == {"on_deadline", "on_overdue", "on_failure", "on_cancel", "always"}
    assert problems().startswith("5 hooks have failed")


def test_a_flood_of_one_kind_of_failed_hook_hides_no_other_kind(monkeypatch):
    monkeypatch.setattr(failures, "LATEST", 2)
    failed_hooks()
    built = flow(handlers.explode, max_attempts=1).on_failure(handlers.alert_and_explode)
    built.dispatch_many([{}] * 5)
    drain()
    assert [cause.step for cause in Overview().causes["failed_hooks"]] == [
        "on_failure",
        "on_deadline",
    ]
    assert problems().startswith("3+ hooks have failed")


def test_the_command_line_dismisses_failed_hooks_and_says_why_it_refuses_others():
    first, second, third = failed_hooks(3)
    plain = jobs.explode.dispatch()
    drain()
    assert command("job", "dismiss", first) == "Dismissed 1 job.\n"
    assert "has been dismissed" in command("job", "status", first)
    with pytest.raises(CommandError, match=r"dismissed or retried already.*not a hook.*nonsense"):
        command("job", "dismiss", first, plain, "nonsense", second)
    left = json.loads(command("job", "list", "--status", "failed_hook", "--json"))
    assert [line["id"] for line in left] == [third]
    for arguments in ([], ["--all", third]):
        with pytest.raises(CommandError, match="or --all"):
            command("job", "dismiss", *arguments)
    assert json.loads(command("job", "dismiss", "--all", "--json")) == {"dismissed": [third]}
    assert audit() == [(i, "Dismissed from the command line") for i in (first, second, third)]
    assert problems() == ""


def test_a_dismissed_hook_can_be_retried_and_its_next_failure_is_reported(clock):
    [hook] = failed_hooks()
    command("job", "dismiss", hook)
    queuety.retry_job(hook)
    with pytest.raises(CommandError, match="its status is ready"):
        command("job", "dismiss", hook)
    drain()
    assert problems().startswith("1 hook has failed")


def test_a_dismissal_does_not_cover_a_later_failure_under_an_earlier_release(clock):
    [hook] = failed_hooks()
    command("job", "dismiss", hook)
    Job.objects.update(finished_at=Job.objects.get().finished_at + timedelta(microseconds=1))
    assert problems()
    command("job", "dismiss", hook)
    assert problems() == ""


def test_the_overview_leads_to_failed_hooks_which_are_dismissed_singly_or_in_bulk(admin_client):
    first, *rest = hooks = failed_hooks(3)
    response = admin_client.get(f"{ROOT}overview/")
    for expected in ("3 hooks have failed", "Failed hooks, by cause 3 × ValueError: boom"):
        assert expected in words(response)
    [cause] = response.context["overview"].causes["failed_hooks"]
    assert listed(admin_client, JOBS, cause=cause.key) == hooks[::-1]
    workflow_page = f"{WORKFLOWS}{Job.objects.get(pk=first).workflow_id}/change/"
    assert "dismiss" in offered(admin_client, workflow_page)

    text = words(do(admin_client, "job", "dismiss", first))
    assert ("Buried, and dismissed" in text, "Attempts1 of 1" in text) == (True, True)
    assert offered(admin_client, f"{JOBS}{first}/change/") == ["retry"]
    assert "hook failed, and was dismissed" in words(admin_client.get(workflow_page))
    assert sorted(listed(admin_client, JOBS, status="failed_hook")) == rest

    in_bulk(admin_client, "dismiss", hooks, JOBS)
    assert audit() == [(hook, "Dismissed by admin") for hook in hooks]
    assert LogEntry.objects.count() == 3
    assert "hook" not in words(admin_client.get(f"{ROOT}overview/"))


@pytest.mark.any_database
def test_dismissing_needs_its_own_permission(staff):
    [hook] = failed_hooks()
    before, client = all_rows(), staff("view_job", "retry_job", "cancel_job")
    assert do(client, "job", "dismiss", hook).status_code == 403
    client.post(JOBS, {"action": "dismiss", "_selected_action": [hook]})
    assert all_rows() == before
    assert "was dismissed" in words(do(staff("view_job", "dismiss_job"), "job", "dismiss", hook))


def test_retention_keeps_a_workflow_until_its_failed_hook_is_dismissed(clock):
    failed_hooks()
    clock.tick(timedelta(days=400))
    assert prune() == {}
    command("job", "dismiss", "--all")
    assert prune() == {"failed workflows": 1}
    assert {name for name, rows in all_rows().items() if rows} <= {"Definition", "Tally"}


@pytest.mark.django_db(transaction=True)
def test_the_upgrade_dismisses_only_hooks_that_failed_over_a_week_ago(clock):
    failed_hooks()
    clock.tick(timedelta(days=2))
    recent = failed_hooks()
    clock.tick(timedelta(days=6))
    with connection.schema_editor() as editor:
        import_module("queuety.migrations.0002_dismissal").dismiss_old_failures(apps, editor)
    assert [cause.ids for cause in Overview().causes["failed_hooks"]] == [recent]
