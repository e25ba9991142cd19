"""Chromium, against a live server under a strict Content-Security-Policy."""

import re
from datetime import timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect

import queuety
from example_project.catalogue import history
from example_project.catalogue.models import Product
from example_project.catalogue.workflows import data_import
from example_project.shop import workflows as shop
from example_project.shop.models import Order, Stock
from queuety.admin import operating
from queuety.models import Job, Workflow
from tests.admin import pages
from tests.admin.pages import HOSTILE
from tests.support import handlers, jobs
from tests.support.browser import Browser
from tests.support.driving import claim, drain, flow, status, wait_until

pytestmark = pytest.mark.any_database

SIZES = {"wide": (1280, 900), "phone": (390, 800)}


@pytest.fixture
def browser(live_server, admin_user, settings):
    settings.MIDDLEWARE = [f"{__name__}.strict_policy", *settings.MIDDLEWARE]
    live_server.thread.httpd.application.application.load_middleware()
    return Browser(live_server.url)


def strict_policy(get_response):
    def add_header(request):
        response = get_response(request)
        response["Content-Security-Policy"] = "default-src 'self'; base-uri 'none'"
        return response

    return add_header


def reload_until(page, text):
    wait_until(lambda: page.reload() and text in page.locator("h1.queuety-title").inner_text())


def test_an_operator_finds_a_missed_deadline_and_retries_it_with_more_time(browser, workers):
    workers.start_and_wait(DEADLINE_CHECK_INTERVAL=0.2)
    run = data_import.dispatch({"seconds_per_row": 0.25}, deadline=timedelta(seconds=1.5))
    wait_until(lambda: status(run) == "failed")

    def visit(page):
        assert page.goto("/admin/").headers["content-security-policy"]
        page.get_by_role("link", name="Overview").click()
        page.get_by_role("link", name="Deadline exceeded").click()
        expect(page.get_by_role("heading", name="Failed at stage")).to_be_visible()
        expect(page.locator(".queuety-longest")).to_contain_text("stage")
        expect(page.locator("#queuety-time").get_by_text("deadline")).to_be_visible()
        page.get_by_text("Retry…").click()
        page.get_by_label("More time").first.fill("10m")
        page.get_by_role("button", name="Retry").click()
        expect(page.get_by_text("was retried")).to_be_visible()
        reload_until(page, "completed")

    browser.run(visit)
    assert Product.objects.count() == 12


def test_an_operator_approves_a_waiting_order(browser, workers):
    order = Order.objects.create(email="customer@example.com")
    product = Product.objects.create(sku="S", name="Thing", price=2000)
    Stock.objects.create(product=product, available=1)
    order.lines.create(product=product, quantity=1, price=2000)
    run = shop.place(order)
    workers.start()
    wait_until(lambda: status(run) == "waiting_for_signal")

    def visit(page):
        page.get_by_role("link", name="Overview").click()
        page.get_by_role("link", name="1 waiting for signal").click()
        page.get_by_role("link", name=f"fulfil_order #{run}").click()
        expect(page.locator("#queuety-why")).to_contain_text("waiting for signal 'approval'")
        page.get_by_text("Approve…").click()
        page.get_by_role("button", name="Approve").click()
        expect(page.get_by_text("was approved")).to_be_visible()
        reload_until(page, "completed")

    browser.run(visit)
    assert Order.objects.get().status == "shipped"


def test_hostile_text_runs_nothing_and_widens_no_page(browser, admin_user):
    pages.fill_with(HOSTILE * 3, admin_user)
    urls = [*pages.every_page(), f"{pages.JOBS}?p=10"]
    jobs.echo.dispatch_many([{}] * 1000)  # For the longest row of page numbers.

    def visit(page):
        page.set_viewport_size({"width": 390, "height": 800})
        for url in urls:
            assert page.goto(url).ok
            assert page.locator("#content script, #content [style]").count() == 0
            assert page.locator("#content").bounding_box()["width"] <= 390, url
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

    browser.run(visit)


