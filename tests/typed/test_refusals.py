"""A value that does not fit its annotation is refused, as early as possible."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pytest

import queuety
from queuety.models import Job
from tests.support.driving import job_state
from tests.typed.annotated import (
    LINE,
    Line,
    echo,
    fill,
    relayed,
    untyped,
)


@pytest.mark.parametrize(
    ("dispatch", "message"),
    [
        (
            lambda: fill.dispatch(Line("lots", 1)),
            r"argument first of fill: .* \(price: Input should",
        ),
        (lambda: fill.dispatch(7), "does not fit .*Line"),
        (lambda: untyped.dispatch(LINE, None), "'pydantic' extra"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_where_it_is_made(db, dispatch, message):
    with pytest.raises(queuety.InvalidState, match=message):
        dispatch()


def test_a_result_that_does_not_fit_buries_its_job_at_once(sim):
    sim.replace(fill, lambda line: {"lines": 7})
    job = fill.dispatch(LINE)
    sim.drain()
    assert "Cannot store the result of fill" in queuety.job_status(job).error_message
    assert (job_state(job), queuety.job_status(job).attempts) == ("buried", 1)


class Unknown:
    pass


@dataclass
class Lazy:
    items: Iterable[int]


@pytest.mark.parametrize(
    ("result", "advice"),
    [
        (Job, "a primary key in the place of a Django model"),
        (list[Unknown], "Use types that Pydantic can validate"),
        (tuple[Unknown, int], "Use types that Pydantic can validate"),
        (Iterator[int], "Use types that Pydantic can validate|Use a list"),
        (Lazy, "Make it a list or a Sequence"),
    ],
    ids=str,
)
def test_a_result_that_could_never_be_stored_is_refused_before_the_work(
    db, annotate, result, advice
):
    annotate(int, result)
    for dispatch in (lambda: echo.dispatch(1), lambda: queuety.chain([echo.call(1)]).dispatch()):
        with pytest.raises(queuety.InvalidState, match=f"the result of echo: .*({advice})"):
            dispatch()


def test_a_mistaken_container_annotation_refuses_an_argument_but_keeps_a_result(sim, annotate):
    annotate(tuple[int])
    with pytest.raises(queuety.InvalidState, match=r"does not fit tuple\[int\]"):
        echo.dispatch((1, 2))
    annotate(tuple, tuple[int])
    assert relayed(sim, (1, 2)) == (1, 2)
