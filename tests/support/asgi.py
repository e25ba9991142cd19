"""A site that follows workflows, for a real ASGI server."""

from django.contrib.auth import get_user_model
from django.core.asgi import get_asgi_application
from django.http import Http404, HttpResponse, StreamingHttpResponse
from django.urls import path

import queuety
from queuety.following import watcher


async def follow(request, id):
    await get_user_model().objects.aexists()  # A real view opens a connection to load its user.
    try:
        chunks = await queuety.astream(id, after=request.GET.get("after", 0))
    except queuety.WorkflowNotFound:
        raise Http404 from None
    return StreamingHttpResponse(chunks)


async def wait(request, id):
    await get_user_model().objects.aexists()
    return HttpResponse((await queuety.await_workflow(id, 100)).status)


async def count_watches(request):
    return HttpResponse(str(sum(len(each._watches) for each in watcher._watchers.values())))


urlpatterns = [
    path("<int:id>/", follow),
    path("<int:id>/end/", wait),
    path("watches/", count_watches),
]
application = get_asgi_application()
