"""The checks that systemd.sh runs as root in its virtual machine, and the jobs that they use."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import django
import psutil

import queuety

STATE = Path("/var/lib/example")


@queuety.job
def look_around():
    folders = [STATE, Path("/tmp"), Path("/var/tmp/open"), Path("/srv/open"), Path("/dev/kmsg")]
    return [os.getuid(), [str(each) for each in folders if os.access(each, os.W_OK)]]


@queuety.job(max_attempts=1, timeout=10)
def run_a_program_for_too_long():
    subprocess.run(["sleep", "601"])


@queuety.job
def outlast_the_grace():
    subprocess.run(["sleep", "602"])


def systemctl(*arguments):
    done = subprocess.run(["systemctl", *arguments, "queuety"], check=True, stdout=subprocess.PIPE)
    return done.stdout.decode().strip()


def shown(name):
    return systemctl("show", "--value", "--property", name)


def is_sleeping(seconds):
    commands = [each.info["cmdline"] for each in psutil.process_iter(["cmdline"])]
    return ["sleep", str(seconds)] in commands


def expect(what, condition, seconds=300):
    give_up_at = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up_at, f"This did not happen: {what}"
        time.sleep(0.5)
    print("Passed:", what)


def main():
    for name in ("/var/tmp/open", "/srv/open"):
        os.makedirs(name)
        os.chmod(name, 0o777)
    subprocess.run(["install", "-d", "-o", "www-data", "-g", "www-data", STATE], check=True)
    migrate = [sys.executable, "manage.py", "migrate", "-v0"]
    subprocess.run(migrate, user="www-data", group="www-data", check=True)
    django.setup()
    status = queuety.job_status

    systemctl("start")
    expect(
        "the start returns once the worker is ready", lambda: shown("StatusText") == "Working", 0
    )
    first_feed = shown("WatchdogTimestampMonotonic")

    job = look_around.dispatch()
    expect("a job runs", lambda: status(job).status == "completed")
    allowed = [33, [str(STATE), "/tmp"]]
    expect("it can write only where the unit says", lambda: status(job).result == allowed, 0)

    job = run_a_program_for_too_long.dispatch()
    expect("a handler starts a program", lambda: is_sleeping(601))
    expect("its timeout ends it", lambda: status(job).status == "buried" and not is_sleeping(601))
    expect("the watchdog is fed", lambda: shown("WatchdogTimestampMonotonic") != first_feed)

    os.kill(int(shown("MainPID")), signal.SIGKILL)
    restarted = ["1", "active"]
    expect(
        "a killed worker restarts", lambda: [shown("NRestarts"), shown("ActiveState")] == restarted
    )

    job = outlast_the_grace.dispatch()
    expect("a long job starts", lambda: is_sleeping(602))
    began = time.monotonic()
    systemctl("stop")
    expect("a stop waits for the grace", lambda: time.monotonic() - began >= 25, 0)
    expect("it is clean", lambda: shown("Result") == "success" and not is_sleeping(602), 0)
    given_back = ("pending", 0)
    expect(
        "the job is given back", lambda: (status(job).status, status(job).attempts) == given_back, 0
    )
    print("All checks have passed.")
