"""Finding a tenant's workflows or jobs.

No index has the tenant, because every dispatch would have to write it. So these queries read a
bounded range of the table.
"""

from django.db.models import Max, Model

from queuety.reports.counting import rows
from queuety.reports.search import Matches, Rows

#: A filter on a tenant reads this many of the newest rows.
NEWEST_FILTERED = 1_000_000
#: This many of the newest rows are always read again, since rows do not commit in order.
NEWEST_REREAD = 20_000

#: For each table, the id of a row that had a tenant, and the id up to which none had.
_example_ids: dict[type[Model], int] = {}
_none_up_to: dict[type[Model], int] = {}


def are_in_use(model: type[Model]) -> bool:
    """Return whether the filter could find any row. A process reads the older rows only once."""
    found = rows(model).filter(tenant__gt="").order_by("-pk").values_list("pk", flat=True)
    if model in _example_ids and found.filter(pk=_example_ids[model]).exists():
        return True
    newest = _newest_id(model)
    after = max(newest - NEWEST_FILTERED, min(_none_up_to.get(model, 0), newest - NEWEST_REREAD))
    if example := found.filter(pk__gt=after).first():
        _example_ids[model] = example
    else:
        _none_up_to[model] = newest - NEWEST_REREAD
    return bool(example)


def among_the_newest(found: Rows, tenant: str) -> Matches[Rows]:
    """Keep a tenant's rows, as far back as a page can read without being slow."""
    found = found.filter(tenant__in={tenant, tenant.strip() or tenant})
    first = _newest_id(found.model) - NEWEST_FILTERED
    if first <= 0:
        return Matches(found, [])
    kind = found.model._meta.verbose_name_plural
    note = f"Only the newest {NEWEST_FILTERED:,} {kind} were searched for this tenant."
    return Matches(found.filter(pk__gt=first), [note])


def _newest_id(model: type[Model]) -> int:
    return int(rows(model).aggregate(newest=Max("pk"))["newest"] or 0)
