"""A site that serves workflows' streams, for a real ASGI server."""

from django.core.asgi import get_asgi_application
from django.http import StreamingHttpResponse
from django.urls import path

import queuety


async def follow(request, id):
    return StreamingHttpResponse(queuety.astream(id, after=request.GET.get("after", 0)))


urlpatterns = [path("<int:id>/", follow)]
application = get_asgi_application()
