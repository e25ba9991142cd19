"""The views and handlers of `following.py`."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import queuety
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.asgi import get_asgi_application
from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.urls import path

CHUNKS = 5


def stamp(state: dict[str, Any]) -> dict[str, float]:
    return {"at": time.monotonic()}


def item(state: dict[str, Any], value: int, index: int) -> None:
    return None


async def tick(state: dict[str, Any]) -> AsyncIterator[str]:
    for n in range(CHUNKS):
        yield f"at {time.monotonic()} {n}\n"
        await asyncio.sleep(0.2)


async def stream(request: HttpRequest, id: int) -> StreamingHttpResponse:
    await get_user_model().objects.aexists()  # A real view opens a connection to load its user.
    return StreamingHttpResponse(await queuety.astream(id))


async def end(request: HttpRequest, id: int) -> HttpResponse:
    await get_user_model().objects.aexists()
    return HttpResponse(str((await queuety.await_workflow(id, 30)).state["at"]))


urlpatterns = [path("stream/<int:id>", stream), path("end/<int:id>", end)]


def application() -> Any:
    settings.ROOT_URLCONF, settings.ALLOWED_HOSTS = __name__, ["localhost"]
    return get_asgi_application()
