"""Viewers and waiters under a real ASGI server. `benchmarks/following.py` has a thousand."""

from http.client import HTTPConnection

import psutil
from django.db import connection

import queuety
from tests.support.driving import drain, wait_until
from tests.support.handlers import count_out

CLIENTS = 30


def test_viewers_and_waiters_share_one_connection_and_may_leave(site):
    def request(path):
        client = HTTPConnection(site.host, site.port, timeout=40)
        client.request("GET", path)
        return client

    def get(path):
        with (client := request(path)).getresponse() as response:
            answer = response.status, response.read()
        client.close()
        return answer

    def until_watched(count):
        wait_until(lambda: int(get("/watches/")[1]) == count)

    def database_connections():
        sockets = psutil.Process(site.pid).net_connections("tcp")
        return [each for each in sockets if each.laddr.port != site.port]

    parked = queuety.workflow("parked").wait_for_signal("go").then(count_out)
    runs = [parked.dispatch() for _ in range(3)]
    assert get("/404404/")[0] == 404
    viewers = [request(f"/{runs[n % 3]}/") for n in range(CLIENTS)]
    until_watched(CLIENTS)
    waiters = [request(f"/{runs[n % 3]}/end/") for n in range(CLIENTS)]
    until_watched(2 * CLIENTS)
    if connection.vendor != "sqlite":
        wait_until(lambda: len(database_connections()) == 1)
    for leaving in (viewers.pop(), waiters.pop()):
        leaving.close()
    until_watched(2 * CLIENTS - 2)
    for run in runs:
        queuety.signal(run, "go")
    drain()
    for clients, expected in [(viewers, b"0\n1\n2\n3\n4\n5\n"), (waiters, b"completed")]:
        for client in clients:
            assert client.getresponse().read() == expected
            client.close()
