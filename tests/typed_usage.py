"""Mistakes that mypy must catch in a user's project. Strict mode fails on an unused ignore."""

from collections.abc import AsyncIterator, Generator
from typing import assert_type

import queuety
from queuety import durable


@queuety.job(queue="mail")
def send_receipt(order_id: int) -> str:
    return str(order_id)


async def use_it() -> tuple[int, str]:
    send_receipt.dispatch("wrong type")  # type: ignore[arg-type]
    send_receipt.dispatch()  # type: ignore[call-arg]
    send_receipt.call(order="7")  # type: ignore[call-arg]
    send_receipt.using(priority=1).dispatch("wrong type")  # type: ignore[arg-type]
    send_receipt.using(priority="high")  # type: ignore[arg-type]
    await send_receipt.adispatch("wrong type")  # type: ignore[arg-type]
    return send_receipt.dispatch(order_id=7), send_receipt(7)


@queuety.job
async def count_words(text: str) -> int:
    return len(text.split())


@queuety.job
def spell(word: str) -> Generator[str, None, int]:
    yield from word
    return len(word)


@queuety.job
async def spell_slowly(word: str) -> AsyncIterator[str]:
    yield word


@durable.workflow
async def child(order_id: int) -> float:
    return 0.5


@durable.workflow(must_complete_within=60)
async def parent(order_id: int) -> str:
    assert_type(await send_receipt.call(order_id), str)
    assert_type(await count_words.using(max_attempts=5).call("two words"), int)
    assert_type(await spell.call("word"), int)
    assert_type(await spell_slowly.call("word"), None)
    assert_type(await child.call(order_id), float)
    assert_type(await durable.gather(send_receipt.call(n) for n in range(3)), list[str])
    tolerant = durable.gather([child.call(1)], return_exceptions=True)
    assert_type(await tolerant, list[float | durable.StepFailed])
    assert_type((await durable.wait_for_decision(timeout=60)).approved, bool)
    await send_receipt.call("wrong type")  # type: ignore[arg-type]
    await count_words.call()  # type: ignore[call-overload]
    await child.call("wrong type")  # type: ignore[arg-type]
    await durable.sleep("an hour")  # type: ignore[arg-type]
    durable.compensate(child.call(1))  # type: ignore[arg-type]
    return await count_words.call("the wrong result")  # type: ignore[return-value]


def dispatch_it(calls: list[queuety.JobCall]) -> int:
    parent.dispatch("wrong type")  # type: ignore[arg-type]
    parent.using(idempotency_key="key").dispatch()  # type: ignore[call-arg]
    parent.using(deadline=60)  # type: ignore[arg-type]
    durable.workflow(must_complete_in=60)  # type: ignore[call-overload]
    queuety.batch(calls)
    return parent.dispatch(order_id=7)
