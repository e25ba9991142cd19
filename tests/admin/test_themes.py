"""Every page and action under django-unfold, on a real server that has it installed."""

import socket
from contextlib import suppress
from pathlib import Path

import pytest
from django.contrib import admin
from playwright.sync_api import expect

import queuety
from example_project.catalogue.workflows import data_import
from queuety.admin.operating import OperatorAdmin
from queuety.models import AuditRecord, Job, LogEvent, Worker
from tests.admin import pages
from tests.admin.pages import JOBS, ROOT, WORKFLOWS
from tests.support import handlers, jobs
from tests.support.browser import Browser
from tests.support.driving import HOUR, PAST, drain, flow, wait_until
from tests.support.machines import ticket

pytestmark = pytest.mark.any_database

TYPED = {"more": "1h", "name": "note", "goal": "2h", "reason": "Asked for"}


@pytest.fixture
def browser(workers, admin_user, settings):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = spare.getsockname()
    themed = {
        "INSTALLED_APPS": ["unfold", *settings.INSTALLED_APPS],
        "ALLOWED_HOSTS": ["127.0.0.1"],
    }
    place = "{}:{}".format(*address)
    workers.command("runserver", place, "--noreload", "--insecure", settings=themed)

    def is_listening():
        with suppress(OSError), socket.create_connection(address):
            return True

    wait_until(is_listening)
    return Browser(f"http://{place}")


def test_every_page_and_action_works_under_unfold(browser, request):
    failed, buried = pages.failed_workflow(deadline=HOUR), jobs.explode.dispatch()
    flow().delay(days=1).on_deadline(handlers.explode).dispatch(deadline=PAST)
    machine = ticket.dispatch()
    listening = flow().wait_for_event("key").dispatch({"key": "opened"})
    timed = flow().wait_for_approval(sla=queuety.Sla("reply", hours=4)).dispatch()
    drain()
    queuety.check_deadlines()
    hook = Job.objects.get(role="on_deadline").pk
    outdated = queuety.workflow(data_import.name).then(
        handlers.count, data_import.draft.steps[0].name
    )
    old = outdated.dispatch()
    approved, rejected = flow().wait_for_approval().dispatch_many([{}, {}])
    with queuety.tenant("acme"):
        queuety.set_schedule("weekly", jobs.echo, "@weekly")
        jobs.echo.dispatch_many([{}] * 60)
    pages.register_worker()
    Worker.objects.update(timeout=3600)  # It sends no heartbeats, and must stay alive.
    actions = {
        f"{WORKFLOWS}{failed}/change/": [
            *("Retry", "Pause", "Resume", "Extend the deadline", "Rewind", "Fork", "Cancel")
        ],
        f"{WORKFLOWS}{approved}/change/": ["Send a signal", "Approve"],
        f"{WORKFLOWS}{rejected}/change/": ["Reject"],
        f"{WORKFLOWS}{machine}/change/": ["Send an event"],
        f"{WORKFLOWS}{listening}/change/": ["Publish its event"],
        f"{WORKFLOWS}{timed}/change/": ["Change a goal"],
        f"{WORKFLOWS}{old}/change/": ["Upgrade"],
        f"{JOBS}{buried}/change/": ["Retry", "Cancel"],
        f"{JOBS}{hook}/change/": ["Dismiss"],
        f"{ROOT}queue/": ["Pause", "Resume"],
        f"{ROOT}schedule/?tenant=acme": ["Run now", "Pause", "Resume", "Delete"],
        f"{ROOT}worker/": ["Restart"],
    }
    operated = [each for each in admin.site._registry.values() if isinstance(each, OperatorAdmin)]
    total = sum(len(each.buttons) for each in operated)
    assert sum(map(len, actions.values())) == total
    folder = request.config.getoption("screenshots")

    def photograph(page, name):
        if folder:
            page.screenshot(path=Path(folder, f"unfold-{name}.png"), full_page=True)

    def visit(page):
        for name in pages.LISTS:
            assert page.goto(f"{ROOT}{name}/").ok
            photograph(page, name)
        for url, labels in actions.items():
            page.goto(url)
            expect(page.locator("#page h1.queuety-title")).to_be_visible()
            for label in labels:
                for summary in page.get_by_text(f"{label}…").all():
                    summary.click()
                    for name, value in TYPED.items():
                        for field in page.locator(f"details[open] [name={name}]").all():
                            field.fill(value)
                photograph(page, label)
                with page.expect_navigation():
                    page.get_by_role("button", name=label, exact=True).first.click()
                expect(page.get_by_text(" was ").first).to_be_visible()
        page.goto(JOBS)
        page.get_by_text("Filters", exact=False).first.click()
        page.locator("input[name=tenant]").fill("acme")
        photograph(page, "filters")
        with page.expect_navigation():
            page.keyboard.press("Enter")
        page.locator("#action-toggle").check()
        page.get_by_text("Select all 61").click()
        page.locator("select[name=action]").select_option("cancel")
        photograph(page, "bulk")
        page.locator("button[name=index]").click()
        page.get_by_role("button", name="Cancel", exact=True).click()
        expect(page.get_by_text("61 jobs were cancelled.")).to_be_visible()

    browser.run(visit)
    acts = LogEvent.objects.filter(event="operator_acted")
    assert acts.count() + AuditRecord.objects.count() == total + 61
