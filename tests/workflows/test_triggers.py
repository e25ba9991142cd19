import pytest
from django.db import transaction
from django.db.models.signals import post_save
from django.dispatch import Signal

import queuety
from queuety.models import Workflow
from tests.support.driving import flow
from tests.support.handlers import count
from tests.support.models import Write

pytestmark = pytest.mark.django_db


@pytest.fixture
def on_write():
    trigger = flow(count).trigger_on(
        post_save,
        sender=Write,
        state=lambda instance: {"step": instance.step},
        when=lambda instance, **others: instance.step != "quiet" and "created" in others,
        idempotency_key=lambda instance: instance.pk,
        subject=lambda instance: instance,
    )
    yield
    trigger.disconnect()


def states():
    return [workflow.state for workflow in Workflow.objects.order_by("id")]


def test_a_signal_dispatches_once_for_each_key(on_write):
    row = Write.objects.create(workflow_id=0, step="a")
    row.save()
    Write.objects.create(workflow_id=0, step="quiet")
    Write(workflow_id=0, step="from a fixture").save_base(raw=True)
    assert (states(), Workflow.objects.about(row).count()) == ([{"step": "a"}], 1)


def test_a_transaction_that_rolls_back_dispatches_nothing(on_write):
    with transaction.atomic():
        Write.objects.create(workflow_id=0, step="a")
        assert len(states()) == 1
        transaction.set_rollback(True)
    assert states() == []


def test_the_same_trigger_declared_twice_counts_once_and_another_counts_too():
    signal = Signal()
    for _ in range(2):
        flow(count).trigger_on(signal, state=lambda n: {"n": n})
    for factor in (10, 100):
        flow(count).trigger_on(signal, state=lambda n, factor=factor: {"n": n * factor})
    signal.send(None, n=1)
    assert states() == [{"n": 1}, {"n": 10}, {"n": 100}]


@pytest.mark.parametrize(("signal", "options"), [("post_save", {}), (Signal(), {"state": {}})])
def test_a_bad_trigger_is_refused(signal, options):
    with pytest.raises(queuety.InvalidDefinition):
        flow(count).trigger_on(signal, **options)
