"""The example project's settings, for tests and for the workers that they start."""

import gc
import json
import os
import tempfile
from datetime import timedelta

import django

from example_project.settings import *  # noqa: F403
from example_project.settings import DATABASES, INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "tests.support"]
if django.VERSION < (6, 0):
    INSTALLED_APPS += ["django_tasks"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
# Tests start hundreds of processes, and each would collect garbage throughout its imports.
gc.set_threshold(50_000)

DEBUG = False
QUEUETY = {}
TASKS = {"default": {"BACKEND": "queuety.backend.QueuetyBackend", "QUEUES": []}}

# Named after the process, so that test runs at the same time do not meet.
_name = f"queuety_test_{os.getpid()}"
if DATABASES["default"]["ENGINE"].endswith("sqlite3"):
    _name = os.path.join(tempfile.gettempdir(), f"{_name}.sqlite3")  # Workers need a file.
DATABASES["default"]["TEST"] = {"NAME": _name}

globals().update(json.loads(os.environ.get("QUEUETY_TEST_SETTINGS", "{}")))
if os.environ.get("QUEUETY_TEST_PRUNE_AT_ONCE"):
    QUEUETY["RETENTION"] = {"completed": timedelta(0)}
