"""The tenant and the subject that new work gets, from a block or from the running handler."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self
from uuid import UUID

from django.db.models import Model

from queuety.exceptions import InvalidValue
from queuety.jobs import keys
from queuety.jobs.context import Claim, running_claim
from queuety.subjects import Subject
from queuety.text import NAME_LENGTH, brief, digest_of
from queuety.validation import valid_name

#: How rows store the absence of a tenant.
NO_TENANT = ""


class Labels(NamedTuple):
    """The columns that say whom work is for. All that the work starts inherits them."""

    tenant: str = NO_TENANT
    subject_type: str | None = None
    subject_id: str | None = None

    @classmethod
    def of(cls, row: Any) -> Self:
        return cls(row.tenant or NO_TENANT, row.subject_type, row.subject_id)

    def give_to(self, row: Any) -> None:
        row.tenant, row.subject_type, row.subject_id = self

    def overlap(self, row: Any) -> bool:
        """Return whether a row has the same tenant or the same subject, other than none."""
        other = self.of(row)
        same_subject = self.subject_id is not None and self[1:] == other[1:]
        return same_subject or self.tenant == other.tenant != NO_TENANT


NO_LABELS = Labels()

#: The labels of the innermost block, and the claim of the handler that entered it.
_chosen: ContextVar[tuple[Labels, Claim | None]] = ContextVar("queuety_labels")


def tenant(name: str | int | UUID | None) -> AbstractContextManager[None]:
    """Give a tenant to everything that is dispatched in this block. None stands for no tenant.

    Steps, children, hooks and whatever they dispatch have the same tenant. Tenants take turns in
    each queue and at each limit, and each has its own idempotency, unique and debounce keys.
    """
    return labelled(tenant=valid_tenant(name))


def subject(instance: Model | None) -> AbstractContextManager[None]:
    """Give a subject to everything that is dispatched in this block. None stands for no subject.

    Steps, children, hooks and whatever they dispatch have the same subject, and `erase` finds them
    by it. The `subject` option of a dispatch takes precedence.
    """
    model, key = (None, None) if instance is None else Subject.of(instance)
    return labelled(subject_type=model, subject_id=key)


@contextmanager
def labelled(**changes: Any) -> Iterator[None]:
    """Change some of the labels that the work dispatched in this block gets."""
    token = _chosen.set((active_labels()._replace(**changes), running_claim.get(None)))
    try:
        yield
    finally:
        _chosen.reset(token)


def valid_tenant(name: object) -> str:
    """Return a tenant as it is stored. An id is the same tenant as its digits."""
    if name is None or name == NO_TENANT:
        return NO_TENANT
    if isinstance(name, bool) or not isinstance(name, str | int | UUID):
        raise InvalidValue(f"A tenant must be a string, an integer or a UUID, not {brief(name)}.")
    if isinstance(name, int) and abs(name) >= 10**NAME_LENGTH:
        raise InvalidValue(f"A tenant must have at most {NAME_LENGTH} digits.")
    return valid_name(name if isinstance(name, str) else keys.as_text(name), "A tenant")


def active_labels(about: Subject | None = None) -> Labels:
    """Return the labels of the innermost block, or else of the running handler.

    `about` is the subject that the dispatch itself names, if any.
    """
    claim, chosen = running_claim.get(None), _chosen.get(None)
    # A handler that the simulator or `--once` runs inside a block keeps its own labels.
    if chosen and chosen[1] is claim:
        labels = chosen[0]
    else:
        labels = Labels.of(claim.job) if claim else NO_LABELS
    return Labels(labels.tenant, *about) if about else labels


def active_tenant() -> str:
    return active_labels().tenant


def is_in_block() -> bool:
    """Return whether this context is inside a `tenant()` or `subject()` block."""
    return _chosen.get(None) is not None


def key_digest(tenant: str, scope: str, key: str) -> str:
    """Return the digest of a tenant's key. `scope` is a workflow's name or a job's handler.

    Without a tenant the digest has only two parts, which is how stored keys were made.
    """
    keys.valid_length(key)
    return digest_of(scope, key, tenant) if tenant else digest_of(scope, key)
