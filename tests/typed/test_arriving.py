"""Annotated values arrive as they were sent. `test_generated_types.py` covers many more types."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Literal

import pydantic
import pytest
from django.utils.safestring import mark_safe
from typing_extensions import TypedDict

import queuety
from queuety import codec
from queuety.handlers import typed
from queuety.models import Job
from tests.deploys.checking import report
from tests.support.driving import error, state
from tests.typed.annotated import (
    LINE,
    STORED,
    Change,
    Colour,
    GiftLine,
    Line,
    Size,
    echo,
    fill,
    outer,
    received,
    relayed,
    untyped,
)


def test_a_job_gets_its_annotated_types_and_they_are_stored_as_plain_state(sim):
    job = fill.dispatch(LINE, STORED, colour="red", sizes=[1])
    queuety.chain([fill.call(LINE, colour=None)]).dispatch()
    queuety.batch([fill.call(first=LINE)]).dispatch()
    queuety.schedule("filling", fill.call(LINE), every=60)
    sim.advance(60)
    assert received[0] == (LINE, (LINE,), Colour.RED, {"sizes": [Size.SMALL]})
    assert (type(received[0][2]), [each[0] for each in received]) == (Colour, [LINE] * 4)
    stored = {"lines": {"0": STORED, "1": STORED}, "tags": ["a", "b"]}
    assert queuety.job_status(job).result == fill(LINE, LINE)
    assert codec.decode(Job.objects.get(pk=job).result) == stored
    assert report("job", "status", job)["result"]["tags"] == ["a", "b"]
    assert "Line" not in Job.objects.get(pk=job).arguments


def test_a_function_gets_its_types_in_memory_and_in_a_replay(sim):
    run = outer.dispatch(LINE)
    queuety.signal(run, "go")
    sim.drain()
    assert state(run) == {"line": STORED, "size": 1, "result": [1, STORED]}, error(run)
    assert queuety.wait_workflow(run, 0).result == (Size.SMALL, LINE)
    assert report("workflow", "status", run)["result"][0] == 1


def test_other_annotations_change_nothing(sim):
    job = untyped.dispatch("7", None)
    sim.drain()
    assert (queuety.job_status(job).result, typed.types_of(untyped)) == (["7", None], None)


def test_unset_fields_stay_unset(sim, annotate):
    annotate(Change)
    relayed(sim, Change(name="Anne"))
    assert [each.model_dump(exclude_unset=True) for each in received] == [{"name": "Anne"}] * 2


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (tuple[str, int], ("a", 1)),
        (dict[int, Decimal], {1: Decimal("1.50")}),
        (set[str], {"a"}),
        (Literal[Size.SMALL], Size.SMALL),
        (list[int] | set[int], {1}),
        (Iterable[int], (1, 2)),
        ("tuple[Counter, int]", ("not imported", 1)),
        ("tuple[date, int]", (date(2030, 1, 2), 1)),
        (Line, GiftLine(Decimal(1), Size.SMALL, card="Love")),
    ],
    ids=str,
)
def test_containers_unions_and_subclasses_arrive_as_they_were_sent(
    sim, annotate, annotation, value
):
    annotate(annotation)
    relayed(sim, value)
    assert [(type(each), each) for each in received] == [(type(value), value)] * 2


class Stamped(pydantic.BaseModel):
    day: date = pydantic.Field(default_factory=lambda: date.today())
    fee: int = 0

    @pydantic.model_validator(mode="after")
    def add_fee(self):
        self.fee += 1
        return self


def test_defaults_and_validators_do_not_apply_twice(sim, annotate):
    annotate(list[Stamped])
    sent = Stamped()
    echo.using(delay=3 * 86400).dispatch([sent])
    sim.advance(3 * 86400)
    [[arrived]] = received
    assert (arrived.day, arrived.fee, sent.fee) == (sent.day, 1, 1)
    assert arrived.model_fields_set == {"fee"}


@dataclass
class Page:
    html: str

    def __post_init__(self):
        self.lock = threading.Lock()


def test_what_state_simplifies_or_a_class_makes_anew_is_no_obstacle(sim, annotate):
    annotate(Page)
    assert relayed(sim, Page(mark_safe("<p>"))).html == "<p>"


class Parcel(TypedDict):
    size: Size


def test_a_typed_dict_keeps_the_keys_that_it_does_not_declare(sim, annotate):
    annotate(tuple[Parcel, ...])
    parcels = ({"size": Size.LARGE, "note": "fragile"},)
    assert relayed(sim, parcels) == parcels
