"""The admin and the command line share each operation, and so its checks and its record."""

import json
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

import queuety
from example_project.catalogue.models import Product
from example_project.shop import workflows as shop
from example_project.shop.models import Order, Stock
from queuety import codec
from queuety.models import Job, LogEvent, Worker, Workflow
from queuety.reports.counting import has_tenants
from tests.admin import pages
from tests.admin.pages import JOBS, WORKFLOWS, do, in_bulk, page, said
from tests.support import handlers, jobs
from tests.support.driving import HOUR, PAST, drain, flow, status

pytestmark = [pytest.mark.django_db, pytest.mark.any_database]


def command(line):
    call_command("queuety", *line.split(), stdout=(out := StringIO()), stderr=out)
    return out.getvalue()


def test_commands_on_queues_schedules_and_workers_are_logged_once_and_can_be_repeated():
    queuety.schedule("nightly", jobs.echo, cron="0 2 * * *")
    with queuety.tenant("acme"):
        queuety.set_schedule("weekly", jobs.echo, "@weekly")
    pages.register_worker(7)
    for line in ("queue pause default", "schedule pause nightly", "worker restart 7"):
        assert ("was not" in command(line), "already" in command(line)) == (False, True)
    command("schedule delete weekly --tenant acme")
    restarting = Worker.objects.get(must_restart=True)
    assert [line["message"] for line in json.loads(command("log --json"))] == [
        f"{what} from the command line"
        for what in (
            "Queue default was paused",
            "Schedule nightly was paused",
            f"Worker {restarting} was asked to restart with the same code",
            "Schedule weekly (acme) was deleted",
        )
    ]


def test_more_time_never_gives_a_run_its_first_deadline():
    run = pages.failed_workflow()
    with pytest.raises(CommandError, match="it has no deadline"):
        command(f"workflow extend {run} 5s")
    command(f"workflow retry {run} --extend 5s")
    assert queuety.workflow_status(run).deadline_at is None


def test_a_command_forks_with_changes_by_place_and_reads_no_shown_state_back():
    payees = [{"name": name, "_iban": name * 2} for name in "abc"]
    run = flow().wait_for_input().dispatch({"payees": payees, "hosts": {"a.b": 1}, "n": 1})
    changes = '--remove payees[0] --remove payees[1] --set payees[2].name=d --set hosts["a.b"]=2'
    copy = Workflow.objects.get(pk=command(f'workflow fork {run} {changes} --state {{"n":2}}'))
    assert codec.decode(copy.whole_state) == {
        "payees": [{"name": "d", "_iban": "cc"}],
        "hosts": {"a.b": 2},
        "n": 2,
    }
    for wrong, complaint in [
        ('--state {"payees":[{"name":"b"}]}', "use --set"),
        ("--set n", "PLACE=VALUE"),
        ("--remove n", "must keep 'n'"),
    ]:
        with pytest.raises(CommandError, match=complaint):
            command(f"workflow fork {run} {wrong}")


def test_a_bulk_action_names_the_runs_that_will_not_go_on(sim, admin_client):
    asking = flow().wait_for_approval().then(handlers.count)
    late, _ = asking.dispatch(deadline=HOUR), asking.dispatch(deadline=9 * HOUR)
    sim.advance(hours=2)
    done, caveat = said(in_bulk(admin_client, "approve"))
    assert done == "2 workflows were approved."
    assert caveat.startswith(f"But for flow #{late}, its deadline has passed")


def test_an_action_after_which_the_run_fails_at_once_says_so(admin_client):
    run = flow().wait_for_approval().wait_for_workflow("missing").dispatch()
    assert (
        "was approved, but it has failed" in said(do(admin_client, "workflow", "approve", run))[0]
    )


def test_an_event_for_a_late_run_is_no_success(sim, admin_client):
    run = flow().wait_for_event("key").dispatch({"key": "opened"}, deadline=HOUR)
    sim.advance(hours=2)
    [message] = said(do(admin_client, "workflow", "publish", run, key="opened"))
    assert "but its deadline has passed" in message


def test_a_run_that_waits_for_a_workflow_in_its_state_is_asked_for_no_answer(admin_client):
    run = flow().wait_for_workflow("other").dispatch({"other": flow().wait_for_input().dispatch()})
    offers = pages.offered(admin_client, f"{WORKFLOWS}{run}/change/")
    assert offers == ["pause", "signal", "fork", "cancel"]


def test_a_bulk_retry_leaves_dismissed_hooks_alone(admin_client):
    flow().delay(days=1).on_deadline(handlers.explode).dispatch_many([{}, {}], deadline=PAST)
    queuety.check_deadlines()
    dismissed, failed = Job.objects.order_by("pk")
    command(f"job dismiss {dismissed.pk}")
    assert said(in_bulk(admin_client, "retry", url=JOBS)) == [
        f"Job {failed} was retried.",
        f"Skipped {dismissed}, because it was dismissed, so retry it alone.",
    ]


@pytest.mark.parametrize("options", [{}, {"result_key": "verdict"}])
def test_only_a_decision_that_was_a_rejection_is_shown_as_one(admin_client, options):
    approved, rejected = flow().wait_for_decision(**options).dispatch_many([{}, {}])
    queuety.approve(approved, {"outcome": "rejected"})
    queuety.reject(rejected)
    shown = ["✕ rejected" in page(admin_client, run) for run in (approved, rejected)]
    assert shown == [False, True]


def test_a_decision_is_known_by_what_was_done_and_not_by_its_notes_words(admin_client):
    run = flow().wait_for_approval().wait_for_input().dispatch()
    LogEvent.objects.create(
        workflow_id=run, event="operator_acted", message="Approved nothing", created_at=PAST
    )
    assert "Latest decision" not in page(admin_client, run)
    do(admin_client, "workflow", "signal", run, name="approval")
    assert "Latest decisionSignalled by admin" in page(admin_client, run)


def test_tenants_are_noticed_as_they_come_and_go(admin_client):
    waiting, seen = flow().wait_for_input(), []
    for tenant in (None, None, "acme", None, None):
        with queuety.tenant(tenant):
            waiting.dispatch_many([{}] * 3)
        seen.append('name="tenant"' in admin_client.get(WORKFLOWS).text)
    Workflow.objects.filter(tenant="acme").delete()
    assert [*seen, has_tenants(Workflow)] == [False, False, True, True, True, False]


def test_cancelling_a_rejected_order_does_not_mail_the_customer_again(mailoutbox):
    order = Order.objects.create(email="customer@example.com")
    product = Product.objects.create(sku="S", name="Thing", price=2000)
    Stock.objects.create(product=product, available=1)
    order.lines.create(product=product, quantity=1, price=2000)
    run = shop.place(order)
    for act in (queuety.reject, queuety.cancel_workflow):
        drain()
        act(run)
    drain()
    assert (status(run), [mail.to for mail in mailoutbox].count([order.email])) == ("cancelled", 1)
