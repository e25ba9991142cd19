from decimal import Decimal

from django.db import models

from example_project.catalogue.models import Product


class Stock(models.Model):
    product = models.OneToOneField(Product, models.CASCADE)
    available = models.PositiveIntegerField()


class Order(models.Model):
    class Status(models.TextChoices):
        OPEN = "open"
        SHIPPED = "shipped"
        CALLED_OFF = "called off"

    email = models.EmailField()
    status = models.CharField(max_length=12, choices=Status, default=Status.OPEN)

    def total(self) -> Decimal:
        return sum((line.price * line.quantity for line in self.lines.all()), Decimal(0))


class OrderLine(models.Model):
    order = models.ForeignKey(Order, models.CASCADE, related_name="lines")
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveIntegerField()
    price = models.DecimalField(max_digits=10, decimal_places=2)


class Payment(models.Model):
    """The shop's own ledger. A card provider would be called with the same idempotency key."""

    idempotency_key = models.CharField(max_length=36, unique=True)
    order = models.ForeignKey(Order, models.PROTECT, related_name="payments")
    amount = models.DecimalField(max_digits=12, decimal_places=2)


class Parcel(models.Model):
    line = models.OneToOneField(OrderLine, models.CASCADE)
    tracking_number = models.CharField(max_length=20, unique=True)
    recalled = models.BooleanField(default=False)
