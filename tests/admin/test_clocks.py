"""SLAs on the pages, on the command line and in the metrics."""

import json
import math
import random
import re
from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from prometheus_client import CollectorRegistry

import queuety
from queuety.admin.charts import ClockChart
from queuety.contrib.prometheus import QueuetyCollector
from queuety.models import LogEvent, Workflow
from queuety.reports import clocks
from queuety.reports.deadlines import DeadlineReport
from tests.admin import pages
from tests.support import slas
from tests.support.driving import HOUR, START, all_rows, drain, flow, prune

pytestmark = pytest.mark.django_db

DEADLINES = f"{pages.ROOT}deadlines/"
# Tests start at midnight before a Tuesday.
office = queuety.BusinessHours("UTC", {"mon-fri": "09:00-17:00"})
working = queuety.Sla("resolve", days=2, calendar=office)
waiting = flow().wait_for_signal("done")
timed = waiting.with_sla(slas.reply)


def command(*words):
    call_command("queuety", *map(str, words), stdout=(out := StringIO()), stderr=out)
    return out.getvalue()


def chart_of(run):
    return ClockChart(clocks.clocks_of(Workflow.objects.get(pk=run)).shown[0])


def goal_of(run, name="resolve"):
    return queuety.workflow_status(run).slas[name].goal


@pytest.mark.any_database
def test_a_bar_shows_the_pauses_the_closed_hours_and_the_due_time(sim, admin_client):
    run = waiting.with_sla(working).dispatch()
    sim.advance(hours=11)
    working.pause(run)
    sim.advance(hours=1)
    assert "resolve ‖ paused 14 h left 2 h of 16 h" in pages.page(admin_client, run)
    working.resume(run)
    sim.advance(hours=2)
    assert [bar.title.partition(" from")[0] for bar in chart_of(run).bars] == [
        *("Closed hours: 9 h", "Time used: 2 h", "Paused: 1 h", "Time used: 2 h", "Time left: 3 h"),
        *("Closed hours: 16 h", "Time left: 8 h", "Closed hours: 16 h", "Time left: 1 h"),
    ]
    assert "due Thu 2030-01-03 10:00" in pages.page(admin_client, run)
    sim.advance(days=3)
    text = pages.page(admin_client, run)
    assert "resolve ✕ missed 12 h over 28 h of 16 h, in working time" in text
    assert "Over the goal: 7 h from 2030-01-03 10:00" in text
    assert "may not show" not in text
    working.change(run, days=9, calendar=None)
    text = pages.page(admin_client, run)
    assert "resolve ✕ missed 1 d 4 h of 9 d" in text
    assert "The bar may not show all of its pauses and closed hours." in text


@pytest.mark.any_database
@pytest.mark.parametrize("seed", range(8))
def test_a_bar_has_no_gaps_and_draws_just_the_time_that_was_used(clock, seed):
    chance = random.Random(seed)
    run = waiting.with_sla(working).dispatch(run_at=chance.choice([None, START + 30 * HOUR]))
    for act in [
        *chance.choices(["pause", "resume", "change"], k=8),
        chance.choice(["meet", "cancel"]),
    ]:
        getattr(working, act)(run, **{"hours": chance.randint(8, 40)} if act == "change" else {})
        clock.tick(chance.choice([0, 1, 5, 20]) * HOUR)
        chart = chart_of(run)
        assert not chart.is_rough
        edges = [(float(bar.x[:-1]), float(bar.width[:-1])) for bar in chart.bars]
        for (x, width), (following, _) in zip(edges, [*edges[1:], (100, 0)], strict=False):
            assert x + width == pytest.approx(following, abs=0.51)


def test_a_clock_that_no_check_has_seen_is_due_and_not_yet_missed(clock, admin_client):
    run = timed.dispatch()
    clock.tick(5 * HOUR)
    assert "reply ! due 1 h over" in pages.page(admin_client, run)
    assert "! due 5 h of 4 h" in pages.words(admin_client.get(DEADLINES))


