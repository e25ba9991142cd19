"""From Python 3.14, an annotation is evaluated only when something reads it."""

import sys
from types import ModuleType

import pytest

import queuety
from queuety.handlers.signatures import positional_names
from queuety.models import Job
from tests.support.driving import state

SOURCE = """
from dataclasses import dataclass
from typing import TYPE_CHECKING

from django.dispatch import Signal

import queuety
from queuety import durable

if TYPE_CHECKING:
    from shop.types import Note, State

def key_of(note: Note):
    return note

@queuety.job
def double(note: Note, line: Line) -> list[Note]:
    return [note, 2 * line.count]

@dataclass
class Line:
    count: int

@durable.workflow
async def order(note: Note):
    return await double.call(note, Line(2))

def step(state: State) -> State:
    return {"seen": state["note"]}

def payload(note: Note):
    return {"note": note}

noted = Signal()
built = queuety.workflow("annotated").then(step)
"""


@pytest.mark.any_database
def test_annotations_may_name_what_only_type_checkers_import(sim, monkeypatch):
    module = ModuleType("annotated")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    future = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    exec(future + SOURCE, vars(module))

    job = module.double.using(unique_key=module.key_of).dispatch("job", module.Line(1))
    function = module.order.dispatch("function")
    module.built.trigger_on(module.noted, state=module.payload)
    module.noted.send(None, note="trigger")
    sim.drain()

    assert queuety.job_status(job).result == ["job", 2]
    assert state(function)["result"] == ["function", 4]
    assert state(Job.objects.get(handler="annotated.step").workflow_id)["seen"] == "trigger"
    assert positional_names("annotated.double") == ["note", "line"]
