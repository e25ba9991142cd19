"""`make admin` leaves no process and no login behind, however it ends."""

import signal
import socket
from contextlib import suppress
from urllib.request import urlopen

import pytest
from django.contrib.auth.models import User

from tests.support.driving import wait_until
from tests.support.servers import HOST, spare_port

pytestmark = pytest.mark.any_database


def start(workers, port):
    return workers.command("demo_admin", "--port", port, settings={"DEBUG": True})


def assert_nothing_is_left(admin):
    wait_until(lambda: not admin.family(), seconds=5)
    assert not User.objects.get(username="queuety-demo").has_usable_password()


def test_nothing_is_left_if_the_port_is_in_use(workers):
    with socket.create_server((HOST, 0)) as taken:
        admin = start(workers, taken.getsockname()[1])
        assert admin.wait() == 1
    assert "That port is already in use" in admin.output
    assert_nothing_is_left(admin)


def test_it_serves_the_admin_and_nothing_is_left_after_sigterm(workers):
    def serves():
        with suppress(OSError), urlopen(f"http://{HOST}:{port}/admin/login/") as page:
            return page.status == 200

    admin = start(workers, port := spare_port())
    wait_until(lambda: admin.is_ready and serves())
    assert {process.pid for process in admin.family()} > {admin.pid}
    admin.signal(signal.SIGTERM)
    admin.wait()
    assert_nothing_is_left(admin)
