"""Each page's Python examples run, in order, as one module. So do the tests that they define."""

import inspect
import re
import shlex
import sys
from argparse import ArgumentParser
from dataclasses import fields
from io import StringIO
from types import ModuleType
from unittest import defaultTestLoader

import griffe
import pytest
from django.core.management import call_command
from django.test import TestCase

import queuety
from queuety.builders import registry
from queuety.cli.verbs import VERBS
from queuety.conf import Settings
from queuety.management.commands.queuety_work import Command
from queuety.models import Job
from queuety.statuses import Event
from tests.support import handlers
from tests.support.driving import flow
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/getting-started.md"


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page, monkeypatch, request):
    monkeypatch.setattr(registry, "_registered", {})
    if page.name == "django-tasks.md":
        pytest.importorskip("django.tasks")
    module = ModuleType("documented")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for example in examples(page):
        exec(compile(example, page, "exec"), vars(module))
    for name, test in list(vars(module).items()):
        if name.startswith("test_"):
            test(*map(request.getfixturevalue, inspect.signature(test).parameters))
        elif isinstance(test, type) and issubclass(test, TestCase) and test is not TestCase:
            for case in defaultTestLoader.loadTestsFromTestCase(test):
                case.debug()


@pytest.mark.django_db
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name_of)
@pytest.mark.any_database
def test_the_examples_run(page, monkeypatch, request):
    run_examples(page, monkeypatch, request)


def commands(page):
    """The arguments of each `manage.py queuety` that the page shows."""
    lines = re.findall(r"manage\.py queuety (.*)", "".join(examples(page, "sh")))
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize(
    "page", [page for page in filter(commands, PAGES) if page != TUTORIAL], ids=name_of
)
@pytest.mark.any_database
def test_the_commands_run(page, sim, monkeypatch):
    alerting = flow().delay(days=1).must_complete_within(seconds=1).on_deadline(handlers.explode)
    late = alerting.dispatch_many([{}] * 4)
    sim.advance(minutes=1)
    hooks = Job.objects.filter(status="buried").values_list("pk", flat=True)
    ids = dict(zip(["42", "17", "18", "19"], map(str, [late[0], *hooks[:3]]), strict=True))
    for words in commands(page):
        call_command(
            "queuety", *[ids.get(word, word) for word in words], stdout=(out := StringIO())
        )
        assert out.getvalue()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
@pytest.mark.any_database
def test_the_links_lead_somewhere(page):
    assert page.read_text().startswith("# ")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.any_database
def test_the_reference_has_every_setting_flag_verb_and_event():
    pages = [ROOT / f"docs/{name}.md" for name in ("reference", "worker", "command-line")]
    listed = set(re.findall(r"`([\w-]+)", "".join(page.read_text() for page in pages)))
    parser = ArgumentParser(add_help=False)
    Command().add_arguments(parser)
    flags = {action.option_strings[0] for action in parser._actions}
    settings = {field.name.upper() for field in fields(Settings)}
    verbs = {word for verb in VERBS for word in verb.words}
    assert {*settings, *flags, *verbs, *Event} - listed == set()


@pytest.mark.any_database
def test_every_public_name_has_a_docstring_for_the_api_reference():
    extensions = griffe.load_extensions(str(ROOT / "docs/public_api.py"))
    package = griffe.load("queuety", search_paths=[ROOT], extensions=extensions)
    modules = [queuety, queuety.durable, queuety.testing]
    public = [package.modules_collection[f"{m.__name__}.{n}"] for m in modules for n in m.__all__]
    public += [each for each in package["signals"].attributes.values() if each.name.islower()]
    for cls in [each for each in public if each.is_class]:
        public += [member for name, member in cls.all_members.items() if not name.startswith("_")]

    paths = {each.path for each in public}
    assert {"queuety.aapprove", "queuety.JobSnapshot.result", "queuety.signals.job_failed"} < paths
    assert [each.path for each in public if not each.docstring] == []
