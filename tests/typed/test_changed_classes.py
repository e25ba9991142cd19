"""What becomes of stored values when a deploy changes their classes."""

import enum
from dataclasses import dataclass, make_dataclass
from datetime import date
from decimal import Decimal
from typing import Any

import pydantic
import pytest

import queuety
from queuety import durable
from queuety.handlers import typed
from tests.deploys.checking import problems
from tests.support.driving import blocked_jobs, job_state, state
from tests.typed.annotated import (
    LINE,
    Line,
    Size,
    echo,
    fill,
    outer,
    paint,
    received,
    relay,
)


def test_a_snapshot_has_the_stored_result_if_that_no_longer_fits(sim, annotate):
    annotate(set[int])
    job = echo.dispatch({1})
    sim.drain()
    annotate(Line)
    assert queuety.job_status(job).result == [1]


def test_a_stored_value_that_no_longer_fits_is_predicted_and_blocks(sim, monkeypatch):
    run = outer.dispatch(LINE)
    sim.drain()
    jobs = [fill.dispatch(Line(Decimal(1), size)) for size in (Size.SMALL, Size.LARGE, Size.SMALL)]
    with monkeypatch.context() as patch:
        smaller = enum.Enum("Size", {"SMALL": 1})
        patch.setitem(fill.function.__annotations__, "first", dataclass_with(smaller))
        patch.setitem(fill.function.__annotations__, "return", list[smaller])
        typed.types_of.cache_clear()
        found = {(each["of"], each["count"], each["example_id"]) for each in problems()}
        assert found == {("job", 1, jobs[1]), ("workflow", 1, run)}
        queuety.signal(run, "go")
        queuety.cancel_job(jobs[0]), queuety.cancel_job(jobs[2])
        sim.drain()
        assert ["does not fit" in job.error_message for job in blocked_jobs()] == [True, True]
    typed.types_of.cache_clear()
    sim.drain()
    assert (job_state(jobs[1]), "result" in state(run)) == ("completed", True)


def dataclass_with(size):
    return dataclass(
        type("Line", (), {"__annotations__": {"price": Decimal, "size": size, "due": Any}})
    )


def model(config=None, **fields):
    return pydantic.create_model("Order", __config__=config, __module__=__name__, **fields)


SHAPES = {
    "model": (model(price=int), model(amount=(int, 0))),
    "dataclass": (
        make_dataclass("Order", [("price", int)]),
        make_dataclass("Order", [("amount", int, 0)]),
    ),
    "exact form": (
        model(price=int, day=(date, pydantic.Field(default_factory=date.today))),
        model(amount=(int, 0), day=date | None),
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_stored_field_that_its_class_has_lost_is_predicted_and_blocks(sim, annotate, shape):
    old, new = SHAPES[shape]
    annotate(dict[str, list[old]])
    value = {"orders": [old(price=5)]}
    job, run = echo.dispatch(value), relay.dispatch(value)
    annotate(dict[str, list[new]])
    assert {(each["of"], each["example_id"]) for each in problems()} == {
        ("job", job),
        ("workflow", run),
    }
    sim.drain()
    assert ["has the field 'price'" in each.error_message for each in blocked_jobs()] == [True] * 2
    assert not received


@durable.workflow
async def undoable():
    durable.compensate(echo.call({"price": 5}))
    await durable.wait_for_signal("go")


def test_a_lost_field_is_predicted_in_calls_that_have_no_job_yet(sim, annotate):
    old, new = SHAPES["model"]
    annotate(old)
    runs = {undoable.dispatch()}
    sim.drain()
    first, call = paint.call("red"), echo.call(old(price=5))
    runs.add(queuety.chain([first, call], name="later").dispatch())
    runs.add(queuety.chain([first], name="hook").always(call).dispatch())
    assert not problems()
    annotate(new)
    assert {each["example_id"] for each in problems() if "'price'" in each["reason"]} == runs


@pytest.mark.parametrize(
    ("new", "amount"),
    [
        (model({"extra": "ignore"}, amount=(int, 0)), 0),
        (model(amount=(int, pydantic.Field(0, validation_alias="price"))), 5),
    ],
)
@pytest.mark.parametrize("shape", ["model", "exact form"])
def test_a_model_may_ignore_a_stored_field_or_take_it_by_an_alias(
    sim, annotate, shape, new, amount
):
    annotate(old := SHAPES[shape][0])
    echo.dispatch(old(price=5))
    annotate(pydantic.create_model("Order", __base__=new, __module__=__name__, day=(Any, None)))
    assert not problems()
    sim.drain()
    assert received[0].amount == amount


def test_a_class_that_stored_data_names_can_be_renamed(sim, annotate, settings):
    annotate(old := SHAPES["exact form"][0])
    echo.dispatch(old(price=5))
    annotate(new := pydantic.create_model("Sale", __module__=__name__, price=int, day=(Any, None)))
    assert "RENAMED" in problems()[0]["reason"]
    settings.QUEUETY = settings.QUEUETY | {"RENAMED": {f"{__name__}.Order": f"{__name__}.Sale"}}
    sim.drain()
    assert (type(received[0]), received[0].price) == (new, 5)
