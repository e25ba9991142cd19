"""The example project, with a webhook to a receiver of the benchmark's own."""

import os
import secrets
from base64 import b64encode

from example_project.settings import *  # noqa: F403

_secret = "whsec_" + b64encode(secrets.token_bytes(32)).decode()
QUEUETY = {"WEBHOOKS": [{"url": os.environ["WEBHOOK_URL"], "secret": _secret}]}