def test_a_long_conversation_shows_its_open_clocks_first(sim, admin_client):
    run = waiting.with_sla(working).dispatch()
    for _ in range(clocks.DRAWN + 2):
        slas.reply.start(run)
        slas.reply.meet(run)
    text = pages.page(admin_client, run)
    assert re.search("SLAs resolve ▸ running .*? reply ✓ met .*? Earlier clocks reply", text)
    assert "3 earlier clocks are not shown." in text
    assert re.search(r"resolve +running +0 min +16 h", command("workflow", "status", run))
    found = json.loads(command("workflow", "status", run, "--json"))
    assert (found["clocks"][0]["goal"], found["more"]["clocks"]) == (16 * 3600, 3)


def test_an_operator_changes_a_goal_with_a_reason(sim, admin_client, staff):
    run, url = waiting.with_sla(working).dispatch(), f"{pages.WORKFLOWS}%s/change/"
    slas.reply.start(run), slas.reply.meet(run)
    sim.advance(hours=12)
    assert "goal" not in pages.offered(admin_client, url % waiting.dispatch())
    assert "goal" not in pages.offered(staff("view_workflow"), url % run)
    form = pages.form_on(client := staff("view_workflow", "extend_workflow"), "goal", run)
    assert form.choices == ["resolve"]
    for goal, reason, message in ("4h", " ", "is required"), ("4", "x", "Give its unit"):
        assert message in form.post(client, sla="resolve", goal=goal, reason=reason).text
    done = form.post(client, sla="resolve", goal="3 Days 1h", reason="It needs a part")
    assert pages.said(done) == [f"Workflow flow #{run} was given a new goal."]
    assert goal_of(run) == 25 * HOUR
    assert "resolve: 16 h to 25 h" in pages.words(done)
    assert "Given a new goal by staff: It needs a part" in pages.words(done)
    said = command("workflow", "goal", run, "resolve", "2h", "--reason", "Urgent")
    assert "But the SLA has been missed, and a miss is final." in said
    assert LogEvent.objects.last().message == "Given a new goal from the command line: Urgent"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("reply", "1h", "Why"), "it has no open clock for the SLA 'reply'"),
        (("resolve", "0h", "Why"), "must be more than zero"),
        (("resolve", "soon", "Why"), "Give its unit"),
        (("resolve", "99999d", "Why"), "100 years"),
        (("resolve", "1h", " "), "no reason was given"),
    ],
)
def test_a_goal_that_is_refused_changes_nothing(arguments, message):
    run = waiting.with_sla(working).dispatch()
    slas.reply.start(run), slas.reply.meet(run)
    before = all_rows()
    with pytest.raises(CommandError, match=message):
        command("workflow", "goal", run, *arguments[:2], "--reason", arguments[2])
    assert all_rows() == before


def test_a_goal_waits_for_a_function_that_is_behind_and_says_so(clock):
    run = slas.ticket.dispatch()
    clock.tick(6 * HOUR)
    said = command("workflow", "goal", run, "resolve", "20h", "--reason", "Why")
    assert "But it is shown only once the run has caught up." in said
    drain()
    assert "6 h of 20 h" in [each.usage for each in clocks.clocks_of(Workflow.objects.get())]


@pytest.fixture
def desk(sim):
    """Returns the open runs of each tenant: one that is late and has missed, and a new one."""

    def start(tenant):
        with queuety.tenant(tenant):
            return timed.dispatch(deadline=4 * HOUR)

    late = {tenant: start(tenant) for tenant in ("acme", "Acme", None)}
    for tenant, hours in ("acme", 1), ("acme", 1), ("acme", 5), ("Acme", 2), (None, 3):
        run = start(tenant)
        sim.advance(hours=hours)
        queuety.extend_deadline(run, 9 * HOUR)
        queuety.signal(run, "done")
        sim.drain()
    new = {tenant: (sim.advance(minutes=2), start(tenant))[1] for tenant in late}
    return {tenant: (late[tenant], new[tenant]) for tenant in late}


