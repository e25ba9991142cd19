"""Django signals and webhooks."""

import logging
import os
import threading
from base64 import b64encode
from datetime import timedelta
from decimal import Decimal
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import urllib3
from django.core.checks import run_checks
from django.db import connection, transaction

import queuety
from queuety import signals
from queuety.models import Job, LogEvent, Workflow
from tests.support import handlers, jobs, trail
from tests.support.driving import all_rows, drain, flow, status, wait_until
from tests.support.receiver import SECRET, Receiver

late = queuety.workflow("late").delay(days=1).must_complete_within(0.2).on_deadline(handlers.alert)


@pytest.fixture
def heard():
    log, names = (
        [],
        {s: name for name, s in signals.OUTCOMES.items()} | {signals.job_started: "job.started"},
    )

    def receive(signal, sender, **data):
        log.append((names[signal], sender, data, len(connection.atomic_blocks)))
        raise RuntimeError("a broken receiver")

    for each in names:
        each.connect(receive)
    yield log
    for each in names:
        each.disconnect(receive)


def names(heard, prefix=""):
    return [name for name, *_ in heard if name.startswith(prefix)]


def test_a_jobs_signals_follow_its_attempts(sim, heard):
    job = jobs.flaky.dispatch()
    sim.advance(10)
    assert names(heard) == ["job.started", "job.failed"] * 2 + ["job.buried"]
    about = {"job_id": job, "handler": jobs.flaky.path, "workflow_id": None, "attempt": 2}
    assert heard[-1][1:3] == (Job, about | {"error_message": "ValueError: boom", "tenant": None})


def test_each_outcome_of_a_workflow_is_sent_once_and_a_receiver_harms_nothing(sim, heard):
    completed = flow(handlers.count, atomic=True).dispatch()
    queuety.cancel_workflow(queuety.workflow("w").wait_for_input().dispatch())
    missed = late.should_complete_within(0.1).dispatch()
    sim.advance(60)
    assert names(heard, "workflow") == [
        f"workflow.{name}"
        for name in ("cancelled", "completed", "overdue", "failed", "deadline_exceeded")
    ]
    about = {"workflow_id": missed, "name": "late", "error_message": "Deadline exceeded"}
    assert ("workflow.deadline_exceeded", Workflow, about | {"tenant": None}, 1) in heard
    assert (status(completed), trail.alerts()) == ("completed", [missed])


def test_a_signal_waits_for_the_callers_commit(transactional_db, heard):
    first, second = queuety.workflow("w").wait_for_input().dispatch_many([{}, {}])
    for run in (first, second):
        with transaction.atomic():
            queuety.submit_input(run)
            transaction.set_rollback(run == first)
            assert heard == []
    at_once = queuety.batch([]).dispatch()
    assert [(data["workflow_id"], depth) for _, _, data, depth in heard] == [
        (second, 0),
        (at_once, 0),
    ]


def test_an_atomic_steps_on_commit_callback_that_raises_fails_nothing(
    transactional_db, heard, script
):
    script(lambda state: transaction.on_commit(lambda: 1 / 0))
    run = flow(handlers.scripted, atomic=True).dispatch()
    drain()
    assert status(run) == "completed"
    assert names(heard) == ["job.started", "job.completed", "workflow.completed"]


def test_with_autocommit_off_a_worker_sends_the_signal(transactional_db, heard):
    run = queuety.workflow("w").wait_for_input().dispatch()
    transaction.set_autocommit(False)
    try:
        queuety.submit_input(run)
        assert connection.run_on_commit == []
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    drain()
    assert names(heard) == ["workflow.completed"]


@pytest.mark.any_database
def test_a_worker_sends_signals_and_a_receiver_that_hangs_delays_no_deadline(workers, tmp_path):
    (path := tmp_path / "signals").touch()
    workers.start_and_wait(env={"QUEUETY_TEST_SIGNALS": str(path)}, DEADLINE_CHECK_INTERVAL=0.1)
    queuety.workflow("w").delay(days=1).should_complete_within(0.01).dispatch()
    wait_until(lambda: "workflow.overdue" in path.read_text())
    run = late.dispatch()
    flow(handlers.count).dispatch()

    def sent():
        """Whether a check sees the late run before its deadline, and warns of it, is a race."""
        return sorted(name for name in path.read_text().split() if name != "workflow.at_risk")

    wait_until(lambda: trail.alerts() == [run] and len(sent()) >= 6)
    assert sent() == [
        *["job.completed"] * 2,
        *(f"workflow.{name}" for name in ("completed", "deadline_exceeded", "failed", "overdue")),
    ]


@pytest.fixture
def receiver():
    yield (receiver := Receiver())
    receiver.stop()


@pytest.fixture
def listen(receiver, settings, queuety_sim):
    def listen(**options):
        settings.QUEUETY = {"WEBHOOKS": [receiver.endpoint(**options)]}

    receiver.start()
    return listen


def delivery():
    return queuety.job_status(Job.objects.get(workflow=None).pk)


