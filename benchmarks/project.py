"""The example project, for the benchmarks that measure queuety alone."""

import os
import sys
from pathlib import Path

import django
from django.apps import apps
from django.core.management import call_command

ROOT = Path(__file__).parent.parent


def set_up_empty_database(usage: str | None) -> None:
    if "DATABASE_URL" not in os.environ:
        raise SystemExit(usage)
    sys.path.insert(0, str(ROOT))
    os.environ["PYTHONPATH"] = str(ROOT / "benchmarks")
    os.environ["DJANGO_SETTINGS_MODULE"] = "example_project.settings"
    django.setup()
    call_command("migrate", verbosity=0)
    if apps.get_model("queuety", "Workflow").objects.exists():
        raise SystemExit("This database is not empty.")
