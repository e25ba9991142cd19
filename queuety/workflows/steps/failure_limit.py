"""How many items of a fan-out may fail, when `allow_failures` is a count or a fraction."""

import math
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from queuety.exceptions import InvalidDefinition
from queuety.text import brief
from queuety.workflows.definition import DefinitionNode


@dataclass(frozen=True)
class FailureLimit(DefinitionNode):
    kind = "failure_limit"
    count: int = 0
    fraction: float = 0

    @classmethod
    def of(cls, given: object) -> Self | None:
        """Read `allow_failures`. Return None if it allows every failure, or none."""
        if isinstance(given, int) and 0 <= given < 2**62:
            return cls(count=int(given)) if given and given is not True else None
        if isinstance(given, float) and 0 <= given <= 1:
            return cls(fraction=float(given)) if given else None
        raise InvalidDefinition(
            "allow_failures must be True or False, a count such as 5, or a fraction from 0.0 to "
            f"1.0 such as 0.01. It cannot be {brief(given)}."
        )

    def most(self, total: int) -> int:
        """Return how many of `total` may fail. A fraction is rounded down."""
        # As floats, 0.29 times 100 is just under 29.
        return self.count or math.floor(Decimal(repr(self.fraction)) * total)
