"""Completing a job's row with what only its handler's own code can tell."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from queuety.db.records import JobRecord
from queuety.jobs import handlers, limits
from queuety.jobs.arguments import Arguments, key_from
from queuety.jobs.options import Options, read_options, write_options


def is_needed(job: JobRecord, options: Options) -> bool:
    is_limited = bool(options.concurrency or options.rate_limit)
    return options.given is not None or (is_limited and not job.limits)


def prepared(job: JobRecord, handler: Callable[..., Any], arguments: Arguments) -> JobRecord:
    """A copy, with the options that the handler declares and the gates of its limits."""
    job = _with_declared_options(job, handler)
    options = read_options(job.options)

    def key_for(option: str) -> object:
        if path := options.rules[option]["key"]["function"]:
            function = handlers.find(path)
        else:
            function = handlers.declared_options(handler)[option]["key"]
        if options.takes == "call":
            return key_from(function, handler, *arguments)
        return function(*arguments[0])

    return replace(job, limits=limits.write(job.handler, options.rules, key_for))


def _with_declared_options(job: JobRecord, handler: Callable[..., Any]) -> JobRecord:
    stored = json.loads(job.options)
    if (given := stored.pop("given", None)) is None:
        return job
    declared = {k: v for k, v in handlers.declared_options(handler).items() if k not in given}
    return replace(
        job,
        options=write_options(stored | declared),
        queue=declared.get("queue", job.queue),
        priority=declared.get("priority", job.priority),
    )