def test_a_webhook_is_signed_and_has_only_public_state(queuety_sim, listen, receiver):
    listen()
    run = flow(handlers.count).dispatch({"price": Decimal("1.50"), "_hidden": "hidden"})
    queuety_sim.drain()
    [(_, message)] = receiver.messages
    assert message == {
        "type": "workflow.completed",
        "timestamp": queuety_sim.now.isoformat(),
        "data": {
            "workflow_id": run,
            "name": "flow",
            "error_message": None,
            "tenant": None,
            "state": {"price": "1.50", "n": 1},
        },
    }
    assert ("secret-path" in repr(all_rows()), SECRET in repr(all_rows())) == (False, False)


def test_a_webhook_exists_exactly_if_its_event_commits(queuety_sim, listen, receiver):
    listen(events=["workflow.cancelled", "job.completed"])
    run = queuety.workflow("w").wait_for_input().dispatch({"large": "x" * 300_000})
    with transaction.atomic():
        queuety.cancel_workflow(run)
        transaction.set_rollback(True)
    assert queuety_sim.drain() == 0
    queuety.cancel_workflow(run)
    jobs.echo.dispatch()
    queuety_sim.drain()
    assert receiver.types() == ["workflow.cancelled", "job.completed"]
    assert receiver.messages[0][1]["data"]["state"] is None


def test_a_refusal_is_retried_under_one_id_and_no_redirect_is_followed(
    queuety_sim, listen, receiver
):
    listen()
    receiver.answers += [500, 307]
    flow(handlers.count).dispatch()
    queuety_sim.advance(minutes=2)
    assert (receiver.paths, len({id for id, _ in receiver.messages})) == (["/secret-path"] * 3, 1)
    assert (delivery().status, delivery().result) == ("completed", 204)


def test_a_receiver_that_is_gone_or_silent_is_named_by_its_host_alone(
    queuety_sim, listen, receiver
):
    listen(timeout=0.1)
    flow(handlers.count).dispatch()
    receiver.may_answer.clear()
    queuety_sim.drain()
    assert delivery().error_message == "DeliveryFailed: 127.0.0.1 was not reached: ReadTimeoutError"
    listen()
    receiver.answers += [410, 410]
    receiver.may_answer.set()
    queuety_sim.advance(days=1)
    assert (delivery().status, delivery().attempts) == ("buried", 2)
    assert "secret-path" not in repr(list(LogEvent.objects.values()))


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("answer", "header", "seconds"),
    [
        (429, "120", 120),
        (503, "{in_an_hour}", 3600),
        (429, "9" * 5000, 86_400),
        (429, "1", 5),
        (429, "soon", 5),
        (429, "Sun Nov  6 08:49:37 1994", 5),
    ],
    ids=["seconds", "date", "huge", "short", "unreadable", "past"],
)
def test_retry_after_lengthens_the_wait_up_to_a_day_and_uses_an_attempt(
    queuety_sim, listen, receiver, answer, header, seconds
):
    listen(max_attempts=2)
    queuety_sim.advance_to(start := queuety_sim.now.replace(microsecond=0) + timedelta(seconds=1))
    header = header.format(in_an_hour=format_datetime(start + timedelta(hours=1), usegmt=True))
    receiver.answers += [answer, answer]
    receiver.more_headers = f"Retry-After: {header}\r\n".encode()
    flow(handlers.count).dispatch()
    queuety_sim.drain()
    assert Job.objects.get(workflow=None).run_at == start + timedelta(seconds=seconds)
    queuety_sim.advance(seconds)
    assert (delivery().status, delivery().attempts) == ("buried", 2)


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("rest", "connections"),
    [
        pytest.param(b"content-length: 0\r\n\r\n", 1, id="none"),
        pytest.param(b"content-length: 2\r\n\r\nOK", 1, id="short"),
        pytest.param(b"transfer-encoding: chunked\r\n\r\n2\r\nOK\r\n0\r\n\r\n", 1, id="chunked"),
        pytest.param(b"content-encoding: gzip\r\ncontent-length: 2\r\n\r\nOK", 1, id="not gzip"),
        pytest.param(b"content-length: 5000\r\n\r\n" + b"x" * 5000, 3, id="long"),
        pytest.param(b"content-length: 9\r\n\r\nOK", 3, id="unfinished"),
        pytest.param(b"transfer-encoding: chunked\r\n\r\nOK\r\n", 3, id="malformed"),
        pytest.param(b"\r\nOK", 3, id="endless"),
    ],
)
def test_no_body_fails_a_delivery_and_a_short_one_keeps_the_connection(
    queuety_sim, listen, receiver, rest, connections
):
    listen()
    receiver.raw_answer = b"HTTP/1.1 200 OK\r\n" + rest
    flow(handlers.count).dispatch_many([{}] * 3)
    queuety_sim.drain()
    assert [job.status for job in Job.objects.filter(workflow=None)] == ["completed"] * 3
    assert len(set(receiver.client_ports)) == connections


