"""Chromium, against a live server under a strict Content-Security-Policy."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from example_project.catalogue import history
from example_project.catalogue.models import Product
from example_project.catalogue.workflows import data_import
from example_project.shop import workflows as shop
from example_project.shop.models import Order, Stock
from queuety.models import Job, Workflow
from tests.admin import pages
from tests.admin.pages import HOSTILE
from tests.support import jobs
from tests.support.driving import status, wait_until

pytestmark = pytest.mark.any_database

SIZES = {"wide": (1360, 900), "phone": (390, 800)}


class Browser:
    def __init__(self, address):
        self.address, self.complaints = address, []

    def run(self, visit):
        """On a thread of its own: Playwright has an event loop, in which the ORM will not work."""
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._run, visit).result()
        assert self.complaints == []

    def _run(self, visit):
        with sync_playwright() as playwright:
            chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = chromium.new_page(base_url=self.address)
            page.on("dialog", self.complaints.append)
            page.on("pageerror", self.complaints.append)
            page.on("console", self._note)
            page.goto("/admin/")
            page.get_by_label("Username").fill("admin")
            page.get_by_label("Password", exact=False).first.fill("password")
            page.get_by_role("button", name="Log in").click()
            page.wait_for_url("**/admin/")
            visit(page)

    def _note(self, message):
        if message.type == "error" and "favicon" not in message.location["url"]:
            self.complaints.append(f"{message.text} at {message.location}")


@pytest.fixture
def browser(live_server, admin_user, settings):
    if not (shutil.which("chromium") or os.environ.get("CI")):
        pytest.skip("Chromium is not installed")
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
        page.get_by_text("Retry with more time…").click()
        page.get_by_label("More time").first.fill("10m")
        page.get_by_role("button", name="Retry with more time").click()
        expect(page.get_by_text("was retried with more time")).to_be_visible()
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


@pytest.mark.declared_schedules
def test_every_page_of_the_demo_fits_its_window(browser, request):
    history.play()
    pages.register_worker()

    def of(**conditions):
        return f"{pages.WORKFLOWS}{Workflow.objects.filter(**conditions).last().pk}/change/"

    buried = Job.objects.filter(role="job", status="buried").last()
    urls = {name: f"{pages.ROOT}{name}/" for name in pages.LISTS} | {
        "missed-deadline": of(deadline_exceeded=True),
        "waiting": of(status="waiting_for_signal"),
        "compensated": of(name="fulfil_order", status="failed"),
        "completed": of(name="fulfil_order", status="completed"),
        "buried": f"{pages.JOBS}{buried.pk}/change/",
    }
    folder = request.config.getoption("screenshots")

    def visit(page):
        for name, url in urls.items():
            for size, (width, height) in SIZES.items():
                page.set_viewport_size({"width": width, "height": height})
                page.goto(url)
                assert page.evaluate("document.documentElement.scrollWidth") <= width, url
                for scheme in ("light", "dark") if folder else ():
                    page.emulate_media(color_scheme=scheme)
                    path = Path(folder, f"{name}-{scheme}-{size}.png")
                    page.screenshot(path=path, full_page=True, animations="disabled")
        if folder:
            page.emulate_media(color_scheme="light")
            page.set_viewport_size({"width": 1200, "height": 725})
            page.goto(urls["missed-deadline"])
            page.screenshot(path=Path(folder, "readme.png"), animations="disabled")

    browser.run(visit)
