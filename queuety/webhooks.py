"""The job that delivers a webhook, signed to the Standard Webhooks specification."""

import json
from base64 import b64decode
from contextlib import suppress
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

from queuety import clock, codec
from queuety.exceptions import Fail, InvalidValue, QueuetyError
from queuety.extras import extra
from queuety.jobs.context import current
from queuety.jobs.endpoints import endpoints

with extra("webhooks"):
    import urllib3
    from standardwebhooks import Webhook

GONE = 410
SHORTEST_SECRET = 24

_pool = urllib3.PoolManager(maxsize=4)


class DeliveryFailed(QueuetyError):
    """Names only the host, since the rest of a URL may be a secret."""


def send(endpoint: str, event: str, at: datetime, data: dict[str, Any], _state: str | None) -> int:
    if not (found := next((each for each in endpoints() if each.key == endpoint), None)):
        raise Fail("Its webhook is no longer in QUEUETY['WEBHOOKS']")
    if event.startswith("workflow"):
        data = data | {"state": _state and codec.decode(_state)}
    body = json.dumps({"type": event, "timestamp": at, "data": data}, default=codec.plain)
    message_id, now = f"msg_{current().idempotency_key}", clock.now()
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(found.secret).sign(message_id, now, body),
    }
    host = urlsplit(found.url).hostname
    try:
        response = _pool.request(
            "POST",
            found.url,
            body=body.encode(),
            headers=headers,
            timeout=urllib3.Timeout(total=found.timeout),
            retries=False,
            redirect=False,
            preload_content=False,
        )
    except urllib3.exceptions.HTTPError as error:
        raise DeliveryFailed(f"{host} was not reached: {type(error).__name__}") from None
    if response.length_remaining != 0:  # Its body is of no interest, and could be of any size.
        response.close()
    response.release_conn()
    if not 200 <= response.status < 300:
        raise (Fail if response.status == GONE else DeliveryFailed)(
            f"{host} answered {response.status}"
        )
    return response.status


def check_secrets() -> None:
    for each in endpoints():
        key = b""
        with suppress(ValueError):
            key = b64decode(each.secret.removeprefix("whsec_"))
        if len(key) < SHORTEST_SECRET:
            raise InvalidValue(
                f"The secret for {urlsplit(each.url).hostname} must be whsec_ and then at least "
                f"{SHORTEST_SECRET} random bytes in base64."
            )