@pytest.mark.parametrize(
    ("tenant", "met", "missed", "median", "p95"),
    [("acme", 2, 2, 1, 5), ("Acme", 1, 1, 2, 2), (None, 4, 4, 2, 5)],
)
def test_the_report_is_for_one_tenant_or_all(desk, admin_client, tenant, met, missed, median, p95):
    late, new = map(list, zip(*([desk[tenant]] if tenant else desk.values()), strict=True))
    found = json.loads(command("deadlines", "report", "--json", "--tenant", tenant or ""))
    [sla], [workflow] = found["slas"], found["workflows"]
    assert [sla[key] for key in ("met", "missed", "median", "p95")] == [
        *(met, missed, median * 3600, p95 * 3600)
    ]
    assert sum(each["missed"] for each in sla["trend"]) == missed
    assert workflow["met"] + workflow["missed"] == met + missed
    assert [each["id"] for each in found["past_their_deadline"]] == late
    assert [each["workflow_id"] for each in found["nearest_clocks"]] == new
    assert sorted(each["workflow_id"] for each in found["missed_clocks"]) == late
    text = pages.words(admin_client.get(DEADLINES, {"tenant": f"{tenant or ''} "}))
    assert f"SLA reply 50% met their goal: {met} did, and {missed} did not." in text
    assert f"{median} h median time used {p95} h 95th percentile" in text
    assert re.findall(r"reply of flow #(\d+)", text)[: len(new)] == list(map(str, new))


def test_retention_changes_neither_the_figures_nor_the_metrics(sim, desk):
    before = DeadlineReport("month", "acme").slas
    assert "Median time used  1 h" in command("deadlines", "report", "--tenant", "acme")
    prune({"completed": timedelta(seconds=1)})
    assert not Workflow.objects.filter(status="completed")
    assert DeadlineReport("month", "acme").slas == before
    (registry := CollectorRegistry()).register(QueuetyCollector())
    labels = ({"sla": "reply", "outcome": each} for each in ("met", "missed"))
    assert [registry.get_sample_value("queuety_slas_total", each) for each in labels] == [4, 4]


@pytest.mark.any_database
def test_the_percentiles_are_within_a_fifth_of_the_true_ones(clock):
    chance = random.Random(3)
    times = sorted(timedelta(seconds=round(chance.lognormvariate(8, 1.5))) for _ in range(60))
    for run, took, before in zip(
        timed.dispatch_many([{}] * 60), times, [0 * HOUR, *times], strict=False
    ):
        clock.tick(took - before)
        slas.reply.meet(run)
    queuety.check_deadlines()
    [record] = DeadlineReport().slas
    for found, share in (record.median, 0.5), (record.p95, 0.95):
        assert found / times[math.ceil(share * 60) - 1] == pytest.approx(1, abs=0.2)
    assert record.missed == sum(each > 4 * HOUR for each in times) > 0


def test_a_tenant_s_runs_at_risk_are_its_own(sim):
    with queuety.tenant("acme"):
        run = waiting.dispatch(deadline=HOUR)
    waiting.dispatch(deadline=HOUR)
    Workflow.objects.update(risk="at_risk")
    found = DeadlineReport(tenant="acme").at_risk
    assert ([each.pk for each, _ in found], found.total) == ([run], 1)


def test_the_tenant_field_needs_tenants_and_explains_a_bad_name(admin_client):
    timed.dispatch()
    assert 'name="tenant"' not in admin_client.get(DEADLINES).text
    with queuety.tenant("acme"):
        timed.dispatch()
    assert 'name="tenant"' in admin_client.get(DEADLINES).text
    assert "control characters" in pages.words(admin_client.get(DEADLINES, {"tenant": "a\0b"}))
    with pytest.raises(CommandError, match="at most"):
        command("deadlines", "report", "--tenant", "a" * 999)


def test_the_pages_take_a_fixed_number_of_queries(sim, desk, admin_client):
    def queries(url):
        admin_client.get(url)
        with CaptureQueriesContext(connection) as captured:
            admin_client.get(url)
        return [each["sql"] for each in captured]

    run = desk["acme"][1]
    urls = [DEADLINES, f"{DEADLINES}?tenant=acme", f"{pages.WORKFLOWS}{run}/change/"]
    assert [len(queries(url)) for url in urls] == [17, 16, 24]
    for n in range(clocks.DRAWN + 1):
        sla = queuety.Sla(f"sla {n}", hours=1)
        sla.start(run), sla.meet(run), sla.start(run)
    sim.advance(minutes=2)
    # Each list that is now too long is counted.
    assert [len(queries(url)) for url in urls] == [18, 17, 25]
    plain = queries(f"{pages.WORKFLOWS}{waiting.dispatch()}/change/")
    assert not any("slaclock" in sql for sql in plain)
