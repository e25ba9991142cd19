import os
import subprocess
import sys

import pytest
from django.core import checks
from django.core.management import CommandError, call_command
from django.db import connection

import queuety
from queuety import conf
from queuety.db import database
from tests.support.driving import only_on
from tests.support.processes import ROOT


def messages():
    return {message.id: f"{message.msg} {message.hint}" for message in checks.run_checks()}


def test_workflows_can_be_defined_before_django_is_set_up():
    program = (
        "from queuety import *\n"
        "workflow('w').then('app.steps.first').delay(5).must_complete_within(hours=1)"
    )
    env = {key: value for key, value in os.environ.items() if key != "DJANGO_SETTINGS_MODULE"}
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env).returncode == 0


def test_every_public_error_is_a_queuety_error():
    public = [getattr(queuety, name) for name in queuety.__all__]
    errors = [each for each in public if isinstance(each, type) and issubclass(each, Exception)]
    assert len(errors) > 5
    assert all(issubclass(error, queuety.QueuetyError) for error in errors)


def test_no_setting_is_required(settings):
    del settings.QUEUETY
    assert messages() == {}
    assert conf.settings().deadline_check_interval == 60


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ([], "must be a dict"),
        ({"DEADLINE_CHECK_INTERVALL": 5}, "Did you mean DEADLINE_CHECK_INTERVAL?"),
        ({"worker_timeout": 5}, "Did you mean WORKER_TIMEOUT?"),
        ({"DEADLINE_CHECK_INTERVAL": 0}, "a number of seconds"),
        ({"DEADLINE_CHECK_INTERVAL": "60"}, "a number of seconds"),
        ({"DEADLINE_CHECK_INTERVAL": float("nan")}, "a number of seconds"),
        ({"WORKER_TIMEOUT": True}, "a number of seconds"),
        ({"MAX_STATE_BYTES": -1}, "a number of bytes"),
        ({"RENAMED": {"a.b": print}}, "dotted paths"),
    ],
)
def test_a_bad_setting_is_a_check_error(settings, given, said):
    settings.QUEUETY = given
    assert said in messages()["queuety.E001"]


@only_on("sqlite")
def test_a_check_names_a_transaction_mode_that_fails_beside_a_worker(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", {"transaction_mode": "DEFERRED"})
    assert 'Remove its "transaction_mode"' in messages()["queuety.W002"]


@pytest.mark.django_db
def test_no_migration_is_missing():
    call_command("makemigrations", "queuety", "catalogue", "shop", check=True, dry_run=True)


def test_it_migrates_back_and_forth_with_warnings_as_errors(workers):
    for arguments in (["migrate", "queuety", "zero"], ["migrate", "queuety"]):
        migration = workers.command(*arguments, env={"PYTHONWARNINGS": "error"})
        assert migration.wait(150) == 0  # MySQL syncs its dictionary at each change of a table.
        assert "WARNING" not in migration.output
    check = workers.command("check", "--database", "default", "--fail-level", "WARNING")
    assert check.wait() == 0
    assert "queuety_job" in connection.introspection.table_names()


@pytest.mark.django_db
def test_a_database_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(type(database()), "OLDEST_VERSION", (99, 1))
    with pytest.raises(CommandError, match=r"99\.1 or later"):
        call_command("queuety_work", "--once")
