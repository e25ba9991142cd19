"""Mistakes that mypy must catch in a user's project. Strict mode fails on an unused ignore."""

import queuety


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
