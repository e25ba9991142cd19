from datetime import timedelta

import pytest
from django.db.models import Sum

import queuety
from example_project.catalogue.models import Product
from example_project.shop import workflows
from example_project.shop.models import Order, Parcel, Payment, Stock
from tests.support.driving import drain, error, state, status

pytestmark = pytest.mark.django_db

DAY = timedelta(days=1)


def place(price, quantities=(1, 2)):
    order = Order.objects.create(email="customer@example.com")
    for number, quantity in enumerate(quantities):
        product = Product.objects.create(sku=f"S{number}", name="Thing", price=price)
        Stock.objects.create(product=product, available=5)
        order.lines.create(product=product, quantity=quantity, price=price)
    run = workflows.place(order)
    assert workflows.place(order) == run
    drain()
    return run


def books():
    stock = list(Stock.objects.order_by("id").values_list("available", flat=True))
    paid = Payment.objects.aggregate(sum=Sum("amount"))["sum"] or 0
    return Order.objects.get().status, stock, paid, Parcel.objects.filter(recalled=False).count()


UNDONE = ("called off", [5, 5], 0, 0)


def test_a_small_order_ships_each_parcel(mailoutbox):
    run = place(10)
    assert books() == ("shipped", [4, 3], 30, 2)
    assert [mail.body for mail in mailoutbox] == [f"Tracking: {', '.join(state(run)['tracking'])}"]


@pytest.mark.parametrize("days", [0, 2])
def test_a_large_order_ships_once_it_is_approved(clock, mailoutbox, days):
    run = place(500)
    clock.tick(days * DAY)
    drain()
    assert (status(run), len(mailoutbox)) == ("waiting_for_signal", 2 if days else 1)
    queuety.approve(run)
    drain()
    assert books() == ("shipped", [4, 3], 1500, 2)


def test_an_order_that_nobody_approves_gets_a_reminder_and_expires(clock, mailoutbox):
    run = place(500)
    for wait in (DAY, 2 * DAY):
        clock.tick(wait)
        drain()
    assert (error(run).startswith("Timed out"), books()) == (True, UNDONE)
    assert [mail.subject.split()[-1] for mail in mailoutbox] == ["approval", "days", "off"]


@pytest.mark.parametrize("refuse", [queuety.reject, queuety.cancel_workflow])
def test_an_order_that_is_refused_is_undone(refuse):
    refuse(place(500))
    drain()
    assert books() == UNDONE


def test_an_order_that_is_out_of_stock_reserves_and_charges_nothing():
    assert "S1 Thing is out of stock" in error(place(10, quantities=(1, 6)))
    assert (books(), Payment.objects.count()) == (UNDONE, 0)


def test_a_shipment_that_fails_halfway_is_recalled(monkeypatch):
    def ship_only_the_first(state, line_id, index, ship=workflows.ship):
        if index:
            raise queuety.Fail("The carrier refused it")
        return ship(state, line_id, index)

    monkeypatch.setattr(workflows, "ship", ship_only_the_first)
    place(10)
    assert (books(), Parcel.objects.count()) == (UNDONE, 1)
