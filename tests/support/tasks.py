"""Tasks for the backend's tests."""

import importlib
from datetime import datetime
from functools import wraps

import django
from django.core.mail import send_mail

from tests.support import trail

PACKAGE = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"
task = importlib.import_module(PACKAGE).task


@task(priority=2, queue_name="emails")
def email_users(emails, subject, message):
    return send_mail(subject=subject, message=message, from_email=None, recipient_list=emails)


@task
def echo(value=None):
    trail.leave("job", value=value)
    return value


@task
async def async_echo(value):
    if value == "bad":
        raise KeyError(value)
    return value


@task
def gated():
    trail.leave("job")
    trail.wait_at_gate()


@task
def explode():
    raise ValueError("boom")


@task
def return_a_date():
    return datetime(2030, 1, 1)


@task(takes_context=True)
def look_around(context, succeed_at=1):
    own = context.task_result
    if context.attempt < succeed_at:
        raise ValueError("not yet")
    stored = look_around.get_result(own.id)
    return [context.attempt, own.id, own.status, len(own.errors), stored == own]


def double(value):
    return 2 * value


async def async_double(value):
    return 2 * value


def add_attempt(context, value):
    return value + context.attempt


def fail_until(context, attempt):
    if context.attempt < attempt:
        raise ValueError("not yet")


def negated(function):
    return wraps(function)(lambda value: -function(value))


double_task = task(double)
async_double_task = task(async_double)
add_attempt_task = task(add_attempt, takes_context=True)
negated_double_task = task(negated(double))
negated_echo_task = task(negated(echo.func))
