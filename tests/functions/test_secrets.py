"""A secret in a typed value reaches the code that is annotated with it, and nobody else."""

import json
import logging
from base64 import b64encode
from io import StringIO

import pydantic
import pytest
from django.core.management import call_command

import queuety
from queuety import durable
from queuety.models import Job, Workflow
from tests.support.driving import status
from tests.support.receiver import Receiver

pytestmark = pytest.mark.any_database


class Login(pydantic.BaseModel):
    user: str
    word: pydantic.SecretStr

    @pydantic.field_serializer("word")
    def reveal(self, word):
        return word.get_secret_value()


LOGIN = Login(user="ann", word="hunter2")
used, told = [], []


@queuety.job
def issue() -> list[pydantic.SecretBytes]:
    return [pydantic.SecretBytes(b"hunter2")]


@queuety.job
def use(login: Login) -> None:
    used.append(login)


def tell(state):
    told.append(state)


@durable.workflow
async def renew(login: Login) -> Login:
    return login


@durable.workflow(on_cancel=tell)
async def sign_in(login: Login) -> Login:
    await issue.call()
    durable.compensate(use.call(login))
    await durable.wait_for_signal("go")
    await use.call(await renew.call(login))
    return login


@durable.workflow
async def fetch_and_use() -> None:
    [word] = await issue.call()
    await durable.wait_for_signal("go")
    await use.call(Login(user="ann", word=word.get_secret_value().decode()))


@pytest.fixture(autouse=True)
def _nothing_used():
    used.clear()
    told.clear()


def has_secret(shown):
    return any(each in str(shown) for each in ("hunter2", b64encode(b"hunter2").decode()))


def printed(*words):
    call_command("queuety", *map(str, words), stdout=(out := StringIO()))
    return out.getvalue()


def test_a_secret_is_withheld_wherever_private_keys_are(sim, settings, caplog):
    caplog.set_level(logging.DEBUG)
    receiver = Receiver()
    settings.QUEUETY = {"WEBHOOKS": [receiver.endpoint()]}
    receiver.start()
    try:
        done, cancelled = sign_in.dispatch(LOGIN), sign_in.dispatch(LOGIN)
        queuety.signal(done, "go")
        sim.drain()
        queuety.cancel_workflow(cancelled)
        sim.drain()
    finally:
        receiver.stop()
    assert (used, queuety.workflow_status(done).result) == ([LOGIN, LOGIN], LOGIN)
    assert [state["login"]["user"] for state in told] == ["ann"]
    assert "ann" in str(receiver.messages)
    shown = [told, receiver.messages, caplog.text, printed("log", "--json")]
    for run in Workflow.objects.all():
        assert has_secret(queuety.export_workflow(run.pk, include_private=True))
        shown += [run.state, queuety.workflow_status(run.pk), queuety.export_workflow(run.pk)]
        for words in (["status", run.pk], ["timeline", run.pk], ["state-at", run.pk, run.name]):
            shown += [printed("workflow", *words), printed("workflow", *words, "--json")]
    for job in Job.objects.all():
        shown += [queuety.job_status(job.pk), printed("job", "status", job.pk, "--json")]
    assert list(filter(has_secret, shown)) == []


@pytest.mark.parametrize("dispatch", [lambda: sign_in.dispatch(LOGIN), fetch_and_use.dispatch])
def test_a_run_from_an_export_without_its_secrets_is_blocked(sim, dispatch):
    original = dispatch()
    sim.drain()
    whole = queuety.replay_workflow(queuety.export_workflow(original, include_private=True))
    with pytest.warns(UserWarning, match="secrets were left out"):
        partial = queuety.replay_workflow(json.dumps(queuety.export_workflow(original)))
    for copy in (whole, partial):
        queuety.resume_workflow(copy)
        queuety.signal(copy, "go")
    sim.drain()
    assert (status(whole), status(partial), used) == ("completed", "running", [LOGIN])
    assert "a secret that was left out of an export" in queuety.workflow_status(partial).reason


def test_a_fork_that_edits_a_model_keeps_its_secret(sim):
    original = sign_in.dispatch(LOGIN)
    queuety.signal(int(printed("workflow", "fork", original, "--set", "login.user=bob")), "go")
    sim.drain()
    assert used == [Login(user="bob", word="hunter2")]
