from django.db import models


class Listing(models.Model):
    name = models.CharField(max_length=200)
    price = models.DecimalField(max_digits=10, decimal_places=2)
    released_on = models.DateField(null=True, blank=True)

    class Meta:
        abstract = True


class Product(Listing):
    sku = models.CharField("SKU", max_length=40, unique=True)

    def __str__(self) -> str:
        return f"{self.sku} {self.name}"


class StagedProduct(Listing):
    """An import's partial work. Nothing reaches the catalogue until all of it is here."""

    sku = models.CharField("SKU", max_length=40)
    workflow_id = models.BigIntegerField()

    class Meta:
        constraints = (models.UniqueConstraint(fields=("workflow_id", "sku"), name="staged_once"),)
