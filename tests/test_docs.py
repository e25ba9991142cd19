"""Each page's Python examples run, in order, as one module. So do the tests that they define."""

import inspect
import re
import sys
from types import ModuleType
from unittest import defaultTestLoader

import pytest
from django.test import TestCase

from queuety.workflows import registry
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.django_db
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, monkeypatch, request):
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
