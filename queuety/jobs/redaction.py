"""Removing secrets from a handler's exception, before its text is stored, logged or traced."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

from queuety import codec
from queuety.batched import batched
from queuety.db import database
from queuety.db.tables import STEPS
from queuety.exceptions import Fail
from queuety.handlers import arguments
from queuety.handlers.signatures import positional_names
from queuety.jobs.context import Claim
from queuety.masking import MASK, holds_a_secret, masked

#: A shorter value, such as a count, would be found in almost any text.
MIN_LENGTH = 3
#: A value that is shorter than this counts only as a whole word.
WORD_LENGTH = 8
#: Far less than this of the start and the end of an error's text is stored.
MAX_TEXT = 50_000
STEPS_AT_ONCE = 100


def redacted(error: BaseException, claim: Claim) -> BaseException:
    """Return an exception, or a stand-in for it if its text or that of a cause has a secret.

    The stand-in has the same class name, traceback and causes, so error trackers group it as usual.
    """
    secrets = sorted(_given_secrets(claim), key=len, reverse=True)
    changes = []

    def hide(text: str) -> str:
        text = hidden = text[:MAX_TEXT] + text[MAX_TEXT:][-MAX_TEXT:]
        for secret in secrets:
            if secret in hidden:
                word = rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
                is_short = len(secret) < WORD_LENGTH
                hidden = re.sub(word, MASK, hidden) if is_short else hidden.replace(secret, MASK)
        # The space keeps the first word from being taken for the name of an exception's class.
        hidden = masked(f" {hidden}")[1:]
        changes.append(hidden != text)
        return hidden

    stand_in = _stand_in(error, hide, {})
    return stand_in if any(changes) else error


def _stand_in(
    error: BaseException, hide: Callable[[str], str], made: dict[int, BaseException]
) -> BaseException:
    kind, text = type(error), "(its text could not be read)"
    with suppress(BaseException):
        text = hide(error.message if isinstance(error, BaseExceptionGroup) else str(error))
    made[id(error)] = Exception(text)  # It takes this place in a chain that runs in a circle.

    def linked(other: BaseException) -> BaseException:
        if id(other) in made:
            return made[id(other)]
        return _stand_in(other, hide, made) if len(made) < 200 else Exception(type(other).__name__)

    members = [list(map(linked, error.exceptions))] if isinstance(error, BaseExceptionGroup) else []
    base = ExceptionGroup if members else Fail if isinstance(error, Fail) else Exception
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    copy: BaseException = type(kind.__name__, (base,), names)(text, *members)
    made[id(error)] = copy
    with suppress(Exception):
        for note in getattr(error, "__notes__", ()):
            copy.add_note(hide(str(note)))
    cause, context = error.__cause__, error.__context__
    copy.__cause__ = None if cause is None else linked(cause)
    copy.__context__ = None if context is None else linked(context)
    copy.__suppress_context__ = error.__suppress_context__
    return copy.with_traceback(error.__traceback__)


def _given_secrets(claim: Claim) -> set[str]:
    """Return each way in which a handler may have spelt the values that the pages hide."""
    job, given = claim.job, []
    with suppress(Exception):  # A row that is damaged has reached no handler.
        given.append(codec.decode(claim.state or codec.EMPTY))
    with suppress(Exception):
        if claim.options.takes == "call":
            args, kwargs = arguments.read(claim.arguments or job.arguments or "")
            given += [args, kwargs, dict(zip(positional_names(job.handler), args, strict=False))]
        elif job.arguments:
            given.append(codec.decode(job.arguments))
    values = chain(given, _given_earlier(job.workflow_id) if job.is_function else ())
    hidden = (each for value in values for each in _hidden_in(value, False))
    return {text for each in hidden for text in _spellings(each) if len(text) >= MIN_LENGTH}


def _given_earlier(workflow_id: int | None) -> Iterator[object]:
    """Yield a durable function's arguments and its steps' results, which its claim may lack.

    They are read only when it fails, so that other runs do not pay for keeping them.
    """
    db = database()
    starts = db.rows("LogEvent").filter(workflow=workflow_id, encoded_state__isnull=False)
    steps = db.rows("Step").filter(workflow=workflow_id)
    with suppress(Exception):  # The error must be reported even if the database has gone.
        for state in starts.order_by("-id").values_list("encoded_state", flat=True)[:1]:
            yield codec.decode(state)
        for some in batched(list(steps.values_list("pk", flat=True)), STEPS_AT_ONCE):
            for step in db.get(STEPS, some):
                with suppress(Exception):  # One damaged row must not hide the others.
                    yield codec.decode(step.encoded_output).get("result")


def _hidden_in(value: object, is_hidden: bool) -> Iterator[object]:
    if isinstance(value, dict):
        for key, item in value.items():
            is_secret = key.startswith("_") or holds_a_secret(key, item)
            yield from _hidden_in(item, is_hidden or is_secret) if key != codec.TYPED else ()
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _hidden_in(item, is_hidden)
    elif is_hidden and not isinstance(value, bool | None):
        yield value


def _spellings(value: object) -> Iterator[str]:
    if isinstance(value, bytes):
        yield from (repr(value)[2:-1], value.decode(errors="replace"))
    elif isinstance(value, str):
        yield from (value, repr(value)[1:-1], json.dumps(value)[1:-1])
    else:
        with suppress(ValueError):  # Python refuses to print an integer with thousands of digits.
            yield from (str(value), repr(value))
