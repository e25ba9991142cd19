"""The rows that a form is about, and what the operator saw of them. Each form has this, signed."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from django.core import signing

from queuety.engine.actions import REPEATABLE_FOR

#: A form of this many rows still fits Django's default DATA_UPLOAD_MAX_MEMORY_SIZE.
MAX_ROWS = 50_000
MAX_REASONS = 50

Remarks = dict[str, tuple[int, str, str]]

_SALT = "queuety.admin.selection.2"


@dataclass(frozen=True)
class Fact:
    """Something that a page shows of a row. An action is refused if it has changed since."""

    #: Returns a value in JSON's types.
    read: Callable[[Any], object]
    #: Given the row and the old value, returns a clause on what has changed.
    explain: Callable[[Any, Any], str]


@dataclass
class Selection:
    #: The values of the facts, by the key of each row that is still to be acted on.
    seen: dict[str, list[object]]
    #: Tells a second post of this form from a new request.
    nonce: str = field(default_factory=secrets.token_urlsafe)
    is_bulk: bool = False
    done: int = 0
    #: For each kind of reason: how many rows were skipped, the first one's name, and its reason.
    skipped: Remarks = field(default_factory=dict)
    #: The same for the rows whose results had a caveat.
    caveats: Remarks = field(default_factory=dict)

    def signed(self) -> str:
        return signing.dumps(vars(self), salt=_SALT, compress=True)

    @classmethod
    def read(cls, signed: str) -> Self | None:
        """Return None if the form is too old, or does not come from one of these pages."""
        try:
            return cls(**signing.loads(signed, salt=_SALT, max_age=REPEATABLE_FOR))
        except signing.BadSignature:
            return None


def remark(remarks: Remarks, name: str, reason: str) -> None:
    """Count a row under its reason. Reasons that differ only in their numbers count as one."""
    if (kind := re.sub(r"\d+", "", reason)) not in remarks and len(remarks) >= MAX_REASONS:
        kind = reason = "there are more reasons than can be listed. Try such a row alone"
    count, name, reason = remarks.get(kind, (0, name, reason))
    remarks[kind] = count + 1, name, reason
