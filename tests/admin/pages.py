"""Addresses of the admin's pages, and a database with something on each of them."""

import html
import re
from datetime import timedelta

from django.apps import apps
from django.contrib import admin
from django.utils.html import strip_tags

import queuety
from queuety.admin.selection import Selection
from queuety.db import database, workers
from queuety.models import Job, Workflow
from tests.support import handlers, jobs
from tests.support.driving import PAST, drain, flow

ROOT = "/admin/queuety/"
WORKFLOWS, JOBS = f"{ROOT}workflow/", f"{ROOT}job/"
HOSTILE = "\"'></svg><script>alert(1)</script>%s{{7}}"
LISTS = ("overview", "deadlines", "workflow", "job", "queue", "schedule", "worker")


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
    return re.findall(r'action="[^"]*/do/(\w+)/', client.get(url).text)


class Form:
    """A form as a page gave it, which can be posted later and more than once."""

    def __init__(self, response, operation):
        pattern = rf'<form method="post" action="([^"]*/do/{operation}/[^"]*)"(.*?)</form>'
        url, self.source = re.search(pattern, response.text, re.DOTALL).groups()
        self.url = html.unescape(url)
        hidden = re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', self.source)
        self.fields = {name: html.unescape(value) for name, value in hidden}

    @property
    def choices(self):
        return re.findall(r'<option value="(.*?)"', self.source)

    def post(self, client, **fields):
        return client.post(self.url, self.fields | fields, follow=True)


def form_on(client, operation, row, model="workflow"):
    tail = f"{row}/change/" if model in ("workflow", "job") else ""
    return Form(client.get(f"{ROOT}{model}/{tail}"), operation)


def selection_of(model, key):
    """What a page that was loaded just now would say of a row, whatever it offers."""
    pages = admin.site.get_model_admin(apps.get_model("queuety", model))
    try:
        return pages.selection_of(
            [pages.buttons[0].operation.target.find(str(key), False)]
        ).signed()
    except queuety.QueuetyError:
        return Selection({str(key): []}).signed()


def do(client, model, operation, key, /, **fields):
    back = f"{ROOT}{model}/{key}/change/" if model in ("workflow", "job") else ""
    url = f"{ROOT}{model}/do/{operation}/?back={back}"
    return client.post(url, {"selection": selection_of(model, key), **fields}, follow=True)


def choose(client, action, rows=None, url=WORKFLOWS, shown=None):
    """Pick an action on a list, for some rows or for all. Return the page that asks."""
    shown = shown or client.get(url)
    data = {"action": action, "index": 0, "selection": shown.context["cl"].selection}
    first_page = [row.pk for row in shown.context["cl"].result_list]
    data |= {"_selected_action": rows or first_page, "select_across": int(rows is None)}
    return client.post(url, data, follow=True)


def in_bulk(client, action, rows=None, url=WORKFLOWS, **fields):
    response = Form(choose(client, action, rows, url), action).post(client, **fields)
    while "queuety-continue" in response.text:
        response = Form(response, action).post(client)
    return response


def said(response):
    return [" ".join(strip_tags(str(each)).split()) for each in response.context["messages"]]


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
    with queuety.tenant(text):
        queuety.set_schedule(f"{text} 2", jobs.echo, "@daily")
    slow = queuety.workflow(text).delay(days=1, name=text)
    with queuety.tenant(text):
        slow.with_sla([queuety.Sla(text, 0.001), queuety.Sla(f"{text} 2", days=1)]).dispatch()
    slow.dispatch(deadline=timedelta(hours=1)), slow.dispatch(deadline=PAST)
    drain()
    queuety.check_deadlines()
    queuety.pause_queue(text)
    jobs.echo.using(queue=text).dispatch(text)
    register_worker(queues=[text])


def every_page():
    return [
        *(f"{ROOT}{name}/" for name in LISTS),
        *(f"{WORKFLOWS}{pk}/change/" for pk in Workflow.objects.values_list("pk", flat=True)),
        *(f"{JOBS}{pk}/change/" for pk in Job.objects.values_list("pk", flat=True)),
    ]
