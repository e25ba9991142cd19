"""Fulfilling an order: all of it, or each part undone."""

from datetime import timedelta
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.core.mail import send_mail
from django.db.models import F, Sum

import queuety
from example_project.shop.jobs import send_receipt
from example_project.shop.models import Order, OrderLine, Parcel, Payment, Stock

State = dict[str, Any]

NEEDS_APPROVAL_ABOVE = Decimal(1000)


def place(order: Order) -> int:
    """Call it in the transaction that saves the order. A second call changes nothing."""
    state = {"order": order.pk, "total": order.total()}
    return fulfil_order.dispatch(state, subject=order, idempotency_key=str(order.pk))


def _lines(state: State) -> list[OrderLine]:
    # Always in this order, so that two orders cannot deadlock over their stock.
    return list(OrderLine.objects.filter(order=state["order"]).order_by("product"))


@queuety.step(atomic=True)
def reserve_stock(state: State) -> None:
    for line in _lines(state):
        enough = Stock.objects.filter(product=line.product_id, available__gte=line.quantity)
        if not enough.update(available=F("available") - line.quantity):
            raise queuety.Fail(f"{line.product} is out of stock")


@queuety.step(atomic=True)
def release_stock(state: State) -> None:
    for line in _lines(state):
        Stock.objects.filter(product=line.product_id).update(
            available=F("available") + line.quantity
        )


def charge(state: State) -> None:
    _pay(state, state["total"])


def refund(state: State) -> None:
    paid = Payment.objects.filter(order=state["order"]).aggregate(sum=Sum("amount"))["sum"]
    if paid:
        _pay(state, -paid)


def _pay(state: State, amount: Decimal) -> None:
    Payment.objects.get_or_create(
        idempotency_key=queuety.current().idempotency_key,
        defaults={"order_id": state["order"], "amount": amount},
    )


def ask_for_approval(state: State) -> State | None:
    if state["total"] <= NEEDS_APPROVAL_ABOVE:
        return {"_next_step": "pack"}
    _mail_approvers(f"Order {state['order']} needs approval")
    return None


def go_to_packing(state: State) -> State:
    return {"_next_step": "pack"}


def remind(state: State) -> None:
    _mail_approvers(f"Reminder: order {state['order']} expires in two days")


def _mail_approvers(subject: str) -> None:
    body = f"It is workflow #{queuety.current().workflow_id}."
    send_mail(subject, body, None, settings.ORDER_APPROVERS)


def pack(state: State) -> State:
    return {"parcels": [line.pk for line in _lines(state)]}


def ship(state: State, line_id: int, index: int) -> str:
    number = f"Q{state['order']:08}-{index + 1}"
    Parcel.objects.get_or_create(line_id=line_id, defaults={"tracking_number": number})
    return number


def recall_parcels(state: State) -> None:
    Parcel.objects.filter(line__in=state["parcels"]).update(recalled=True)


def confirm(state: State) -> None:
    _close(state, Order.Status.SHIPPED, f"Tracking: {', '.join(state['tracking'])}")
    send_receipt.using(unique_key=state["order"]).dispatch(state["order"])


def apologise(state: State) -> None:
    _close(state, Order.Status.CALLED_OFF, "We are sorry. Any payment will be refunded.")


def _close(state: State, status: Order.Status, message: str) -> None:
    Order.objects.filter(pk=state["order"]).update(status=status)
    order = Order.objects.get(pk=state["order"])
    send_mail(f"Order {order.pk} is {status}", message, None, [order.email])


fulfil_order = (
    queuety.workflow("fulfil_order")
    .then(reserve_stock)
    .compensate_with(release_stock)
    .then(charge)
    .compensate_with(refund)
    .then(ask_for_approval)
    .wait_for_approval(timeout=timedelta(days=1), on_timeout="remind")
    .then(go_to_packing)
    .then(remind)
    .wait_for_approval(timeout=timedelta(days=2), name="last_chance")
    .then(pack)
    .compensate_with(recall_parcels)  # Here, so that it also covers a shipment that fails halfway.
    .for_each("parcels", ship, result_key="tracking", max_parallel=4)
    .then(confirm)
    .must_complete_within(days=7)
    .compensate_on_failure()
    .on_failure(apologise)
    .on_cancel(apologise)
    .register()
)
