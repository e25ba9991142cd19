"""A day in the life of the shop, played on the simulator so that the admin has something to show.

The support desk's tickets go back further. All of it is made up.
The workflows and the engine are the real ones.
"""

import logging
import random
from collections.abc import Callable, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any

from django.core import mail
from django.db.models import F
from django.test import override_settings
from django.utils import timezone

import queuety
from example_project.catalogue import workflows as imports
from example_project.catalogue.models import Product
from example_project.helpdesk.history import DAYS, Desk
from example_project.shop import jobs, workflows
from example_project.shop.models import Order, Stock
from queuety.testing import Simulator

HOURS = 24
#: What an order's line may ask for. The largest is more than the shop has.
QUANTITIES = (1,) * 12 + (2,) * 6 + (60,)


def play() -> None:
    logging.disable(logging.ERROR)
    memory = "django.core.mail.backends.locmem.EmailBackend"
    quiet = (
        {"MAILERS": {"default": {"BACKEND": memory}}}
        if hasattr(mail, "mailers")
        else {"EMAIL_BACKEND": memory}
    )
    try:
        with override_settings(**quiet), Simulator(timezone.now() - timedelta(days=DAYS)) as sim:
            Day(sim).play()
    finally:
        logging.disable(logging.NOTSET)


class Day:
    def __init__(self, sim: Simulator) -> None:
        self.sim, self.chance = sim, random.Random(7)
        self.end = sim.now + timedelta(days=DAYS)
        self.desk = Desk(sim)

    def play(self) -> None:
        sim = self.sim
        self.desk.work_until(self.end - timedelta(hours=HOURS))
        self.take(imports.ReadFile, 20)
        self.take(imports.stage, 150)
        self.take(workflows.charge, 3, ConnectionError("The bank did not answer"), 0.15)
        self.take(workflows.ship, 8, TimeoutError("The carrier's API timed out"), 0.1)
        self.take(jobs.send_receipt, 1, OSError("The mail server refused the connection"), 0.55)
        imports.data_import.dispatch()
        sim.drain()
        for product in Product.objects.all():
            Stock.objects.update_or_create(product=product, defaults={"available": 40})
        while self.end - sim.now > timedelta(hours=1):
            is_day = 7 <= timezone.localtime().hour < 21
            self.order(price=self.chance.choice([12, 30, 45, 80] * 3 + [900]))
            quiet = timedelta(minutes=self.chance.uniform(5, 25 if is_day else 70))
            self.desk.work_until(sim.now + quiet)
            if self.chance.random() < 0.6:  # A price change, which should be live within minutes.
                imports.data_import.dispatch(deadline=timedelta(seconds=210))
                sim.drain()
            if self.chance.random() < 0.08:
                imports.data_import.dispatch({"source": "prices-from-the-supplier.csv"})
        self.put_one_at_risk()
        self.miss_a_deadline()
        # These two must get as far as the approval, so that there is a payment to refund or keep.
        self.take(workflows.charge, 3)
        Stock.objects.update(available=F("available") + 2)
        queuety.cancel_workflow(self.order(price=900, quantities=[1]))
        self.order(price=1200, quantities=[1])
        queuety.pause_workflow(imports.data_import.dispatch())
        self.desk.work_until(self.end)

    def take(
        self, handler: Any, seconds: float, error: Exception | None = None, odds: float = 0
    ) -> None:
        """Make a handler take about this long, and sometimes fail."""
        real: Callable[..., Any] = handler().handle if isinstance(handler, type) else handler

        def slowly(*args: Any, **kwargs: Any) -> Any:
            self.sim.advance(seconds * self.chance.uniform(0.5, 1.5))
            if error and self.chance.random() < odds:
                raise error.with_traceback(None)
            return real(*args, **kwargs)

        self.sim.replace(handler, slowly)

    def order(self, price: int, quantities: Sequence[int] = QUANTITIES) -> int:
        order = Order.objects.create(email="customer@example.com")
        for product in self.chance.sample(list(Product.objects.order_by("sku")), 2):
            quantity = self.chance.choice(quantities)
            order.lines.create(product=product, quantity=quantity, price=Decimal(price))
        workflow_id = workflows.place(order)
        self.sim.drain()
        return workflow_id

    def put_one_at_risk(self) -> None:
        def wait_for_the_supplier(state: object) -> None:
            raise queuety.RetryLater(hours=30)

        self.sim.drain()
        self.sim.replace(imports.ReadFile, wait_for_the_supplier)
        imports.data_import.dispatch()
        self.sim.drain()
        self.take(imports.ReadFile, 20)

    def miss_a_deadline(self) -> None:
        def stage_on_a_busy_database(*args: Any) -> None:
            self.sim.advance(minutes=4)
            raise TimeoutError("Lock wait timeout exceeded")

        self.sim.replace(imports.stage, stage_on_a_busy_database)
        imports.data_import.dispatch(deadline=timedelta(minutes=10))
        self.sim.drain()
        self.sim.advance(minutes=5)
