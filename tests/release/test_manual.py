"""The Python examples in a release's manual still run on today's code."""

import subprocess

import pytest

from tests.release.installation import RELEASES, unpack
from tests.support.processes import ROOT
from tests.test_docs import run_examples


def pages_with_examples(release):
    """The README is always listed, so that a missing commit fails a test and does not hide it."""
    command = ["git", "grep", "--files-with-matches", "^```python", release, "--", "docs/*.md"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    return ["README.md", *(line.removeprefix(f"{release}:") for line in found)]


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("release", "page"),
    [(release, page) for release in RELEASES for page in pages_with_examples(release)],
)
@pytest.mark.any_database
def test_the_examples_of_a_release_still_run(release, page, tmp_path, monkeypatch, request):
    unpack(release, tmp_path / "release", page)
    run_examples(tmp_path / "release" / page, monkeypatch, request)