def test_a_double_click_moves_no_button_and_acts_once(browser):
    run = flow().wait_for_approval().dispatch()

    def visit(page):
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(f"{pages.WORKFLOWS}{run}/change/")
            buttons = page.locator(
                ".queuety-offers > form input[type=submit], .queuety-offers summary"
            )
            places = "all => all.map(each => [each.offsetLeft, each.offsetTop])"
            before = buttons.evaluate_all(places)
            for label in ("Approve", "Reject", "Fork"):
                page.get_by_text(f"{label}…").dblclick()
                expect(page.get_by_role("button", name=label, exact=True)).to_be_visible()
                assert buttons.evaluate_all(places) == before
        # Two posts that both reach the server, as when scripts are off.
        page.evaluate("""async () => {
            const form = document.querySelector("details[open] form");
            await fetch(form.action, {method: "POST", body: new FormData(form)});
        }""")
        page.get_by_role("button", name="Fork", exact=True).dblclick()
        expect(page.locator(".messagelist li")).to_have_text([re.compile("was forked as #")])

    browser.run(visit)
    assert [each.status for each in Workflow.objects.all()] == ["waiting_for_signal"] * 2


def test_a_bulk_action_is_done_by_keyboard_and_goes_on_by_itself(browser, monkeypatch):
    monkeypatch.setattr(operating, "SECONDS_AT_ONCE", 0)
    flow().wait_for_approval().dispatch_many([{}] * 3)

    def visit(page):
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto(f"{pages.WORKFLOWS}?name=flow")
        page.locator("#action-toggle").press("Space")
        page.locator("select[name=action]").select_option("reject")
        page.locator("button[name=index]").press("Enter")
        page.get_by_label("Reason").fill("Not this month")
        page.keyboard.press("Enter")
        expect(page.get_by_text("3 workflows were rejected.")).to_be_visible()
        assert page.url.endswith("?name=flow")

    browser.run(visit)
    assert {each.error_message for each in Workflow.objects.all()} == {"Rejected: Not this month"}


#: Returns the text of whatever is cut off, or is hidden although it is a value of a table.
UNREACHABLE = """() => {
    const right = element => element.getBoundingClientRect().right;
    const edge = element => Math.min(
        document.documentElement.clientWidth, right(element.closest(".results, .module") ?? element)
    );
    const shown = "#content :is(td, tbody th, h2, dd, a, span, code, select)";
    return [...document.querySelectorAll(shown)]
        .filter(each => !each.closest("thead, details:not([open]), .actions, .visually-hidden"))
        .filter(each => !each.getClientRects().length || right(each) > edge(each) + 1)
        .map(each => each.textContent.trim())
        .filter(Boolean);
}"""
ZONE = "Europe/Amsterdam"
LONG = "reconcile_the_monthly_statements_of_every_regional_warehouse"


def with_long_names(subject):
    """Return the ids of a failed workflow with a long history, and of a held job."""
    built = (
        queuety.workflow(LONG)
        .then(handlers.count, LONG)
        .repeat_while(LONG, "tests.admin.test_facts.is_early")
    )
    built = built.for_each("items", handlers.double, name=f"{LONG}_2", max_attempts=1)
    run = built.dispatch({"items": [1, None, 3]}, subject=subject, deadline=timedelta(days=1))
    drain()
    for _ in range(110):
        queuety.signal(run, "noise")
    queuety.schedule(LONG, jobs.explode, every=timedelta(days=30))
    queuety.run_schedule(LONG)
    drain()
    *_, held = jobs.for_tenant.using(queue=LONG).dispatch_many([{"number": 1}] * 3)
    claim()
    jobs.echo.using(queue=LONG).dispatch()
    built.dispatch(deadline=timedelta(minutes=30))
    return run, held


#: Returns the words of some cells that are split over two lines.
BROKEN_WORDS = """cells => cells.flatMap(cell => {
    const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), broken = [];
    for (let text; (text = texts.nextNode()); ) {
        for (const word of text.data.matchAll(/[a-z]+/gi)) {
            const range = new Range();
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            if (range.getClientRects().length > 1) broken.push(word[0]);
        }
    }
    return broken;
})"""


