"""What the pages say is what has happened. One Chromium checks them all, on one set of data."""

import re
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import queuety
from queuety import durable
from queuety.models import Job, Schedule, Worker, Workflow
from queuety.testing import Simulator
from tests.admin import pages
from tests.admin.pages import JOBS, ROOT, WORKFLOWS
from tests.admin.test_browser import LONG, UNREACHABLE, browser  # noqa: F401
from tests.support import functions, handlers, jobs
from tests.support.driving import HOUR, claim, flow
from tests.support.handlers import count, explode

pytestmark = pytest.mark.any_database

PAYEES = [{"name": name, "_iban": f"NL-{name}", "token": f"t-{name}"} for name in ("ann", "bob")]
CAMPAIGN = {"discount": 5, "to": [f"{n}@example.com" for n in range(60)], "_seed": 7}
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


@queuety.job(max_attempts=1)
def bill(customer):
    raise RuntimeError(f"503 could not bill {customer}")


@durable.workflow
async def part(n):
    return await (jobs.explode if n == 2 else jobs.echo).call(n)


@durable.workflow
async def four_parts():
    await durable.gather(part.call(n) for n in range(4))


@durable.workflow
async def vet(payees, campaign):
    await functions.note.call()
    durable.compensate(functions.note.call())
    await durable.wait_for_decision("approval")
    await durable.wait_for_signal("paid", match={"order": 7})


def make_runs(sim):
    run = SimpleNamespace()
    run.billed = bill.dispatch({"name": "Ann", "_card": {"number": "4111111111111111"}})
    run.review, run.rejected = (vet.dispatch(PAYEES, CAMPAIGN) for _ in "ab")
    run.gather = four_parts.dispatch()
    run.retried = flow(handlers.explode_until_mended, max_attempts=1).wait_for_input().dispatch()
    undoing = flow(count).compensate_with(handlers.undo).then(explode, max_attempts=1)
    run.undone = undoing.compensate_on_failure().dispatch(deadline=9 * HOUR)
    run.completed = flow(count).dispatch()
    items = flow(count).for_each("items", handlers.double, max_attempts=1, allow_failures=True)
    run.rewound = items.wait_for_approval().wait_for_input().dispatch({"items": [1, None]})
    run.late = flow().wait_for_approval().then(count).dispatch(deadline=timedelta(minutes=5))
    run.expired = flow().delay(days=1).on_deadline(explode).dispatch(deadline=timedelta(minutes=5))
    sim.drain()
    queuety.reject(run.rejected)
    sim.advance(minutes=40)
    handlers.trail.open_gate("mended")
    queuety.retry_workflow(run.retried)
    queuety.extend_deadline(run.expired, hours=1)
    sim.drain()
    return run


def make_installation(sim):
    with queuety.tenant("acme"):
        jobs.echo.dispatch_many([{}] * 16)
        queuety.set_schedule(f"z_{LONG}", jobs.echo, "*/5 * * * *", timezone="Europe/Amsterdam")
    for n in range(50):
        queuety.set_schedule(f"report {n}", jobs.echo, "@yearly")
    queuety.set_schedule("gone", jobs.echo, every=60)
    missing = f"tests.{'.'.join([LONG] * 5)}"
    Schedule.objects.filter(pk="gone").update(target=f'{{"job":"{missing}","options":{{}}}}')
    sim.advance(seconds=61)
    queuety.pause_queue(LONG)
    jobs.echo.using(queue=LONG).dispatch_many([{}] * 2100)
    jobs.for_tenant.dispatch_many([{"number": 1}] * 2)
    claim()
    queuety.cancel_job(Job.objects.get(status="processing").pk)
    pages.register_worker(queues=["default", LONG])
    Worker.objects.update(timeout=3600)  # It sends no heartbeats, and must stay alive.
    return Job.objects.get(gate__lt=0).error_message


def act(page, label, **fields):
    """Perform an action on the open page, and return the locator of its message."""
    page.get_by_text(f"{label}…").click()
    for name, value in fields.items():
        field = page.locator(f"details[open] [name={name}]")
        if value is True:
            field.check()
        else:
            (field.select_option if name == "step" else field.fill)(value)
    page.get_by_role("button", name=label, exact=True).click()
    return page.locator(".messagelist li")


def open_run(page, run):
    page.goto(f"{WORKFLOWS}{run}/change/")


def listed_rows(page):
    return page.locator("#result_list tbody tr")


@check
def a_fork_changes_one_value_and_says_what_it_does_not_do(page, run):
    for fields in (
        {"place": "payees[0]", "remove": True},
        {"place": "campaign.discount", "value": "9"},
    ):
        open_run(page, run.review)
        expect(page.get_by_text("A change has no effect on those steps")).to_be_attached()
        expect(page.get_by_text("A fork keeps no compensations")).to_be_attached()
        expect(act(page, "Fork", **fields)).to_contain_text("was forked as")
    expect(act(page, "Fork", place="campaign.discuont", value="9")).to_contain_text("has no 'disc")
    act(page, "Fork", place="campaign[", value="")
    expect(page.locator("select[name=step]")).to_be_visible()


@check
def an_error_shows_no_private_value(page, run):
    page.goto(f"{JOBS}{run.billed}/change/")
    expect(page.locator(".queuety-error p")).to_contain_text("could not bill {'name': 'Ann'")
    assert "41111" not in page.content()


@check
def a_signal_that_ends_no_wait_is_no_success(page, run):
    for name, data in [("payed", '{"order": 7}'), ("paid", '{"order": 8}')]:
        open_run(page, run.rejected)
        message = act(page, "Send a signal", name=name, given=data)
        expect(message).to_have_class("warning")
        expect(message).to_contain_text(re.compile("no wait has ended.* 'paid' .*\"order\": 7"))
    expect(act(page, "Send a signal", name="paid", given='{"order": 7}')).to_have_class("success")


