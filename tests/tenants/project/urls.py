"""A view that dispatches work with the same keys for every tenant, and that work's handlers."""

from django.contrib.auth.models import Group
from django.http import JsonResponse
from django.urls import path

import queuety


@queuety.job
def note(what):
    Group.objects.create(name=f"{what} for {queuety.current().tenant}")


def step(state):
    note(queuety.current().step_name)


async def async_step(state):
    await Group.objects.acreate(name=f"async for {queuety.current().tenant}")


def give_up(state):
    raise queuety.Fail("no")


def hook(state):
    note.dispatch("hook's job")


invoicing = (
    queuety.workflow("invoicing")
    .then(step, "atomic", atomic=True)
    .then(step, "timed", timeout=60)
    .then(async_step)
    .run_workflow(queuety.workflow("child").then(step, "child"))
    .then(give_up)
    .on_failure(hook)
)


def order(request):
    ids = [
        invoicing.dispatch(idempotency_key="order-7"),
        note.using(unique_key="order-7").dispatch("unique"),
        note.using(debounce=queuety.Debounce(0, key="order-7")).dispatch(request.GET["edit"]),
    ]
    return JsonResponse({"ids": ids})


urlpatterns = [path("order/", order)]
