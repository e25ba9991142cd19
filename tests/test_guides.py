"""The guides' examples that need a real worker, or that are not plain Python."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from types import ModuleType, SimpleNamespace

import pytest

import queuety
from tests.support import handlers
from tests.support.driving import flow, wait_until
from tests.support.processes import ROOT
from tests.test_docs import examples

pytestmark = pytest.mark.any_database

GUIDES = ROOT / "docs/how-to"

MANAGE_WITH_SENTRY = """
import json, os
from functools import partial
from django.core.management import execute_from_command_line

class ToFile(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            with open(os.environ["QUEUETY_TEST_FOLDER"] + "/sentry", "a") as file:
                file.write(json.dumps(event, default=str) + "\\n")

sentry_sdk.init = partial(sentry_sdk.init, transport=ToFile)
start_sentry("http://key@127.0.0.1/1")
execute_from_command_line()
"""


def test_sentry_gets_each_final_failure_with_its_tags_and_no_private_state(workers, tmp_path):
    script = tmp_path / "manage.py"
    script.write_text(examples(GUIDES / "sentry.md")[0] + MANAGE_WITH_SENTRY)
    with queuety.tenant("acme"):
        raises = flow(handlers.explode, max_attempts=2, backoff=0).dispatch({"_pin": "4711-pin"})
    hangs = flow(handlers.async_hang, max_attempts=1, timeout=0.2).dispatch()

    worker = workers.drain(script=script, env={"PYTHONPATH": str(ROOT)})

    assert "lack these threads" not in worker.output
    lines = (tmp_path / "sentry").read_text().splitlines()
    assert [line for line in lines if "4711-pin" in line] == []
    tags = sorted((json.loads(line)["tags"] for line in lines), key=lambda each: each["handler"])
    assert tags == [
        {"handler": "tests.support.handlers.async_hang", "workflow_id": str(hangs)},
        {"handler": "tests.support.handlers.explode", "workflow_id": str(raises), "tenant": "acme"},
    ]


def test_the_containers_probe_passes_only_while_the_health_file_is_fresh(workers, tmp_path):
    health_file = tmp_path / "healthy"
    manifest = (ROOT / "docs/deployment.md").read_text().replace("/tmp/healthy", str(health_file))
    command, probe = map(json.loads, re.findall(r"command: (\[.*\])", manifest))

    def passes():
        return subprocess.run(probe, capture_output=True).returncode == 0

    assert "shareProcessNamespace: true" in manifest  # So the worker is not the first process.
    assert not passes()
    worker = workers.command(*command[command.index("manage.py") + 1 :])
    wait_until(passes)
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    three_minutes_ago = time.time() - 180
    os.utime(health_file, (three_minutes_ago, three_minutes_ago))
    assert not passes()


def test_the_celery_task_and_its_changed_caller_both_reach_the_job(sim, monkeypatch, mailoutbox):
    guide, shop, jobs = GUIDES / "from-celery.md", ModuleType("shop"), ModuleType("shop.jobs")
    shop.jobs = jobs
    monkeypatch.setitem(sys.modules, "shop", shop)
    monkeypatch.setitem(sys.modules, "shop.jobs", jobs)
    exec(examples(guide)[0], vars(jobs))
    names = {"__name__": "shop.tasks", "order": SimpleNamespace(email="new@example.com")}
    for diff in examples(guide, "diff"):
        exec("\n".join(line[1:] for line in diff.splitlines() if line[:1] != "-"), names)
    names["send_receipt"].apply(["old@example.com"], throw=True)
    sim.drain()
    assert [mail.to for mail in mailoutbox] == [["new@example.com"], ["old@example.com"]]
