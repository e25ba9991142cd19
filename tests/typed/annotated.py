"""Annotated classes, and the jobs and functions that take them."""

import enum
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import TYPE_CHECKING

import pydantic

import queuety
from queuety import durable
from tests.support.driving import error, state

if TYPE_CHECKING:
    from collections import Counter


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class Colour(enum.StrEnum):
    RED = "red"


@dataclass
class Line:
    price: Decimal
    size: Size
    due: date | None = None


@dataclass
class GiftLine(Line):
    card: str = ""


class Basket(pydantic.BaseModel):
    lines: dict[int, Line] = pydantic.Field(alias="items")
    tags: set[str] = set()
    secret: pydantic.SecretStr | None = None


LINE = Line(Decimal("1.50"), Size.LARGE, date(2030, 1, 2))
STORED = {"price": Decimal("1.50"), "size": 2, "due": date(2030, 1, 2)}
received = []


@queuety.job
def fill(first: Line, *more: Line, colour: Colour = None, **named: "list[Size]") -> Basket:
    received.append((first, more, colour, named))
    return Basket(items=dict(enumerate([first, *more])), tags={"b", "a"})


@queuety.job
def untyped(number: int, counts: "Counter[str]") -> str:
    return [number, counts]


@queuety.job
def paint(colour: Colour):
    received.append(colour)


@durable.workflow
async def inner(basket: Basket) -> list[Line]:
    return list(basket.lines.values())


@durable.workflow
async def outer(line: Line, size: Size = Size.SMALL) -> tuple[Size, Line]:
    [basket] = await durable.gather([fill.call(line)])
    assert basket == await fill.call(line)
    await durable.wait_for_signal("go")
    [line] = await inner.call(basket)
    return size, line


@queuety.job
def echo(value):
    received.append(value)
    return value


@durable.workflow
async def relay(value):
    result = await echo.call(value)
    if not durable.is_replaying():
        received.append(result)


def relayed(sim, value):
    """Return a value as the caller of `echo` gets it back."""
    run = relay.dispatch(value)
    sim.drain()
    assert "result" in state(run), error(run)
    return received[-1]


class Change(pydantic.BaseModel):
    name: str | None = None
    email: str | None = None
