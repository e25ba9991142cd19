"""The statements that run all the time read an index, however full the tables are."""

import re
from datetime import UTC, datetime, timedelta
from io import StringIO
from unittest.mock import ANY

import pytest
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import CharField, F
from django.db.models.functions import Cast
from django.test.utils import CaptureQueriesContext

import queuety
from queuety.control.erasure import erasure_of
from queuety.db import database, jobs, queues, slots, workers
from queuety.db.backends.base import Lock
from queuety.db.lines import URGENT, Head, Lines, newly_urgent
from queuety.db.tables import JOBS
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.models import Job, Workflow
from queuety.statuses import UNRANKED, Lane
from tests.support.driving import drain, flow, is_mysql, only_on, turn
from tests.support.handlers import nothing

SCANS = {
    "sqlite": r"SCAN queuety_(workflow|job)\b|TEMP B-TREE FOR ORDER BY",
    "postgresql": r"Seq Scan on queuety_(workflow|job)\b|Sort  \(cost=\S+ rows=\d{3}",
    "mysql": r"queuety_(workflow|job) (None )?(ALL|index) |filesort",
}


@pytest.fixture
def full_tables(transactional_db):
    built = flow(nothing).must_complete_within(days=1).should_complete_within(hours=1)
    runs = built.dispatch_many([{}] * 8000)
    Job.objects.filter(workflow__lte=runs[2000]).update(status="completed", ready=None)
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    Job.objects.filter(workflow__gt=runs[6000]).update(ready=None, wake_at=tomorrow, priority=9)
    analyze()


def analyze():
    with connection.cursor() as cursor:
        for model in (Job, Workflow):
            cursor.execute(
                f"ANALYZE {'TABLE' * (connection.vendor == 'mysql')} {model._meta.db_table}"
            )


def plan_of(sql, params=None, *, analyze=False):
    sql = re.sub("^SET STATEMENT .*? FOR ", "", sql)  # MariaDB's long statements begin so.
    *settings, sql = sql.split(";")
    explain = connection.ops.explain_query_prefix() + " ANALYZE" * analyze
    with transaction.atomic(), connection.cursor() as cursor:
        for setting in settings:
            cursor.execute(setting)
        cursor.execute(f"{'EXPLAIN FORMAT=TRADITIONAL' if is_mysql() else explain} {sql}", params)
        return "\n".join(" ".join(map(str, row)) for row in cursor.fetchall())


def test_a_check_with_nothing_due_is_one_indexed_query_and_is_recorded(full_tables):
    with CaptureQueriesContext(connection) as queries:
        assert queuety.check_deadlines() == 0
    [query, note] = queries
    assert note["sql"].startswith("INSERT INTO queuety_tally")
    plan = plan_of(query["sql"])
    assert "queuety_workflow_deadline" in plan
    assert not re.search(SCANS[connection.vendor], plan), plan


@only_on("postgresql")
def test_a_check_reads_no_backlog_that_came_after_the_last_analysis(transactional_db):
    built = flow(nothing).must_complete_within(days=1)
    built.dispatch_many([{}] * 50)
    drain()
    analyze()
    built.dispatch_many([{}] * 3000)
    built.dispatch(deadline=timedelta(microseconds=1))
    with CaptureQueriesContext(connection) as queries:
        assert queuety.check_deadlines() == 1
    plan = plan_of(next(each["sql"] for each in queries if "UNION ALL" in each["sql"]))
    assert "queuety_workflow_overdue" in plan
    assert "Seq Scan" not in plan


def test_polling_claiming_and_recovery_neither_scan_nor_sort(full_tables):
    db = database()
    with CaptureQueriesContext(connection) as queries:
        assert jobs.poll(db, Lane.SHARED, None).heads == {"default": Head(0, ANY)}
        assert jobs.poll(db, Lane.SHARED, ["other"]).heads == {}
        lines = Lines.of_lane(Lane.SHARED)
        assert len(first := lines.first(db, "default", 100, Lock.NONE)) == 100
        assert lines.first(db, "default", 100, Lock.NONE, [first[0].id], (0, "")) == []
        assert not jobs.anything_left(db, ["other"], datetime.now(UTC))
        assert workers.gone_with_jobs(db) == []
    for query in queries:
        plan = plan_of(query["sql"])
        assert not re.search(SCANS[connection.vendor], plan), (query["sql"], plan)


