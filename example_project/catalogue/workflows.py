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
from queuety.models import Workflow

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
        return {"source": str(source), "rows": len(rows), "lines": rows}


def validate(state: State) -> State:
    try:
        products = price_list.clean_rows(state["lines"])
    except price_list.BadPriceList as problem:
        raise queuety.Fail(problem) from None
    chunks = [products[at : at + BATCH_SIZE] for at in range(0, len(products), BATCH_SIZE)]
    # Keys that start with "_" stay out of the admin, the logs, the errors and the hooks.
    return {"_chunks": chunks, "lines": None}


def stage(state: State, chunk: list[State], index: int) -> None:
    """Write one chunk. `seconds_per_row` slows it down, to go easy on a database."""
    workflow_id, pause = queuety.current().workflow_id, state.get("seconds_per_row", 0)
    for products in [[product] for product in chunk] if pause else [chunk]:
        _stage(workflow_id, products)
        # Asked after writing: the deadline handler either sees these rows or has already run.
        if Workflow.objects.filter(pk=workflow_id).exclude(finished_at=None).exists():
            StagedProduct.objects.filter(workflow_id=workflow_id).delete()
            raise queuety.RetryLater(1)  # It has not failed, and runs again only if the run does.
        time.sleep(pause)


def _stage(workflow_id: int, products: list[State]) -> None:
    rows = [StagedProduct(workflow_id=workflow_id, **product) for product in products]
    StagedProduct.objects.bulk_create(rows, BATCH_SIZE, ignore_conflicts=True)


@queuety.step(atomic=True)
def publish(state: State) -> State:
    """Happens exactly once, and not at all if the deadline gets there first."""
    workflow_id = queuety.current().workflow_id
    staged = StagedProduct.objects.filter(workflow_id=workflow_id)
    if staged.count() < state["rows"]:  # Removed by an expiry, before a retry.
        for chunk in state["_chunks"]:
            _stage(workflow_id, chunk)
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
    return {"published": len(published), "_chunks": None}


def warn_of_delay(state: State) -> None:
    run = queuety.current()
    send_mail(
        f"Import #{run.workflow_id} is at risk",
        f"It is at the step '{run.step_name}', and is not expected to end by its deadline.",
        None,
        settings.IMPORT_ALERTS_TO,
    )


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
    .for_each("_chunks", stage, max_parallel=4)
    .then(publish)
    .must_complete_within(hours=24)
    .on_at_risk(warn_of_delay)
    .on_deadline(ImportTimeout)
    .register()
)
