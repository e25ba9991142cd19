"""Fulfilling an order: all of it, or each part undone."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.core.mail import send_mail
from django.db.models import F, Sum

import queuety
from example_project.shop.jobs import send_receipt
from example_project.shop.models import Order, OrderLine, Parcel, Payment, Stock
from queuety import durable

NEEDS_APPROVAL_ABOVE = Decimal(1000)


@dataclass(frozen=True)
class Purchase:
    order_id: int
    total: Decimal


def place(order: Order) -> int:
    """Call it in the transaction that saves the order. A second call changes nothing."""
    for_order = fulfil_order.using(subject=order, idempotency_key=str(order.pk))
    return for_order.dispatch(Purchase(order.pk, order.total()))


def apologise(state: dict[str, Any]) -> None:
    message = "We are sorry. Any payment will be refunded."
    _close(state["purchase"]["order_id"], Order.Status.CALLED_OFF, message)


@durable.workflow(
    must_complete_within=timedelta(days=7),
    compensate_on_failure=True,
    on_failure=apologise,
    on_cancel=apologise,
)
async def fulfil_order(purchase: Purchase) -> list[str]:
    order_id = purchase.order_id
    await reserve_stock.call(order_id)
    durable.compensate(release_stock.call(order_id))
    await charge.call(purchase)
    durable.compensate(refund.call(order_id))
    if purchase.total > NEEDS_APPROVAL_ABOVE and not (await decide_on(order_id)).approved:
        raise queuety.Fail("The order was rejected")
    lines = await pack.call(order_id)
    durable.compensate(recall_parcels.call(lines))  # Now, in case the shipping fails halfway.
    tracking = await durable.gather(
        (ship.call(order_id, line, number) for number, line in enumerate(lines, 1)), max_parallel=4
    )
    await confirm.call(order_id, tracking)
    return tracking


async def decide_on(order_id: int) -> durable.Decision:
    """Ask, remind after a day, and let the timeout fail the order two days after that."""
    await mail_approvers.call(f"Order {order_id} needs approval")
    with suppress(durable.TimedOut):
        return await durable.wait_for_decision("approval", timeout=timedelta(days=1))
    await mail_approvers.call(f"Reminder: order {order_id} expires in two days")
    return await durable.wait_for_decision("last_chance", timeout=timedelta(days=2))


def _lines(order_id: int) -> list[OrderLine]:
    # Always in this order, so that two orders cannot deadlock over their stock.
    return list(OrderLine.objects.filter(order=order_id).order_by("product"))


@queuety.job(atomic=True)
def reserve_stock(order_id: int) -> None:
    for line in _lines(order_id):
        enough = Stock.objects.filter(product=line.product_id, available__gte=line.quantity)
        if not enough.update(available=F("available") - line.quantity):
            raise queuety.Fail(f"{line.product} is out of stock")


@queuety.job(atomic=True)
def release_stock(order_id: int) -> None:
    for line in _lines(order_id):
        Stock.objects.filter(product=line.product_id).update(
            available=F("available") + line.quantity
        )


@queuety.job
def charge(purchase: Purchase) -> None:
    _pay(purchase.order_id, purchase.total)


@queuety.job
def refund(order_id: int) -> None:
    if paid := Payment.objects.filter(order=order_id).aggregate(sum=Sum("amount"))["sum"]:
        _pay(order_id, -paid)


def _pay(order_id: int, amount: Decimal) -> None:
    Payment.objects.get_or_create(
        idempotency_key=queuety.current().idempotency_key,
        defaults={"order_id": order_id, "amount": amount},
    )


@queuety.job
def mail_approvers(subject: str) -> None:
    body = f"It is workflow #{queuety.current().workflow_id}."
    send_mail(subject, body, None, settings.ORDER_APPROVERS)


@queuety.job
def pack(order_id: int) -> list[int]:
    return [line.pk for line in _lines(order_id)]


@queuety.job
def ship(order_id: int, line_id: int, number: int) -> str:
    tracking_number = f"Q{order_id:08}-{number}"
    Parcel.objects.get_or_create(line_id=line_id, defaults={"tracking_number": tracking_number})
    return tracking_number


@queuety.job
def recall_parcels(line_ids: list[int]) -> None:
    Parcel.objects.filter(line__in=line_ids).update(recalled=True)


@queuety.job
def confirm(order_id: int, tracking: list[str]) -> None:
    _close(order_id, Order.Status.SHIPPED, f"Tracking: {', '.join(tracking)}")
    send_receipt.using(unique_key=order_id).dispatch(order_id)


def _close(order_id: int, status: Order.Status, message: str) -> None:
    """Tell the customer once, although an order that has failed can also be cancelled."""
    if order := Order.objects.filter(pk=order_id).exclude(status=status).first():
        send_mail(f"Order {order.pk} is {status}", message, None, [order.email])
        Order.objects.filter(pk=order_id).update(status=status)
