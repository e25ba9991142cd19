"""What the benchmarks of queuety alone run. Workers import this too."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any
from uuid import uuid4

import queuety
from django.apps import apps
from django.utils import timezone
from queuety import durable

State = dict[str, int]


@queuety.job
def tick(n: int) -> None:
    pass


def step(state: State) -> State:
    return {"n": state["n"] + 1}


def fail_once(state: State) -> None:
    if queuety.current().attempt == 1:
        raise ValueError


def fail(state: State) -> None:
    raise ValueError("It was meant to fail")


def double(state: State, item: int, index: int) -> int:
    return item * 2


def query(state: State) -> State:
    return {"n": apps.get_model("catalogue", "Product").objects.count()}


async def wait(state: State) -> None:
    await asyncio.sleep(0.1)


@queuety.job
def nap(seconds: float) -> None:
    time.sleep(seconds)


def wait_50_ms(state: State) -> None:
    time.sleep(0.05)


def speak(state: State) -> Iterator[str]:
    yield from ["word "] * state["chunks"]


def keep(state: State) -> None:
    queuety.current().put_artifact("report", bytes(state["size"]))


def goes_on(state: State) -> bool:
    return state["n"] < state["rounds"]


def five(handler: Callable[..., object] = step, **options: Any) -> queuety.WorkflowBuilder:
    flow = queuety.workflow("five")
    for _ in range(5):
        flow = flow.then(handler, **options)
    return flow


@queuety.job
def process_id(n: int = 0) -> int:
    return os.getpid()


@durable.workflow
async def looping(rounds: int, nap: float) -> None:
    for n in range(rounds):
        await process_id.call(n)
        if nap:
            await durable.sleep(nap)
    await durable.wait_for_signal("go")


@queuety.job
def text(size: int) -> str:
    return "x" * size


@durable.workflow
async def discarding(rounds: int, size: int) -> None:
    for _ in range(rounds):
        await text.call(size)
    await durable.wait_for_signal("go")


@queuety.job
def write_row(n: int) -> None:
    apps.get_model("sessions", "Session").objects.create(
        session_key=uuid4().hex, session_data=str(n), expire_date=timezone.now()
    )


@durable.workflow
async def writing() -> None:
    for n in range(5):
        await write_row.call(n)


@durable.workflow
async def one_step(n: int) -> int:
    return await process_id.call(n)


@durable.workflow
async def gathering(count: int, of_children: bool) -> int:
    called = one_step if of_children else process_id
    return len(await durable.gather(called.call(n) for n in range(count)))


@durable.workflow
async def sleeping() -> None:
    await process_id.call()
    await durable.sleep(86_400)


@durable.workflow
async def endless(left: int) -> None:
    await tick.call(left)
    if left:
        await durable.continue_as_new(left - 1)
    await durable.wait_for_signal("stop")


OFFICE = queuety.BusinessHours("Europe/London", {"mon-fri": "09:00-17:00"})
REPLY = queuety.Sla("reply", hours=4, calendar=OFFICE)


async def with_state(n: int) -> None:
    durable.set_state(round=n)
    await tick.call(n)


async def with_a_clock(n: int) -> None:
    with REPLY:
        await tick.call(n)


async def with_a_pause(n: int) -> None:
    REPLY.start()
    with REPLY.paused():
        await tick.call(n)


#: What `rounds_of` can await in each round.
ROUNDS: dict[str, Callable[[int], Awaitable[object]]] = {
    "a job": lambda n: tick.call(n),
    "a race that a job wins": lambda n: durable.first(
        work=tick.call(n), cancel=durable.wait_for_signal("cancel")
    ),
    "a race of ten jobs": lambda n: durable.first(**{f"job{i}": tick.call(i) for i in range(10)}),
    "a race that an early signal wins": lambda n: durable.first(
        mail=durable.wait_for_signal("mail"), late=durable.sleep(3600)
    ),
    "an early signal": lambda n: durable.wait_for_signal("mail"),
    "an early signal with a match": lambda n: durable.wait_for_signal("mail", match={"n": n}),
    "set_state": with_state,
    "set_state beside 100 kB": with_state,
    "a clock of an SLA": with_a_clock,
    "a pause of an SLA": with_a_pause,
}


@durable.workflow
async def rounds_of(name: str, rounds: int, ballast: str) -> None:
    for n in range(rounds):
        await ROUNDS[name](n)
    await durable.wait_for_signal("end")
