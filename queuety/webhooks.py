"""The job that delivers a webhook, signed to the Standard Webhooks specification."""

import http.client
import json
import logging
from base64 import b64decode, b64encode
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import (  # type: ignore[attr-defined]
    getproxies_environment,
    proxy_bypass_environment,
)

from queuety import clock, codec
from queuety.exceptions import Fail, InvalidValue, QueuetyError
from queuety.extras import extra
from queuety.jobs.context import current
from queuety.jobs.endpoints import Endpoint, endpoints, find_endpoint

with extra("webhooks"):
    import urllib3
    from standardwebhooks import Webhook

GONE = 410
MIN_SECRET_LENGTH = 24
MAX_BODY_BYTES = 1024
BODY_TIMEOUT = 0.001
#: A longer Retry-After counts as this, so that a receiver cannot keep a delivery pending for ever.
MAX_RETRY_AFTER = timedelta(days=1)


class DeliveryFailed(QueuetyError):
    """Names only the host, since the rest of a URL may be a secret."""

    #: The engine waits at least this long before the next attempt.
    _queuety_retry_after = timedelta(0)


class _FinalResponse(http.client.HTTPResponse):
    """Skips every interim response, as HTTP requires. The standard library skips only 100."""

    def begin(self) -> None:
        super().begin()
        while self.status < 200:
            self.headers = None  # type: ignore[assignment]  # Or begin() would read nothing.
            super().begin()


class _HTTPPool(urllib3.HTTPConnectionPool):
    class ConnectionCls(urllib3.connection.HTTPConnection):
        response_class = _FinalResponse


class _HTTPSPool(urllib3.HTTPSConnectionPool):
    class ConnectionCls(urllib3.connection.HTTPSConnection):
        response_class = _FinalResponse


@cache
def _pool(proxy: str | None) -> urllib3.PoolManager:
    pool = urllib3.PoolManager(maxsize=4)
    if proxy:
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = {f"proxy-{name}": value for name, value in _authorization(proxy).items()}
        pool = urllib3.ProxyManager(proxy, proxy_headers=login, maxsize=4)
    pool.pool_classes_by_scheme = {"http": _HTTPPool, "https": _HTTPSPool}
    return pool


def _proxy_for(url: str) -> str | None:
    """Read HTTPS_PROXY, HTTP_PROXY and NO_PROXY. Asking macOS would crash a forked process."""
    parts, proxies = urlsplit(url), getproxies_environment()
    is_exempt = proxy_bypass_environment(parts.netloc.rpartition("@")[2], proxies)
    return None if is_exempt else proxies.get(parts.scheme)


# These two loggers write the URL of a request, so their records are dropped during a delivery.
_is_delivering = ContextVar("queuety_is_delivering", default=False)
for _name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_name).addFilter(lambda record: not _is_delivering.get())


def send(endpoint: str, event: str, at: datetime, data: dict[str, Any], _state: str | None) -> int:
    found = find_endpoint(endpoint)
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
        response = _post(found, body, headers)
    except urllib3.exceptions.HTTPError as error:
        raise DeliveryFailed(f"{host} was not reached: {type(error).__name__}") from None
    if 200 <= response.status < 300:
        return response.status
    answer = f"{host} answered {response.status}"
    if response.status == GONE:
        raise Fail(answer)
    failure = DeliveryFailed(answer)
    failure._queuety_retry_after = _retry_after(response.headers.get("retry-after", ""))
    raise failure


def _post(endpoint: Endpoint, body: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
    token = _is_delivering.set(True)
    try:
        response = _pool(_proxy_for(endpoint.url)).request(
            "POST",
            endpoint.url,
            body=body.encode(),
            headers=headers | _authorization(endpoint.url),
            timeout=urllib3.Timeout(total=endpoint.timeout),
            retries=False,
            redirect=False,
            preload_content=False,
        )
    finally:
        _is_delivering.reset(token)
    if response.length_remaining != 0:
        _skip_body(response)
    response.release_conn()
    return response


def _skip_body(response: urllib3.BaseHTTPResponse) -> None:
    """Read past a short body that comes at once, so that the connection can be used again.

    The body is of no interest, and could be of any size or never come. Any other closes the
    connection.
    """
    if sock := getattr(response.connection, "sock", None):
        with suppress(urllib3.exceptions.HTTPError, OSError):
            sock.settimeout(BODY_TIMEOUT)  # The next request sets its own.
            response.read(MAX_BODY_BYTES, decode_content=False)
    response.close()  # If all was read, the connection has gone back to the pool already.


def _authorization(url: str) -> dict[str, str]:
    """Return the header for the user and password in a URL, which urllib3 does not send."""
    parts = urlsplit(url)
    if not parts.username and not parts.password:
        return {}
    credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return {"authorization": f"Basic {b64encode(credentials).decode()}"}


def _retry_after(header: str) -> timedelta:
    """Read a number of seconds or an HTTP date. Anything else asks for no wait."""
    try:
        if header.strip().isdecimal():
            seconds = float(header)
        else:
            moment = parsedate_to_datetime(header)
            seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - clock.now()).total_seconds()
    except (ValueError, OverflowError):
        return timedelta(0)
    return timedelta(seconds=min(max(seconds, 0), MAX_RETRY_AFTER.total_seconds()))


def check_secrets() -> None:
    for each in endpoints():
        key = b""
        with suppress(ValueError):
            key = b64decode(each.secret.removeprefix("whsec_"))
        if len(key) < MIN_SECRET_LENGTH:
            raise InvalidValue(
                f"The secret for {urlsplit(each.url).hostname} must be whsec_ and then at least "
                f"{MIN_SECRET_LENGTH} random bytes in base64."
            )
