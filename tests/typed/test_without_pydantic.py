"""Annotations in a project that has not installed the `pydantic` extra."""

import sys
from collections.abc import Iterable

import pytest

import queuety
from tests.typed.annotated import (
    Colour,
    Line,
    Size,
    echo,
    relayed,
)


@pytest.fixture
def no_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Colour, Colour.RED),
        (tuple[Size, int] | None, (Size.SMALL, 1)),
        (dict[str, set[str]], {"a": {"b"}}),
        (Iterable[int], (1, 2)),
        (tuple, (1, (2,))),
    ],
    ids=str,
)
def test_without_the_extra_enums_and_containers_arrive(sim, annotate, no_extra, annotation, value):
    annotate(annotation)
    assert repr(relayed(sim, value)) == repr(value)


@pytest.mark.parametrize("annotation", [Line, dict[int, str], tuple[int] | str], ids=str)
def test_without_the_extra_other_annotations_are_refused(db, annotate, no_extra, annotation):
    for annotations in [(annotation, int), (int, annotation)]:
        annotate(*annotations)
        with pytest.raises(queuety.InvalidState, match=r"Install django-queuety\[pydantic\]"):
            echo.dispatch(1)