@only_on("mysql")
def test_finding_the_queues_and_their_heads_reads_a_few_entries_of_any_backlog(full_tables):
    def entries_read():
        return sum(int(n) for _, n in db.fetch("SHOW STATUS LIKE 'Handler_read_%'"))

    db = database()
    before = entries_read()
    if is_mysql():  # MariaDB reads every entry for this, and so a poll avoids it if it can.
        assert queues.names_with_jobs_ready(db) == ["default"]
    assert jobs.poll(db, Lane.SHARED, None).heads == {"default": Head(0, ANY)}
    assert entries_read() - before < 100


def test_urgent_jobs_are_found_by_an_index_that_has_no_others(full_tables):
    db, ready = database(), Job.objects.filter(ready=True)
    ids = sorted(ready.values_list("id", flat=True))
    ready.update(tenant=Cast("id", CharField()), rank_at=F("run_at"))
    ready.filter(pk__gt=ids[2000]).update(ready=None, gate=7)
    Job.objects.filter(pk__in=ids[::2]).update(tenant="z", rank_at=UNRANKED)
    db.save(JOBS, db.get(JOBS, ids[::2]))
    analyze()
    for lines, line in [(Lines.of_lane(Lane.SHARED), "default"), (slots.GATES, 7)]:
        with CaptureQueriesContext(connection) as queries:
            assert lines.urgency(db, line, 0, datetime.now(UTC)).in_line
            found = lines.urgent(db, line, 0, "z", ids[:1], 5, Lock.NONE)
            assert [job.tenant for job in found] == ["z"] * 5
            newly_urgent(db, datetime.now(UTC), 250)
        assert len(queries) == 4
        for query in queries:
            plan = plan_of(query["sql"])
            assert URGENT in plan
            assert not re.search(SCANS[connection.vendor], plan), (query["sql"], plan)


@pytest.mark.django_db
def test_a_turn_takes_as_many_statements_for_200_jobs_as_for_2():
    def statements(size):
        flow(nothing, nothing, queue=str(size)).dispatch_many([{}] * size)
        with CaptureQueriesContext(connection) as queries:
            first = turn([], size, queue=str(size))
            done = [Outcome(claim.job, Ending.SUCCEEDED) for claim in first]
            assert len(turn(done, size, queue=str(size))) == size
        return sum("SAVEPOINT" not in query["sql"] for query in queries)

    round_trips = 8 if database().DEFERS_WRITES else 10 + is_mysql()  # It has no RETURNING.
    assert statements(200) == statements(2) == round_trips


def test_a_tenants_rows_are_listed_and_erased_by_an_index(full_tables, admin_client):
    for model in (Job, Workflow):
        model.objects.filter(pk__lt=model.objects.earliest("pk").pk + 5).update(tenant="acme")
    analyze()
    sent = []

    def note(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        sent.append((sql, params))
        return result

    with connection.execute_wrapper(note):
        for noun in ("job", "workflow"):
            for query in ("", "tenant=acme"):
                assert admin_client.get(f"/admin/queuety/{noun}/?{query}").status_code == 200
            call_command("queuety", noun, "list", "--tenant", "acme", stdout=StringIO())
        assert erasure_of(None, "acme").count()["workflows"] == 5
    by_tenant = [each for each in sent if re.search(r"WHERE.*_(job|workflow).\..tenant", each[0])]
    assert len(by_tenant) >= 6
    for sql, params in by_tenant:
        assert re.search("queuety_(job|workflow)_tenant", plan := plan_of(sql, params)), (sql, plan)
