"""Finding a tenant's workflows or jobs.

No index has the tenant, because every dispatch would have to write it. So these queries read a
bounded range of the table.
"""

from django.db.models import Max, Model

from queuety.reports.counting import rows
from queuety.reports.search import Matches, Rows

#: Tenants count as in use if one of this many of the newest rows has one.
NEWEST_SAMPLED = 2000
#: A filter on a tenant reads this many of the newest rows.
NEWEST_FILTERED = 1_000_000


def are_in_use(model: type[Model]) -> bool:
    recent = rows(model).filter(pk__gt=_newest_id(model) - NEWEST_SAMPLED)
    return recent.filter(tenant__gt="").order_by("-pk").values("pk").first() is not None


def among_the_newest(found: Rows, tenant: str) -> Matches[Rows]:
    """Keep a tenant's rows, as far back as a page can read without being slow."""
    found, first = found.filter(tenant=tenant), _newest_id(found.model) - NEWEST_FILTERED
    if first <= 0:
        return Matches(found, [])
    kind = found.model._meta.verbose_name_plural
    note = f"Only the newest {NEWEST_FILTERED:,} {kind} were searched for this tenant."
    return Matches(found.filter(pk__gt=first), [note])


def _newest_id(model: type[Model]) -> int:
    return int(rows(model).aggregate(newest=Max("pk"))["newest"] or 0)
