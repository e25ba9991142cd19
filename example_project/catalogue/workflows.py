"""Importing a price list: all of it within a day, or none of it and an alert."""

import time
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.mail import send_mail
from django.db import connection

import queuety
from example_project.catalogue import price_list
from example_project.catalogue.models import Product, StagedProduct

State = dict[str, Any]

SAMPLE = Path(__file__).with_name("sample.csv")
BATCH_SIZE = 500


class ReadFile:
    def handle(self, state: State) -> State:
        source = Path(state.get("source", SAMPLE))
        try:
            rows = price_list.read_rows(source)  # An OSError may pass, so it is retried.
        except price_list.BadPriceList as problem:
            raise queuety.Fail(problem) from None
        # Keys that start with "_" stay out of the admin, the logs and the hooks.
        return {"source": str(source), "rows": len(rows), "_rows": rows}


def validate(state: State) -> State:
    try:
        return {"_products": price_list.clean_rows(state["_rows"]), "_rows": None}
    except price_list.BadPriceList as problem:
        raise queuety.Fail(problem) from None


def stage(state: State) -> None:
    """Write in small transactions. `seconds_per_row` slows it down, to go easy on a database."""
    workflow_id, pause = queuety.current().workflow_id, state.get("seconds_per_row", 0)
    products, size = state["_products"], 1 if pause else BATCH_SIZE
    for start in range(0, len(products), size):
        _stage(workflow_id, products[start : start + size])
        # Asked after writing: the deadline handler either sees these rows or has already run.
        if queuety.workflow_status(workflow_id).finished_at:
            StagedProduct.objects.filter(workflow_id=workflow_id).delete()
            raise queuety.Fail("The import was stopped")
        time.sleep(pause)


def _stage(workflow_id: int, products: list[State]) -> None:
    rows = [StagedProduct(workflow_id=workflow_id, **product) for product in products]
    StagedProduct.objects.bulk_create(rows, BATCH_SIZE, ignore_conflicts=True)


@queuety.step(atomic=True)
def publish(state: State) -> State:
    """Happens exactly once, and not at all if the deadline gets there first."""
    workflow_id = queuety.current().workflow_id
    staged = StagedProduct.objects.filter(workflow_id=workflow_id)
    if staged.count() < len(state["_products"]):  # Removed by an expiry, before a retry.
        _stage(workflow_id, state["_products"])
    published = Product.objects.bulk_create(
        (Product(**row) for row in staged.values(*price_list.COLUMNS)),
        BATCH_SIZE,
        update_conflicts=True,
        update_fields=["name", "price", "released_on"],
        unique_fields=["sku"]
        if connection.features.supports_update_conflicts_with_target
        else None,
    )
    staged.delete()
    return {"published": len(published), "_products": None}


class ImportTimeout:
    def handle(self, state: State) -> None:
        run = queuety.current()
        try:
            send_mail(
                f"Import #{run.workflow_id} missed its deadline",
                f"The import of {Path(state.get('source', SAMPLE)).name} was stopped at the step "
                f"'{run.step_name}'.\nThe catalogue is unchanged.",
                None,
                settings.IMPORT_ALERTS_TO,
            )
        finally:
            StagedProduct.objects.filter(workflow_id=run.workflow_id).delete()


data_import = (
    queuety.workflow("data_import")
    .then(ReadFile)
    .then(validate)
    .then(stage)
    .then(publish)
    .must_complete_within(hours=24)
    .on_deadline(ImportTimeout)
)
