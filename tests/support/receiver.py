"""A loopback HTTP server that takes webhooks, and keeps those whose signature is right."""

import threading
from base64 import b64encode
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook

SECRET = "whsec_" + b64encode(bytes(range(32))).decode()


class Receiver:
    """It has its port from the start, and refuses connections until `start`."""

    def __init__(self):
        self.messages, self.paths, self.answers = [], [], []
        self.authorizations = []
        #: Raw bytes that are sent before each answer, and raw lines among its headers.
        self.interim, self.more_headers = b"", b""
        #: Raw bytes that are sent in place of the whole answer, on a connection that stays open.
        self.raw_answer = None
        self.client_ports = []
        self.may_answer = threading.Event()
        self.may_answer.set()
        self._server = ThreadingHTTPServer(
            ("127.0.0.1", 0), self._handler(), bind_and_activate=False
        )
        self._server.server_bind()
        self._is_started = False
        self.url = f"http://127.0.0.1:{self._server.server_port}/secret-path"

    def start(self):
        self._server.server_activate()
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        self._is_started = True

    def stop(self):
        self.may_answer.set()
        if self._is_started:
            self._server.shutdown()
        self._server.server_close()

    def endpoint(self, **options):
        return {"url": self.url, "secret": SECRET, **options}

    def types(self):
        return [message["type"] for _, message in self.messages]

    def _handler(receiver):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                receiver.paths.append(self.path)
                receiver.authorizations.append(self.headers["authorization"])
                message = Webhook(SECRET).verify(body, dict(self.headers))
                receiver.messages.append((self.headers["webhook-id"], message))
                receiver.may_answer.wait()
                receiver.client_ports.append(self.client_address[1])
                with suppress(OSError):
                    if receiver.raw_answer:
                        self.close_connection = False
                        self.wfile.write(receiver.raw_answer)
                        return
                    self.wfile.write(receiver.interim)
                    self.send_response(receiver.answers.pop(0) if receiver.answers else 204)
                    self.send_header("location", "/elsewhere")
                    self.send_header("content-length", "0")
                    self.flush_headers()
                    self.wfile.write(receiver.more_headers)
                    self.end_headers()

            def log_message(self, *args):
                pass

        return Handler
