"""The admin and the command line, with more schedules than fit on a page."""

import re

import pytest
from django.core.management import CommandError, call_command
from django.utils.html import strip_tags

import queuety
from queuety.admin import schedules as page
from queuety.models import Job, Schedule
from tests.admin.pages import ROOT, Form, offered, words
from tests.deploys.checking import report, warnings
from tests.support.jobs import echo, explode

pytestmark = pytest.mark.django_db

URL = f"{ROOT}schedule/"


@pytest.fixture(autouse=True)
def _schedules(sim, monkeypatch):
    monkeypatch.setattr(page, "PAGE_SIZE", 3)
    queuety.schedule("zz", echo, "@daily")
    for n in range(6):
        queuety.set_schedule(f"n{n}", echo, "@daily")
    for tenant in ("<b>acme</b>", "other"):
        with queuety.tenant(tenant):
            queuety.set_schedule("report", explode, "@daily", timezone="Asia/Tokyo")


def names(response):
    table = response.text.partition("queuety-schedules")[2]
    return list(map(strip_tags, re.findall(r'<th scope="row">(.*?)</th>', table)))


def test_the_admin_pages_through_every_schedule_and_searches(admin_client):
    seen, query = [], "?"
    while query:
        seen += names(response := admin_client.get(URL + query))
        query = response.context["next_page"]
    assert seen == ["zz", *(f"n{n}" for n in range(6)), "report", "report"]
    assert names(admin_client.get(URL, {"q": "explode"})) == ["report", "report"]
    assert names(admin_client.get(URL, {"q": "n4"})) == ["n4"]
    for odd in ({"q": "%\0"}, {"tenant": "\0"}, {"p": "9" * 18}, {"stopped": 1}):
        assert "No schedule matches" in words(admin_client.get(URL, odd))


def test_the_admin_acts_on_the_schedule_of_the_tenant_that_it_shows(admin_client):
    assert offered(admin_client, f"{URL}?q=zz") == ["run", "pause"]
    for operation in ("run", "pause", "resume", "delete"):
        shown = admin_client.get(URL, {"tenant": "<b>acme</b>"})
        assert "<b>acme" not in shown.text
        with queuety.tenant("other"):  # As a project's web middleware would do.
            done = Form(shown, operation).post(admin_client)
        assert re.search(r"Schedule report \(<b>acme</b>\) was (?!not)", words(done))
    assert Job.objects.get().tenant == "<b>acme</b>"
    assert Schedule.objects.exclude(tenant="").values_list("tenant", "paused").get() == (
        "other",
        False,
    )


def test_the_command_line_limits_its_list_and_needs_the_tenant(capsys):
    assert [each["name"] for each in report("schedule", "list", "--limit", "2")] == ["zz", "n0"]
    assert "There are more" in capsys.readouterr().err
    with pytest.raises(CommandError, match="--tenant"):
        call_command("queuety", "schedule", "pause", "report")
    report("schedule", "pause", "report", "--tenant", "other")
    [line] = report("schedule", "list", "--tenant", "other")
    assert (line["is_paused"], line["timing"]) == (True, "0 0 * * * (Asia/Tokyo)")
    report("schedule", "delete", "report", "--tenant", "other")
    with pytest.raises(
        CommandError, match="'report', or set under that name for the tenant 'other'"
    ):
        call_command("queuety", "schedule", "delete", "report", "--tenant", "other")


def test_the_longest_name_and_tenant_fit_and_cause_no_warning():
    with queuety.tenant(longest := "\N{GRINNING FACE}" * 150):
        queuety.set_schedule(longest, echo, "@daily")
    assert Schedule.objects.get(tenant=longest).name == longest
    assert Schedule.check(databases=["default"]) == []


def test_many_stopped_schedules_are_counted_and_can_be_listed_and_resumed(sim):
    Schedule.objects.update(rules="{")
    sim.advance(days=1)
    assert (len(warnings()), "In all, 8 schedules" in warnings()[-1]) == (6, True)
    [line] = report("schedule", "list", "--stopped", "--tenant", "other")
    assert line["problem"].endswith("schedule resume report --tenant other")
    report("schedule", "resume", "report", "--tenant", "other")
    sim.advance(hours=15)
    assert Job.objects.filter(handler=explode.path).get().tenant == "other"
