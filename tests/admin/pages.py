"""Addresses of the admin's pages, and a database with something on each of them."""

import html
import re

from django.utils.html import strip_tags

import queuety
from queuety.db import database, workers
from queuety.models import Job, Workflow
from tests.support import handlers, jobs
from tests.support.driving import drain, flow

ROOT = "/admin/queuety/"
WORKFLOWS, JOBS = f"{ROOT}workflow/", f"{ROOT}job/"
HOSTILE = "\"'></svg><script>alert(1)</script>%s{{7}}"
LISTS = ("overview", "workflow", "job", "queue", "schedule", "worker")


def words(response):
    assert response.status_code == 200
    return " ".join(html.unescape(strip_tags(response.text)).split())


def page(client, run):
    return words(client.get(f"{WORKFLOWS}{run}/change/"))


def listed(client, url=WORKFLOWS, **query):
    response = client.get(url, query)
    assert response.status_code == 200
    return [row.pk for row in response.context["cl"].result_list]


def offered(client, url):
    return re.findall(r'action="[^"]*/do/(\w+)/"', client.get(url).text)


def do(client, model, operation, target, **fields):
    url = f"{ROOT}{model}/do/{operation}/"
    return client.post(url, {"target": target, **fields}, follow=True)


def failed_workflow(state=None, **options):
    built = flow(handlers.count, handlers.explode, handlers.count, max_attempts=1)
    run = built.dispatch(state, **options)
    drain()
    return run


def register_worker(worker_id=7, queues=None):
    workers.beat(database(), [workers.WorkerRecord(worker_id, 1234, "shared", queues)])


def fill_with(text, subject):
    """Put this text in every place that a user or an exception can fill."""

    def fail(*args, **kwargs):
        queuety.current().progress(1, 2, text)
        raise type(text, (Exception,), {})(text)

    handlers.script = fail
    built = queuety.workflow(text).version(text).on_queue(text).max_attempts(1)
    built = built.wait_for_signal(text, text, name=f"{text}2", timeout=99, on_timeout=text)
    built = built.then(handlers.scripted, text).on_failure(handlers.scripted)
    state = {text: text, "odd": "\0\ud800\x1b[31m"}
    failed, _ = (built.dispatch(state, idempotency_key=text + n, subject=subject) for n in "12")
    queuety.signal(failed, text, {text: text})
    jobs.scripted.using(queue=text, max_attempts=1).dispatch(text, **{text: text})
    queuety.schedule(text, jobs.echo, every=3600)
    drain()
    queuety.pause_queue(text)
    jobs.echo.using(queue=text).dispatch(text)
    register_worker(queues=[text])


def every_page():
    return [
        *(f"{ROOT}{name}/" for name in LISTS),
        *(f"{WORKFLOWS}{pk}/change/" for pk in Workflow.objects.values_list("pk", flat=True)),
        *(f"{JOBS}{pk}/change/" for pk in Job.objects.values_list("pk", flat=True)),
    ]
