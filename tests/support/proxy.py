"""A TCP proxy in front of the test's database, which cuts a connection at a chosen statement."""

import select
import socket
import threading
from contextlib import suppress

from django.db import connection

from tests.support.processes import database_settings
from tests.support.servers import HOST


class CuttingProxy:
    """Cuts once, at the first COMMIT that follows `after` on a connection."""

    def __init__(self, after, commit_gets_through):
        self.after, self.commit_gets_through = after.encode(), commit_gets_through
        self.has_cut = False
        usual_port = {"postgresql": 5432, "mysql": 3306}[connection.vendor]
        given = connection.settings_dict
        self.server = (given["HOST"], int(given["PORT"] or usual_port))
        self.listener = socket.create_server((HOST, 0))
        readable = {"sslmode": "disable"} if connection.vendor == "postgresql" else {}
        port = self.listener.getsockname()[1]
        self.settings = {
            "DATABASES": {"default": database_settings(HOST=HOST, PORT=port, OPTIONS=readable)}
        }

    def __enter__(self):
        threading.Thread(target=self.accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self.relay, args=[client], daemon=True).start()

    def relay(self, client):
        armed = False
        with client, socket.create_connection(self.server) as server, suppress(OSError):
            while True:
                [source, *_], _, _ = select.select([client, server], [], [])
                if not (data := source.recv(2**16)):
                    return
                armed = armed or self.after in data
                if source is client and armed and b"COMMIT" in data and not self.has_cut:
                    self.has_cut = True
                    if self.commit_gets_through:
                        server.sendall(data)
                        server.recv(2**16)
                    return
                (server if source is client else client).sendall(data)