@check
def an_approval_that_comes_too_late_is_no_success(page, run):
    open_run(page, run.late)
    message = act(page, "Approve")
    expect(message).to_have_class("warning")
    expect(message).to_contain_text("was approved, but its deadline has passed")


@check
def nothing_is_offered_that_can_do_nothing(page, run):
    for each, expected in [
        (run.undone, ["Cancel…"]),
        (run.completed, []),
        (run.retried, ["Send a signal…", "Rewind…", "Fork…", "Cancel…"]),
    ]:
        open_run(page, each)
        expect(page.locator(".queuety-offers summary")).to_have_text(expected)


@check
def a_restart_says_that_it_loads_no_code_and_a_blocked_job_has_its_whole_advice(page, run):
    page.goto(f"{ROOT}overview/")
    expect(page.locator("#blocked_jobs")).to_contain_text(run.advice)
    page.goto(f"{ROOT}worker/")
    expect(page.get_by_text("The new process has the same code")).to_be_attached()


@check
def tenants_stay_in_sight(page, run):
    for name in ("job", "schedule"):
        page.goto(f"{ROOT}{name}/")
        expect(page.get_by_role("columnheader", name="Tenant")).to_be_visible()
        expect(page.locator("input[name=tenant]")).to_be_visible()


@check
def each_count_opens_exactly_its_rows(page, run):
    page.goto(f"{ROOT}overview/")
    page.locator("#buried_jobs").get_by_text("List them all").click()
    expect(listed_rows(page)).to_have_count(1)
    page.goto(f"{ROOT}queue/")
    expect(page.locator("[data-label=Processing]")).to_have_text(["0", "0"])
    open_run(page, run.rewound)
    page.locator("#queuety-items").get_by_text("List them all").click()
    expect(listed_rows(page)).to_have_count(1)


@check
def time_that_a_run_lay_failed_is_drawn_as_stopped(page, run):
    open_run(page, run.retried)
    bars = page.locator("#queuety-time > div").first.locator("rect title")
    assert [text for text in bars.all_text_contents() if "40 min" in text] == [
        page.locator("#queuety-time > div .queuety-stopped title").text_content()
    ]


@check
def what_a_rewind_has_discarded_is_marked(page, run):
    open_run(page, run.rewound)
    act(page, "Approve", reason="Looks fine")
    expect(page.get_by_text("Latest decision")).to_be_visible()
    expect(act(page, "Rewind", step="count")).to_contain_text("was rewound")
    expect(page.get_by_text("Latest decision")).to_have_count(0)
    expect(page.locator("#queuety-items tbody")).to_contain_text("discarded")
    expect(page.locator(".queuety-discarded")).to_have_count(3)


@check
def a_gather_counts_the_child_that_has_failed(page, run):
    open_run(page, run.gather)
    expect(page.locator(".queuety-progress")).to_have_text("3 of 4 calls succeeded, 1 failed")


@check
def a_schedule_without_code_and_a_paused_queue_are_shown(page, run):
    page.goto(f"{ROOT}schedule/?stopped=1")
    expect(page.locator("#queuety-schedules tbody th")).to_have_text(["gone"])
    page.goto(f"{ROOT}overview/")
    expect(page.get_by_text("is paused, and 2,100 jobs are ready")).to_be_visible()


@check
def a_search_finds_a_step_a_number_and_a_tenant(page, run):
    for url, text in [
        (f"{WORKFLOWS}?q=approval", f"vet #{run.review}"),
        (f"{JOBS}?q=503", f"bill #{run.billed}"),
        (f"{JOBS}?q=acme+", "acme"),
        (f"{JOBS}?tenant=acme+", "acme"),
    ]:
        page.goto(url)
        expect(page.locator("#result_list tbody")).to_contain_text(text)


@check
def limits_rejections_and_lateness_are_named(page, run):
    page.goto(f"{JOBS}?status=limited")
    expect(listed_rows(page)).to_contain_text("its concurrency limit of 1")
    open_run(page, run.rejected)
    expect(page.locator(".queuety-diagram li > [data-tone=bad]")).to_have_text(
        re.compile("rejected")
    )
    open_run(page, run.expired)
    expect(page.locator("#queuety-failure")).to_contain_text(re.compile("was failed .* more time"))


@check
def tables_fit_windows_of_middling_width(page, run):
    for name in ("schedule/?tenant=acme", "schedule/?stopped=1", "worker/", "queue/", "overview/"):
        page.goto(f"{ROOT}{name}")
        for width in (667, 740, 768, 820, 900, 960, 1024, 1100):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(UNREACHABLE) == [], (name, width)
            assert page.evaluate(SCROLLING) == [], (name, width)


SCROLLING = """() => [...document.querySelectorAll("html, #main, .content, #content, .module")]
    .filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.id || each.tagName)"""


def test_no_page_misleads_an_operator(browser, request):  # noqa: F811
    with Simulator(queuety.clock.now() - timedelta(minutes=42)) as sim:
        run = make_runs(sim)
        run.advice = make_installation(sim)
    folder = request.config.getoption("screenshots")

    def visit(page):
        for each in CHECKS:
            try:
                each(page, run)
            finally:
                if folder:
                    page.screenshot(path=Path(folder, f"{each.__name__}.png"), full_page=True)

    browser.run(visit)
    *_, without_ann, discounted = Workflow.objects.filter(name="vet").order_by("pk")
    assert [queuety.codec.decode(each.whole_state) for each in (without_ann, discounted)] == [
        {"payees": PAYEES[1:], "campaign": CAMPAIGN},
        {"payees": PAYEES, "campaign": CAMPAIGN | {"discount": 9}},
    ]