@pytest.mark.parametrize("tenant", [None, "acme"])
def test_columns_are_wide_enough_for_their_words(browser, admin_user, tenant):
    with queuety.tenant(tenant):
        flow().wait_for_approval().dispatch(subject=admin_user, deadline=timedelta(days=1))
        queuety.workflow(LONG).then(handlers.count, LONG).dispatch()
        queuety.set_schedule(LONG, shop.mail_approvers.call("Hi"), "0 7 * * *", timezone=ZONE)
        queuety.run_schedule(LONG)
    Workflow.objects.filter(name="flow").update(subject_type="billing.subscription")
    cells = {"workflow": ".field-subject", "schedule": "[data-label=Runs], [data-label=When]"}

    def visit(page):
        page.set_viewport_size({"width": 1300, "height": 800})
        for name, selector in cells.items():
            page.goto(f"{pages.ROOT}{name}/")
            assert page.locator(selector).count() == 2
            assert page.locator(selector).evaluate_all(BROKEN_WORDS) == []
            assert page.evaluate(UNREACHABLE) == []

    browser.run(visit)


@pytest.mark.declared_schedules
def test_every_fact_on_every_page_can_be_reached(browser, request, admin_user):
    history.play()
    cancelled = queuety.workflow_timeline(Workflow.objects.get(status="cancelled").pk)
    undone = [each.step_name for each in cancelled if each.name == "compensation"]
    assert undone == ["charge", "reserve_stock"]
    long_run, held = with_long_names(admin_user)
    pages.register_worker(queues=["default"])

    def of(**conditions):
        return f"{pages.WORKFLOWS}{Workflow.objects.filter(**conditions).last().pk}/change/"

    buried = Job.objects.filter(role="job", status="buried").first()
    urls = {name: f"{pages.ROOT}{name}/" for name in pages.LISTS} | {
        "missed-deadline": of(deadline_exceeded=True),
        "waiting": of(name="fulfil_order", status="waiting_for_signal"),
        "compensated": of(name="fulfil_order", status="cancelled"),
        "completed": of(name="fulfil_order", status="completed"),
        "tenant": f"{pages.ROOT}deadlines/?tenant=acme",
        **{
            f"sla-{each}": of(clocks__status=each)
            for each in ("running", "paused", "met", "missed")
        },
        "long": of(pk=long_run),
        "buried": f"{pages.JOBS}{buried.pk}/change/",
        "held": f"{pages.JOBS}{held}/change/",
    }
    folder = request.config.getoption("screenshots")

    def check(page, name, size):
        assert page.evaluate(UNREACHABLE) == [], (name, size)
        assert page.evaluate("document.documentElement.scrollWidth") <= SIZES[size][0], name
        for scheme in ("light", "dark") if folder else ():
            page.emulate_media(color_scheme=scheme)
            path = Path(folder, f"{name}-{scheme}-{size}.png")
            page.screenshot(path=path, full_page=True, animations="disabled")

    def visit(page):
        for size, (width, height) in SIZES.items():
            page.set_viewport_size({"width": width, "height": height})
            for name, url in urls.items():
                page.goto(url)
                check(page, name, size)
            page.goto(urls["waiting"])
            page.get_by_text("Approve…").click()
            check(page, "form", size)
            page.goto(urls["workflow"])
            top = "selector => document.querySelector(selector).getBoundingClientRect().top"
            assert page.evaluate(top, "#changelist-filter") < page.evaluate(top, "#result_list")
            page.locator("#action-toggle").check()
            page.locator("select[name=action]").select_option("cancel")
            page.locator("button[name=index]").click()
            page.get_by_text("This applies to").wait_for()
            check(page, "bulk", size)
        if folder:
            page.emulate_media(color_scheme="light")
            page.set_viewport_size({"width": 1200, "height": 760})
            page.goto(urls["missed-deadline"])
            page.screenshot(path=Path(folder, "readme.png"), animations="disabled")

    browser.run(visit)
