"""The pages claim only what has happened, and lead to whatever needs a person."""

import html
import json
import re
import sys
from datetime import timedelta

import pytest

import queuety
from queuety.masking import MASK, masked
from queuety.models import Job
from queuety.reports import failures, overview, search, values
from tests.admin.pages import (
    JOBS,
    ROOT,
    WORKFLOWS,
    do,
    every_page,
    failed_workflow,
    fill_with,
    listed,
    page,
    register_worker,
    words,
)
from tests.admin.test_failed_hooks import command, problems
from tests.support import handlers, jobs, trail
from tests.support.driving import HOUR, PAST, claim, drain, flow, prune, state
from tests.support.handlers import count, explode, scripted

pytestmark = pytest.mark.django_db

OVERVIEW = f"{ROOT}overview/"


def section(client, url, name):
    """The text of the element with this id."""
    source = re.search(rf'<(\w+)[^>]* id="{name}".*?</\1>', client.get(url).text, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", source)).split())


def on_page(client, run, name):
    return section(client, f"{WORKFLOWS}{run}/change/", name)


# Compensations and deadlines


def test_each_compensation_is_shown_as_pending_failed_or_done(admin_client):
    built = flow().then(count, "reserve").compensate_with(count).then(count, "charge")
    built = built.compensate_with(handlers.explode_until_mended, max_attempts=1)
    run = built.wait_for_approval().compensate_on_failure().dispatch()
    drain()
    queuety.reject(run)

    def shown():
        text = page(admin_client, run)
        listed = json.loads(command("workflow", "status", run, "--json"))["compensations"]
        in_steps = re.findall(r"(\w+) ✓ completed compensation . (\w+)", text)
        assert sorted(in_steps) == sorted((each["step"], each["status"]) for each in listed)
        in_log = re.findall(
            r"compensation (pending|done|failed) (\w+)", on_page(admin_client, run, "queuety-log")
        )
        return (
            dict(in_steps),
            {step: status for status, step in in_log},
            "have been compensated" in text,
        )

    pending = {"reserve": "pending", "charge": "pending"}
    assert shown() == (pending, pending, False)
    drain()
    assert shown() == (stuck := pending | {"charge": "failed"}, stuck, False)
    assert "1 × ValueError: boom" in section(admin_client, OVERVIEW, "failed_compensations")
    assert problems().startswith("1 compensation has failed")
    [job] = listed(admin_client, JOBS, status="failed_compensation")
    do(admin_client, "job", "dismiss", job)
    assert problems() == ""
    trail.open_gate("mended")
    queuety.retry_job(job)
    drain()
    assert shown() == (done := dict.fromkeys(pending, "done"), done, True)


def test_the_first_box_says_how_late_it_was_and_whether_its_handler_ran(
    sim, admin_client, settings
):
    settings.TIME_ZONE = "Asia/Tokyo"
    sim.replace(count, lambda state: {"ran": sim.advance(minutes=75)})
    run = flow(count).on_deadline(handlers.alert).dispatch(deadline=HOUR)
    sim.drain()
    text = on_page(admin_client, run, "queuety-failure")
    for expected in (
        "It was due at 2030-01-01 10:00:00, and was failed ",
        "Its step finished 15 min after the deadline.",
        "Its deadline handler, alert, ran at 2030-01-01 10:",
    ):
        assert expected in text
    assert "UTC" not in page(admin_client, run) + command("log", "--workflow", run)
    assert "Its deadline handler, alert, ran" in command("workflow", "status", run)


def test_a_deadline_handler_that_is_missing_or_has_not_run_is_not_said_to_have_run(admin_client):
    built = flow().delay(days=1)
    runs = [
        each.dispatch(deadline=PAST)
        for each in (
            built,
            built.on_deadline(explode),
            built.on_deadline(explode, max_attempts=2, backoff=600),
        )
    ]
    queuety.check_deadlines()
    expected = (
        "It has no deadline handler",
        "explode, failed at",
        "has not finished. Attempt 2 is due",
    )
    for run, text in zip(runs, expected, strict=True):
        assert text in on_page(admin_client, run, "queuety-failure")


def test_a_long_history_keeps_its_traceback_and_failed_hooks_and_says_what_it_cuts(
    sim, admin_client
):
    built = flow().delay(120).then(count).repeat_while("count", "tests.admin.test_facts.is_early")
    built = built.then(explode, max_attempts=1).should_complete_within(1)
    run = built.on_overdue(handlers.alert_and_explode).dispatch()
    sim.advance(minutes=5)
    for _ in range(110):
        queuety.signal(run, "noise")
    assert "in explode" in on_page(admin_client, run, "queuety-failure")
    text = page(admin_client, run)
    for expected in (
        "in alert_and_explode",
        "delay ✓ completed",
        "in the latest 60 steps",
        "15 earlier events are not shown",
    ):
        assert expected in text


def is_early(state):
    return state["n"] < 40


# Fan-outs and children


@pytest.mark.parametrize(("allow_failures", "failed"), [(True, [17, 250, 433]), (False, [17])])
def test_failed_items_are_listed_and_those_never_run_are_counted_apart(
    sim, admin_client, allow_failures, failed
):
    items = [f"bad {n}" if n in (17, 250, 433) else n for n in range(500)]
    sim.replace(handlers.double, lambda state, item, index: int(item))
    built = flow().for_each("items", handlers.double, allow_failures=allow_failures, max_attempts=1)
    run = built.dispatch({"items": items})
    sim.drain()
    text = on_page(admin_client, run, "queuety-items")
    rows = re.findall(r'double #(\d+) (\d+) "bad \2" ValueError: invalid literal', text)
    assert [int(index) for _, index in rows] == failed
    assert sorted(listed(admin_client, JOBS, workflow=run, status="buried")) == [
        int(job) for job, _ in rows
    ]
    assert ("Another 482 never ran" in text) is not allow_failures
    assert f"{len(failed)} failed" in page(admin_client, run)
    assert Job.objects.filter(error_message__contains="invalid literal").count() == len(failed)
    assert '"bad 17"' in command("workflow", "status", run)


def test_an_item_that_awaits_a_retry_is_not_counted_as_no_failure(admin_client):
    run = flow().for_each("_items", explode_item).dispatch({"_items": ["hidden"]})
    drain()
    text = page(admin_client, run)
    assert ("0 of 1 jobs succeeded, 1 to be tried again" in text, "0 failed" in text) == (
        True,
        False,
    )
    Job.objects.update(status="buried")
    assert "hidden" not in on_page(admin_client, run, "queuety-items")


def explode_item(state, item, index):
    raise ValueError("boom")


def test_failed_children_are_listed_with_their_values(admin_client, script):
    script(lambda state: {"n": 1 // (state["item"] - 33)})
    built = flow().start_workflows("items", flow(scripted, max_attempts=1), "ids")
    run = built.dispatch({"items": list(range(10, 40)), "shared": 1})
    queuety.cancel_workflow((ids := state(run)["ids"])[0])
    drain()
    assert f'flow #{ids[23]} 23 {{"item": 33}} ZeroDivisionError' in on_page(
        admin_client, run, "queuety-failed-children"
    )
    assert "and 10 more 28 completed, 1 cancelled, 1 failed." in page(admin_client, run)
    assert listed(admin_client, parent=run, status="failed") == [ids[23]]


# The overview


def fail_with(script, messages):
    def fail(state):
        raise OSError(state["why"])

    script(fail)
    flow(scripted, max_attempts=1).dispatch_many({"why": why} for why in messages)
    drain()


def test_the_largest_causes_come_first_and_the_rest_are_counted_and_linked(admin_client, script):
    fail_with(script, [f"HTTP {code} from bank 7" for code in [401, 404, 500, 404] * 10])
    fail_with(script, [f"cause {letter}" for letter in "ghijklmnopqr"])
    text = section(admin_client, OVERVIEW, "failed_workflows")
    assert text.startswith("Failed workflows, by cause 40 × OSError: HTTP … from bank 7")
    assert "And 5 more causes , of 5 failures." in text
    assert (
        section(admin_client, f"{OVERVIEW}?all=failed_workflows", "failed_workflows").count("×")
        == 13
    )
    assert "And 5 more." in command("status")


def test_a_count_that_stopped_early_has_a_plus(admin_client, script, monkeypatch):
    monkeypatch.setattr(failures, "LATEST", 3)
    fail_with(script, ["same"] * 4)
    text = section(admin_client, OVERVIEW, "failed_workflows")
    assert ("3+ × OSError" in text, "Only the latest 3 were read" in text) == (True, True)
    assert " 3+ " in command("status")
    assert "Only the latest" in words(
        admin_client.get(WORKFLOWS, {"cause": failures.of_workflows()[0].key})
    )


def test_runs_near_their_deadline_are_counted_past_those_shown(admin_client):
    flow().delay(days=1).dispatch_many([{}] * (overview.LINES + 4), deadline=HOUR / 2)
    assert '?deadline=hour">And 4 more</a>' in admin_client.get(OVERVIEW).text


def test_an_unserved_queue_is_reported_at_once_and_stays_listed_when_it_is_idle(admin_client):
    register_worker(queues=["default"])
    jobs.echo.using(queue="mail").dispatch_many([{}] * 25)
    for url in (OVERVIEW, f"{ROOT}queue/"):
        assert "No live worker serves queue 'mail', where 25 jobs are ready." in words(
            admin_client.get(url)
        )
    drain()
    Job.objects.all().delete()
    text = words(admin_client.get(f"{ROOT}queue/"))
    assert ("mail 0" in text, "No live worker serves" in text) == (True, False)


# Jobs, limits and schedules


def test_a_held_job_names_its_limits_key_size_and_holders(admin_client):
    limited = jobs.log_in.using(concurrency=queuety.Concurrency(1, key=lambda user: f"of {user}"))
    by_secret = jobs.log_in.using(rate_limit=queuety.Rate(1, 90, key=lambda password: password))
    holder, held, _, hidden = (
        job.dispatch("ann", "hunter2") for job in [limited] * 2 + [by_secret] * 2
    )
    claim()
    text = words(admin_client.get(f"{JOBS}{held}/change/"))
    assert (
        f"its concurrency limit of 1 for the key 'of ann'. The limit is held by log_in #{holder}."
        in text
    )
    assert json.loads(command("job", "status", held, "--json"))["limit_held_by"] == [holder]
    text = words(admin_client.get(f"{JOBS}{hidden}/change/"))
    assert ("its rate limit of 1 in 1 min 30 s" in text, "hunter2" in text) == (True, False)


def test_arguments_are_named_without_importing_their_module(admin_client, tmp_path, monkeypatch):
    (tmp_path / "unloaded").mkdir()
    (tmp_path / "unloaded/__init__.py").write_text("raise SystemExit")
    (tmp_path / "unloaded/tasks.py").write_text("@job\ndef send(order, password): ...")
    monkeypatch.syspath_prepend(tmp_path)
    job = jobs.log_in.dispatch(1500, "hunter2")
    Job.objects.update(handler="unloaded.tasks.send")
    assert f'"order": 1500, "password": "{MASK}"' in words(admin_client.get(f"{JOBS}{job}/change/"))
    assert "unloaded" not in sys.modules


def test_schedules_show_clock_times_and_their_last_outcome(sim, admin_client, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    queuety.schedule("monthly", jobs.explode, every=timedelta(days=30))
    job = queuety.run_schedule("monthly")
    sim.drain()
    row = section(admin_client, url := f"{ROOT}schedule/", "queuety-schedules")
    assert "every 30 d 2030-01-31 09:00:00 in 30 d 2030-01-01 09:00:00 ✕ buried" in row
    assert "buried" in command("schedule", "list")
    sim.advance(days=2)
    prune()
    text = admin_client.get(url).text
    assert ("since deleted" in text, f"{JOBS}{job}/" in text) == (True, False)


# Searching


def test_whatever_the_lists_show_can_be_searched_for(admin_client, django_user_model):
    failed = failed_workflow()
    user = django_user_model.objects.create(pk=failed + 1, username="customer")
    order = queuety.workflow("fulfil_order").wait_for_approval(name="manager")
    same_id, about = order.dispatch(), order.dispatch(subject=user)
    for term, expected in {
        "fulfil_order": [about, same_id],
        "FULFIL": [about, same_id],
        f"fulfil_order #{same_id}": [same_id],
        f"flow #{same_id}": [],
        f"user {user.pk}": [about],
        f"{user.pk}": [about, same_id],
        "manager": [about, same_id],
        "waiting for signal": [about, same_id],
        "valueerror: boom": [failed],
        "%": [],
    }.items():
        assert listed(admin_client, q=term) == expected, term
    assert f"user {user.pk}" in words(admin_client.get(WORKFLOWS))
    job = jobs.echo.using(queue="mail").dispatch()
    step = Job.objects.get(status="buried").pk
    for term, expected in {
        f"echo #{job}": [job],
        f"explode #{job}": [],
        "ECHO": [job],
        "mail": [job],
        "boom": [step],
        "buried": [step],
        f"workflow #{failed}": [step, step - 1],
    }.items():
        assert listed(admin_client, JOBS, q=term) == expected, term
    assert f"{job}" in command("job", "list", "--search", f"echo #{job}")


def test_a_search_says_what_it_left_out_and_cannot_guess_at_a_masked_error(
    admin_client, script, monkeypatch
):
    fail_with(script, ["https://ann:hunter2@example.com"] * 3)
    assert listed(admin_client, q="ann:hunt") == listed(admin_client, JOBS, q="ann:hunt") == []
    monkeypatch.setattr(search, "MAX_FOUND", 2)
    assert "Only the newest 2 matches" in words(admin_client.get(WORKFLOWS, {"q": "example.com"}))


# What is hidden


@pytest.mark.parametrize(
    "value",
    [
        {"customer": [{"_ssn": "S3CRET"}]},
        {"headers": {"Cookie": "S3CRET", "X-Api-Key": "S3CRET", "clientSecret": "S3CRET"}},
        {"APIKEY": "S3CRET", "db_passwd": "S3CRET", "accesstoken": {"a": "S3CRET"}},
        [["Authorization", "S3CRET"], [b"set-cookie", b"S3CRET"]],
        [{"name": "Authorization", "value": "S3CRET"}],
        "postgres://ann:p@ssS3CRET@db/shop",
        "redis://:S3CRET@cache",
        "https://example.com/?page=2&key=S3CRET&next=https://ann:S3CRET@example.com",
        "Bearer S3CRET.S3CRET",
        "Host: example.com\nCookie: a=1; b=S3CRET",
        "host=db password='S3CRET S3CRET'",
        '{"user": {"password": "S3CRET", "_ssn": "S3CRET"}}',
        "x" * 5000 + " token=" + "S3CRET" * 200,
    ],
)
def test_credentials_are_hidden_in_any_shape(value):
    assert "S3CRET" not in values.show(value)


def test_ordinary_words_are_not_hidden():
    ordinary = dict.fromkeys(
        ["passengers", "capital", "author", "keyboard", "monkey", "secretary", "bypass", "api_url"],
        "a",
    )
    ordinary |= {"max_tokens": 5, "note": "Basic information: KeyError: 'x' at https://a.com:80/@b"}
    assert json.loads(values.show(ordinary)) == ordinary
    assert masked(line := "sorted(rows, key=len)") == line


def test_no_page_and_no_table_shows_a_credential(staff, admin_user, script):
    def fail(state):
        raise OSError(f"Cannot reach {state['dsn']}")

    script(fail)
    secrets = {"dsn": f"amqp://ann:{'S3CRET'.lower()}@broker", "customer": {"_ssn": "s3" + "cret"}}
    run = flow(scripted, max_attempts=1).on_failure(scripted).dispatch(secrets)
    job = jobs.echo.dispatch(secrets)
    drain()
    client = staff("view_workflow", "view_job", "view_queue", "view_schedule", "view_worker")
    text = "".join(client.get(url).text for url in every_page())
    verbs = f"status,log,workflow list,job list,workflow status {run},workflow timeline {run}"
    text += "".join(command(*verb.split()) for verb in f"{verbs},job status {job}".split(","))
    assert ("amqp://ann:" in text, "s3cret" in text) == (True, False)


@pytest.mark.parametrize("model", ["workflow", "job", "queue", "schedule", "worker"])
def test_no_link_leads_to_a_page_that_the_user_may_not_open(staff, admin_user, model):
    fill_with("plain", admin_user)
    queuety.run_schedule("plain")
    client, links = staff(f"view_{model}"), set()
    for url in every_page():
        if (response := client.get(url)).status_code == 200:
            links.update(re.findall(r'<a href="(/admin/\w+/\w+/[^"?]*)', response.text))
    assert links
    assert {url for url in links if client.get(url).status_code != 200} == set()
