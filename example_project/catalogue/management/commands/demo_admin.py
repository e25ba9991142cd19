import secrets
import subprocess
import sys
from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.core.management.base import BaseCommand, CommandError


class Command(BaseCommand):
    help = "Serve the admin on this machine only, beside a worker, with a login for this run."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--port", type=int, default=8000)

    def handle(self, *args: Any, **options: Any) -> None:
        if not settings.DEBUG:
            raise CommandError("This makes a superuser, so it runs only with DEBUG on.")
        call_command("migrate", verbosity=0)
        password, address = secrets.token_urlsafe(12), f"127.0.0.1:{options['port']}"
        rights = {"is_staff": True, "is_superuser": True}
        user, _ = User.objects.update_or_create(username="queuety-demo", defaults=rights)
        user.set_password(password)
        user.save()
        self.stdout.write(f"http://{address}/admin/queuety/overview/")
        self.stdout.write(f"Log in as {user.username}, with the password {password}\n\n")
        worker = subprocess.Popen([sys.executable, settings.BASE_DIR / "manage.py", "queuety_work"])
        try:
            call_command("runserver", address, use_reloader=False)
        finally:
            user.set_unusable_password()
            user.save()
            worker.terminate()
            worker.wait()
