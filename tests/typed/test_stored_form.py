"""What is stored for an annotated value, and what stored data may ask for."""

import os
import subprocess
import sys
from typing import Literal

import pydantic

import queuety
from queuety.models import Job
from queuety.reports import values
from tests.typed.annotated import (
    LINE,
    STORED,
    Change,
    Colour,
    Line,
    echo,
    received,
    relayed,
)


def test_a_secret_arrives_and_operators_are_not_shown_it(sim, annotate):
    annotate(pydantic.SecretStr)
    assert relayed(sim, pydantic.SecretStr("hunter2")).get_secret_value() == "hunter2"
    job = Job.objects.get(handler=echo.path)
    shown = values.show_arguments(job.handler, job.arguments) + values.show_encoded(job.result)
    assert ("SecretStr" in shown, "hunter2" in shown) == (True, False)


def test_stored_data_can_name_only_the_classes_that_the_annotation_allows(sim, annotate):
    job = echo.dispatch({"$typed": {"class": "threading.Event"}, "value": []})
    annotate(Line)
    sim.drain()
    assert "its annotation does not allow" in queuety.job_status(job).error_message


def test_values_that_were_stored_with_every_field_and_no_types_still_load(sim, annotate):
    echo.dispatch([{"name": "Anne", "email": None}, ["a", 1], {"1": STORED}, "red"])
    annotate(tuple[Change, tuple[str, int], dict[int, Line], Literal[Colour.RED]])
    sim.drain()
    assert received == [(Change(name="Anne"), ("a", 1), {1: LINE}, Colour.RED)]
    assert received[0][3] is Colour.RED


SETS = """
import django.conf
django.conf.settings.configure()
from queuety import codec
from queuety.handlers import typed
def f(plain: set[str], exact: list[str] | frozenset[str | tuple[str]], ordered: tuple): pass
values = [set("abcdef"), frozenset([*"abcdef", ("g",)]), set("abcdef")]
print(codec.encode(typed.stored_arguments(f, values, {})))
"""


def test_equal_sets_are_stored_as_the_same_text_in_every_process():
    def stored(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", SETS], env=environment)

    assert stored("1") == stored("2")
