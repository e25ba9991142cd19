import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from queuety.following import watcher
from tests.support.processes import ROOT, environment_for


@pytest.fixture(autouse=True)
def _no_watcher_of_another_test():
    watcher.stop_idle_watchers()
    yield
    watcher.stop_idle_watchers()


@pytest.fixture
def site(transactional_db):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "uvicorn",
                "tests.support.asgi:application",
                "--fd",
                str(listener.fileno()),
            ],
            env=environment_for({"ROOT_URLCONF": "tests.support.asgi", "ALLOWED_HOSTS": ["*"]}),
            cwd=ROOT,
            pass_fds=[listener.fileno()],
        )
        host, port = listener.getsockname()
        yield SimpleNamespace(host=host, port=port, url=f"http://{host}:{port}", pid=server.pid)
        server.kill()
        server.wait()
