"""The tutorial and the guides' pages, in a project that `startproject` has just made."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.newcomer import assert_only_the_deadline_is_reported
from tests.support.browser import Browser
from tests.support.driving import wait_until
from tests.support.processes import LIKE_WINDOWS, ROOT
from tests.test_docs import TUTORIAL, examples
from tests.test_guides import GUIDES

pytestmark = pytest.mark.any_database

URLS = """
from django.template import engines
from django.http import HttpResponse
from shop import views

def page(request):
    template = engines["django"].from_string(open("page.html").read())
    return HttpResponse(template.render({{"workflow_id": 1}}))

urlpatterns += [path("page/", page), path("<int:workflow_id>/", views.{view}, name="{view}")]
"""

ADMIN_TEST = """
def test_the_admin(admin_client):
    run = invoice.dispatch({"customer": "Acme", "prices": [1]})
    for page in ("overview/", "workflow/", f"workflow/{run}/change/", "job/"):
        assert admin_client.get(f"/admin/queuety/{page}", follow=True).status_code == 200
"""


class Project:
    def __init__(self, folder, workers, env):
        self.folder, self._workers = folder, workers
        self._env = env | {
            "DJANGO_SETTINGS_MODULE": "mysite.settings",
            "DJANGO_SUPERUSER_PASSWORD": "password",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "",
        }
        folder.mkdir()
        make_a_project = examples(TUTORIAL, "sh")[1]
        assert "WARNING" not in self.run(f"set -e; unset DJANGO_SETTINGS_MODULE\n{make_a_project}")

    def add(self, name, *texts):
        with (self.folder / name).open("a") as file:
            print(*texts, sep="\n", file=file)

    def run(self, commands):
        """Run lines of shell, of which the last must succeed, and return their output."""
        options = {"cwd": self.folder, "env": os.environ | self._env, "text": True}
        done = subprocess.run(commands, shell=True, capture_output=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def start(self, command):
        _, script, *arguments = shlex.split(command)
        return self._workers.command(*arguments, script=script, cwd=self.folder, env=self._env)


@pytest.fixture
def project(tmp_path, workers, request):
    return Project(tmp_path / "project", workers, getattr(request, "param", {}))


@pytest.mark.parametrize("project", [{}, LIKE_WINDOWS], ids=["posix", "windows"], indirect=True)
def test_the_tutorial_does_what_it_says(project):
    workflows, test = examples(TUTORIAL)
    _, _, work, succeed, fail, retry, run_the_test, _ = examples(TUTORIAL, "sh")
    project.add("shop/workflows.py", workflows)
    worker = project.start(work)

    assert "completed" in project.run(succeed)
    assert "Dear Acme, you owe 12." in worker.output
    assert re.search(r"Workflow 2 is failed.*KeyError", project.run(fail))

    before, source = worker.output.count("is ready"), project.folder / "shop/workflows.py"
    source.write_text(workflows.replace("['customer']", ".get('customer', 'customer')", 1))
    wait_until(lambda: worker.output.count("is ready") > before)
    project.run(retry)
    wait_until(lambda: "Dear customer, you owe 12." in worker.output)

    project.add("shop/test_invoice.py", "import queuety\nfrom shop.workflows import invoice", test)
    project.add("shop/test_invoice.py", ADMIN_TEST)
    assert "2 passed" in project.run(run_the_test)


def test_the_readme_gives_no_warning_on_the_settings_that_startproject_wrote(project):
    readme = ROOT / "README.md"
    project.add("flows.py", examples(readme)[0])
    [commands] = [each for each in examples(readme, "sh") if "--drain" in each]
    assert_only_the_deadline_is_reported(project.run(f"set -e\n{commands}"))


def serve(project, guide, view, dispatch):
    """Serve a guide's page for a run that no worker has started yet."""
    workflows, views, _ = examples(guide)
    project.add("shop/workflows.py", workflows)
    project.add("shop/views.py", views)
    project.add("page.html", *examples(guide, "html"))
    project.add("mysite/urls.py", URLS.format(view=view))
    project.add("mysite/settings.py", "ALLOWED_HOSTS = ['127.0.0.1']")
    project.add(
        "mysite/asgi.py",
        "from django.contrib.staticfiles.handlers import ASGIStaticFilesHandler",
        "application = ASGIStaticFilesHandler(application)",
    )
    project.add("serve.py", "import uvicorn; uvicorn.run('mysite.asgi:application', port=0)")
    server = project.start("python serve.py")
    project.run("python manage.py createsuperuser --noinput --username admin --email a@example.com")
    project.run(f'python manage.py shell -c "from shop.workflows import *; {dispatch}"')
    return Browser(wait_until(lambda: re.search(r"running on (\S+) ", server.output))[1])


def test_the_status_page_follows_a_run_to_its_download(project):
    def visit(page):
        page.goto("/page/")
        expect(page.locator("#label")).to_have_text("Writing the rows", timeout=30_000)
        project.run("python manage.py queuety_work --drain")
        expect(page.locator("#label")).to_have_text("completed", timeout=30_000)
        expect(page.get_by_role("link")).to_have_attribute("href", "/exports/1.csv")

    dispatch = "export.dispatch(dict(user_id=1, rows=5000))"
    serve(project, ROOT / "docs/following.md", "export_status", dispatch).run(visit)


def test_the_agents_page_shows_each_reply_and_the_outcome(project):
    def visit(page):
        page.goto("/page/")
        project.run("python manage.py queuety_work --drain")
        expect(page.locator("#outcome")).to_have_text("completed", timeout=30_000)
        expect(page.locator("#replies p")).to_have_text(["SEARCH bees", "I found 3 pages on bees"])

    serve(project, GUIDES / "agent.md", "agent_events", "agent.dispatch(1, 'bees')").run(visit)
