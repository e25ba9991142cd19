"""Tenants on the command line."""

import pytest
from django.core.management import CommandError

import queuety
from queuety.builders import registry
from tests.support import handlers
from tests.support.driving import flow
from tests.test_cli import data, run


@pytest.fixture(autouse=True)
def _registered(db, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {"flow": flow(handlers.count)})


def dispatch(*flags):
    return int(run("workflow", "dispatch", "flow", "--idempotency-key", "order-7", *flags))


@pytest.mark.parametrize("noun", ["workflow", "job"])
def test_lists_and_statuses_show_the_tenant_only_where_there_is_one(noun):
    dispatch()
    [plain] = data(noun, "list")
    assert plain["tenant"] is None
    assert "Tenant" not in run(noun, "list") + run(noun, "status", plain["id"])
    dispatch("--tenant", "[red]acme")
    [line] = data(noun, "list", "--tenant", "[red]acme")
    assert line["tenant"] == "[red]acme"
    for shown in (run(noun, "list"), run(noun, "status", line["id"])):
        assert "Tenant" in shown
        assert "[red]acme" in shown
    assert data(noun, "list", "--tenant", "[red]ACME") == []
    with pytest.raises(CommandError, match="A tenant must not contain control characters"):
        run(noun, "list", "--tenant", "a\0")


def test_a_search_within_a_tenant_finds_only_that_tenants_key():
    first, _ = dispatch("--tenant", "acme"), dispatch("--tenant", "globex")
    [line] = data("workflow", "list", "--tenant", "acme", "--search", "order-7")
    assert line["id"] == first


def test_an_export_can_be_replayed_for_another_tenant(tmp_path):
    run("workflow", "export", dispatch("--tenant", "acme"), "--output", file := tmp_path / "export")
    copies = [run("workflow", "replay", file, *flags) for flags in ([], ["--tenant", "globex"])]
    assert [queuety.workflow_status(int(each)).tenant for each in copies] == ["acme", "globex"]
