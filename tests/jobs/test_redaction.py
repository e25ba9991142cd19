"""No secret that a handler was given is stored or logged with its error."""

import json
import logging
import random
import string

import pytest

import queuety
from queuety import durable
from queuety.masking import MASK, masked
from queuety.models import Job, LogEvent, Workflow
from tests.support import functions, handlers, jobs
from tests.support.driving import drain, flow

pytestmark = [pytest.mark.django_db, pytest.mark.any_database]


def everything_said(caplog):
    rows = [
        *LogEvent.objects.values_list("message", "traceback"),
        *Job.objects.values_list("error_message"),
        *Workflow.objects.values_list("error_message"),
    ]
    errors = (record.exc_info[1] for record in caplog.records if record.exc_info)
    return " ".join(
        [caplog.text, *map(repr, errors), *(text or "" for row in rows for text in row)]
    )


class Own(Exception):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def __str__(self):
        return f"own {self.value}"


def with_cause(value):
    error = ValueError("outer")
    error.__cause__ = OSError(2, "missing", value)
    return error


def with_note(value):
    (error := ValueError("noted")).add_note(value)
    return error


WAYS = [
    lambda value: RuntimeError(f"could not bill {value}"),
    lambda value: RuntimeError(f"{[value]}"),
    lambda value: RuntimeError(json.dumps(value)),
    lambda value: RuntimeError("x" * 970 + value + "x" * 200_000),
    lambda value: ExceptionGroup(value, [queuety.Fail(value), KeyError(value)]),
    KeyError,
    Own,
    with_cause,
    with_note,
]
PLACES = [
    lambda value: {"_card": {"number": value}},
    lambda value: {"payees": [{"name": "Ann", "_iban": [value]}]},
    lambda value: {"customer": {"apiKey": value}},
]


def test_a_hidden_value_is_removed_however_an_error_spells_it(script, caplog):
    chance, alphabet = random.Random(3), string.ascii_letters + "\"'\\\n é$.*{"
    secrets = [f"zq{''.join(chance.choices(alphabet, k=9))}qz" for _ in WAYS * len(PLACES)]

    @script
    def fail(state):
        raise WAYS[state["n"] % len(WAYS)](secrets[state["n"]])

    flow(handlers.scripted, max_attempts=1).dispatch_many(
        PLACES[n // len(WAYS)](secret) | {"n": n} for n, secret in enumerate(secrets)
    )
    drain()
    said = everything_said(caplog)
    assert Workflow.objects.filter(status="failed").count() == len(secrets)
    assert ("zq" in said, "qz" in said, f"RuntimeError: could not bill {MASK}" in said) == (
        False,
        False,
        True,
    )


@queuety.job(max_attempts=1)
def sign_in(user, password, _pin):
    raise PermissionError(f"{user} may not use {password} or {_pin} on port 81234")


def test_a_jobs_arguments_are_removed_by_their_names_and_the_rest_is_kept(caplog):
    job = sign_in.dispatch("ann", "hunter2", _pin=1234)
    drain()
    expected = f"PermissionError: ann may not use {MASK} or {MASK} on port 81234"
    assert queuety.job_status(job).error_message == expected
    assert LogEvent.objects.get(event="attempt_failed").error_type == "builtins.PermissionError"
    assert ("hunter2" in everything_said(caplog), "in sign_in" in caplog.text) == (False, True)


def test_a_durable_functions_arguments_are_removed(caplog, monkeypatch):
    async def body(value):
        raise queuety.Fail(value["_ssn"])

    monkeypatch.setitem(functions.bodies, "leak", body)
    run = functions.scripted.dispatch("leak", {"_ssn": "078-05-1120"})
    drain()
    assert queuety.workflow_status(run).error_message == f"Fail: {MASK}"
    assert "078-05" not in everything_said(caplog)


async def after_a_step(value):
    account = await jobs.echo.call({"password": value["_ssn"][::-1]})
    await durable.sleep(1)
    raise RuntimeError(f"refused {account['password']}")


async def after_a_gather(value):
    [account] = await durable.gather([jobs.echo.call({"_pin": value["_ssn"][::-1]})])
    raise RuntimeError(f"refused {account['_pin']}")


async def after_setting_state(value):
    durable.set_state(stage="checked")
    await jobs.echo.call(1)
    raise RuntimeError(f"refused {value['_ssn']}")


async def in_a_step(value):
    await sign_in.call("refused", value["_ssn"], 1234)


async def in_a_gather(value):
    await durable.gather([sign_in.call("refused", value["_ssn"], 1234)])


async def as_it_unwinds(value):
    try:
        await durable.sleep(3600)
    finally:
        raise RuntimeError(f"refused {value['_ssn']}")


@pytest.mark.parametrize(
    "body",
    [after_a_step, after_a_gather, after_setting_state, in_a_step, in_a_gather, as_it_unwinds],
)
def test_what_a_durable_function_was_given_on_its_way_is_removed(sim, caplog, monkeypatch, body):
    monkeypatch.setitem(functions.bodies, "leak", body)
    run = functions.scripted.dispatch("leak", {"_ssn": "078-05-1120"})
    sim.advance(seconds=2)
    if body is as_it_unwinds:
        queuety.cancel_workflow(run)
        sim.drain()
    said = everything_said(caplog)
    assert ("refused" in said, "078-05" in said, "0211-50" in said) == (True, False, False)


@pytest.mark.parametrize("group", [queuety.chain, queuety.batch])
def test_the_arguments_of_a_groups_jobs_are_removed(caplog, group):
    group([sign_in.call("ann", "hunter2", 1234)]).dispatch()
    drain()
    assert ("may not use" in (said := everything_said(caplog)), "hunter2" in said) == (True, False)


def test_an_error_without_a_secret_is_logged_as_it_is(script, caplog):
    error = Own(5)

    @script
    def fail(*args, **kwargs):
        raise error

    jobs.scripted.using(max_attempts=1).dispatch(password="hunter2")
    drain()
    assert [r.exc_info[1] for r in caplog.records if r.levelno == logging.ERROR] == [error]


@pytest.mark.parametrize(
    "text",
    [
        "password: {}",
        "login failed for api_key = {} at noon",
        "Error: Client-Secret: '{}'",
        "ValueError: AccessToken: {}",
        "{{'name': 'Ann', '_card': {{'a': ['}}', '{0}'], 'b': {0}}}, 'n': 1}}",
    ],
)
def test_the_everyday_forms_are_masked(text):
    assert ("hunter2" in (shown := masked(text.format("hunter2"))), MASK in shown) == (False, True)


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'x'",
        "jwt.InvalidToken: expired",
        "The child workflow 3 failed: ExpiredSignature: at noon",
        "Missing key: colour",
        "    token = client.fetch(user)",
        "token count: 5",
    ],
)
def test_ordinary_errors_are_left_as_they_are(text):
    assert masked(text) == text


@pytest.mark.timeout(20)
@pytest.mark.parametrize("unit", ['\\"', "token: [", "a_token: '", "token: (a ", "Aa."])
def test_masking_takes_linear_time(unit):
    assert "hunter2" not in masked('secret: ["hunter2' + unit * 30_000)


def test_no_exception_can_pass_for_a_cancellation(script):
    @script
    def fail():
        raise type("It was cancelled", (Exception,), {})

    job = jobs.scripted.using(max_attempts=1).dispatch()
    drain()
    assert not queuety.job_status(job).cancelled