@pytest.mark.any_database
def test_interim_responses_are_skipped_and_the_final_one_counts(queuety_sim, listen, receiver):
    listen()
    receiver.interim = (
        b"HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n"
    )
    receiver.answers += [500, 200]
    flow(handlers.count).dispatch()
    queuety_sim.drain()
    assert delivery().error_message == "DeliveryFailed: 127.0.0.1 answered 500"
    queuety_sim.advance(5)
    assert (delivery().status, delivery().result) == ("completed", 200)


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("userinfo", "sent"), [("me:p%40ss%2F%C3%A9@", "me:p@ss/é"), ("token@", "token:"), ("", None)]
)
def test_a_user_and_password_in_the_url_are_sent_as_basic_authentication(
    queuety_sim, listen, receiver, userinfo, sent
):
    listen(url=receiver.url.replace("//", f"//{userinfo}"))
    flow(handlers.count).dispatch()
    queuety_sim.drain()
    assert receiver.authorizations == [sent and f"Basic {b64encode(sent.encode()).decode()}"]


@pytest.mark.any_database
def test_no_log_has_a_webhooks_url_and_other_requests_are_still_logged(
    queuety_sim, listen, receiver, caplog
):
    listen(url=receiver.url.replace("//", "//me:hunter2@"))
    caplog.set_level(logging.DEBUG)
    receiver.answers += [500]
    receiver.more_headers = b"urllib3 warns of this malformed header\r\n"
    flow(handlers.count).dispatch()
    queuety_sim.advance(5)
    assert (delivery().status, "answered 500" in caplog.text) == ("completed", True)
    assert ("secret-path" in caplog.text, "hunter2" in caplog.text) == (False, False)
    urllib3.request("GET", receiver.url.replace("secret-path", "other-path"))
    assert "other-path" in caplog.text


@pytest.mark.parametrize(
    ("endpoint", "message"),
    [
        ({"url": "ftp://x", "secret": SECRET}, "starts with https://"),
        ({"url": "https://x"}, "needs a secret"),
        ({"url": "https://x", "secret": "hunter2"}, "24 random bytes"),
        ({"url": "https://x", "secret": SECRET, "events": ["done"]}, "events must list"),
        ({"url": "https://x", "secret": SECRET, "retries": 1}, "no option 'retries'"),
        ({"url": "https://me:hunter2/@x", "secret": SECRET}, "percent-encode"),
        ({"url": "https://[hunter2]", "secret": SECRET}, "no valid host"),
        ("https://x?hunter2", "a list of dicts"),
    ],
)
def test_a_bad_webhook_is_a_check_error_that_shows_no_secret(db, settings, endpoint, message):
    settings.QUEUETY = {"WEBHOOKS": [endpoint]}
    [error] = [each.msg for each in run_checks() if each.id == "queuety.E001"]
    assert (message in error, "hunter2" in error) == (True, False)


def test_a_missed_deadline_is_delivered_despite_an_outage_and_a_kill(workers, receiver):
    hooks = [receiver.endpoint(events=["workflow.deadline_exceeded"], backoff=0.2, max_attempts=99)]
    options = {"WEBHOOKS": hooks, "DEADLINE_CHECK_INTERVAL": 0.1, "WORKER_TIMEOUT": 2}
    doomed, first = workers.start(**options), late.dispatch()
    wait_until(LogEvent.objects.filter(event="attempt_failed").exists)
    doomed.kill()
    receiver.may_answer.clear()
    receiver.start()
    workers.start(**options)
    wait_until(lambda: receiver.messages)
    assert receiver.messages[0][1]["data"]["workflow_id"] == first

    others = late.dispatch_many([{}] * 10)  # While the receiver answers nothing.
    wait_until(lambda: set(others) <= set(trail.alerts()))
    quick = flow(handlers.count).dispatch()
    wait_until(lambda: status(quick) == "completed")
    assert len(receiver.messages) <= 2
    receiver.may_answer.set()
    wait_until(lambda: len({id for id, _ in receiver.messages}) == 11)


@pytest.fixture
def proxy():
    """A loopback proxy that refuses every request, and keeps its first line and its login."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append((self.command, self.path, self.headers["proxy-authorization"]))
            self.send_error(502)

        do_CONNECT = do_POST

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(address=f"127.0.0.1:{server.server_port}", asked=asked)
        server.shutdown()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_webhook_goes_through_the_environments_proxy_unless_its_host_is_exempt(
    queuety_sim, listen, receiver, proxy, monkeypatch, scheme
):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(f"{scheme.upper()}_PROXY", f"http://me:p%40ss@{proxy.address}")
    listen(url=(url := receiver.url.replace("http", scheme)))
    queuety.batch([]).dispatch()
    queuety_sim.drain()
    request = ("POST", url) if scheme == "http" else ("CONNECT", urlsplit(url).netloc)
    assert proxy.asked == [(*request, f"Basic {b64encode(b'me:p@ss').decode()}")]
    assert "p@ss" not in (error := delivery().error_message)
    assert ("answered 502" if scheme == "http" else "ProxyError") in error
    assert not receiver.messages

    monkeypatch.setenv("NO_PROXY", "example.com, 127.0.0.1")
    queuety_sim.advance(10)
    assert len(proxy.asked) == 1
    assert len(receiver.messages) == (scheme == "http")
