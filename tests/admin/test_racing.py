"""Two operators who act on one row at the same moment get one effect, and a true message each."""

import re
from concurrent.futures import ThreadPoolExecutor
from io import StringIO
from threading import Barrier
from time import sleep

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.test import Client

import queuety
from queuety.builders import registry
from queuety.models import AuditRecord, LogEvent
from tests.admin import pages
from tests.support import jobs
from tests.support.driving import HOUR, drain, flow
from tests.support.handlers import count

pytestmark = pytest.mark.django_db(transaction=True)

asking = flow(count).wait_for_approval().wait_for_approval(name="second")
ROUNDS = 2


def waiting(n):
    run = asking.dispatch(deadline=HOUR)
    drain()
    return run


def paused(n):
    queuety.pause_workflow(run := waiting(n))
    return run


def buried(n):
    job = jobs.explode.dispatch()
    drain()
    return job


def scheduled(n):
    queuety.set_schedule(name := f"report{n}", jobs.echo, "@yearly")
    return name


def declared(n):
    queuety.schedule(name := f"nightly{n}", jobs.echo, cron="@yearly")
    return name


def queue(n):
    jobs.echo.using(queue=f"mail{n}").dispatch()
    return f"mail{n}"


def worker(n):
    pages.register_worker(n + 1)
    return n + 1


#: How to make the row, the form of the first operator, and the form or command of the second.
RACES = [
    (waiting, "workflow approve", "approve", {}),
    (waiting, "workflow approve", "reject", {}),
    (waiting, "workflow approve", None, {}),
    (waiting, "workflow extend", "extend", {"more": "1h"}),
    (waiting, "workflow rewind", "rewind", {"step": "count"}),
    (waiting, "workflow signal", "signal", {"name": "note"}),
    (waiting, "workflow pause", None, {}),
    (waiting, "workflow cancel", None, {}),
    (waiting, "workflow upgrade", None, {}),
    (paused, "workflow resume", None, {}),
    (lambda n: pages.failed_workflow(), "workflow retry", None, {}),
    (buried, "job retry", None, {}),
    (lambda n: jobs.echo.dispatch(), "job cancel", None, {}),
    (queue, "queue pause", None, {}),
    (declared, "schedule pause", None, {}),
    (scheduled, "schedule delete", None, {}),
    (worker, "worker restart", None, {}),
]


def poster(client, model, verb, key, fields):
    data = {"selection": pages.selection_of(model, key), **fields}

    def post():
        response = client.post(f"{pages.ROOT}{model}/do/{verb}/", data)
        client.cookies.pop("messages")
        return str(list(response.wsgi_request._messages)[-1])

    return post


def commander(*words):
    def command():
        try:
            call_command("queuety", *map(str, words), stdout=(out := StringIO()), stderr=out)
        except CommandError as error:
            return str(error)
        return out.getvalue()

    return command


def at_once(sides, later):
    """Run both sides together. One starts a moment later, so that each gets to win."""
    barrier = Barrier(2)

    def run(index):
        try:
            connection.ensure_connection()
            barrier.wait()
            sleep(later[index])
            return sides[index]()
        finally:
            connection.close()

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run, (0, 1)))


def test_two_operators_get_one_effect_and_a_true_message_each(admin_user, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {"flow": asking.then(count, "last")})
    clients, winners, lead = [Client(), Client()], set(), 0.0
    for client in clients:
        client.force_login(admin_user)
    acts = LogEvent.objects.filter(event="operator_acted")
    for n, (make, action, other, fields) in enumerate(RACES * ROUNDS):
        is_on_work = action.startswith(("workflow", "job"))
        notes = acts if is_on_work else AuditRecord.objects.order_by("pk")
        (model, verb), key, before = action.split(), make(n), notes.count()
        first = poster(clients[0], model, verb, key, fields)
        if other:
            second = poster(clients[1], model, other, key, fields)
        else:
            second = commander(model, verb, key)
        said = at_once([first, second], [0, 0] if other else [max(lead, 0), max(-lead, 0)])
        refused = [bool(re.search("was not .*, because|^No schedule", text)) for text in said]
        assert (sorted(refused), notes.count()) == ([False, True], before + 1), (action, said)
        if not other:
            assert notes.last().message.endswith("command line" if refused[0] else "by admin")
            lead += -0.004 if refused[0] else 0.004  # It closes in on the instant where they meet.
            winners.add(refused[0])
    assert winners == {False, True}
