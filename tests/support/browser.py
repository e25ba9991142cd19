"""Chromium, logged in to the admin. Any error in a page fails the test."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import sync_playwright

#: The headless shell is the same engine without a window's parts, and takes half the CPU time.
CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")


class Browser:
    def __init__(self, address):
        if not (CHROMIUM or os.environ.get("CI")):
            pytest.skip("Chromium is not installed")
        self.address, self.complaints = address, []

    def run(self, visit):
        """On a thread of its own: Playwright has an event loop, in which the ORM will not work."""
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._run, visit).result()
        assert self.complaints == []

    def _run(self, visit):
        with sync_playwright() as playwright:
            chromium = playwright.chromium.launch(executable_path=CHROMIUM)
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
