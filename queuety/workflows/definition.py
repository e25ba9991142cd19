"""A workflow's steps and hooks, as they are stored. A run keeps the one that it started with."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Self

from queuety.statuses import Role
from queuety.workflows.steps import KINDS, Step


@dataclass(frozen=True, slots=True)
class Hook:
    handler: str
    options: str


@dataclass(frozen=True)
class Definition:
    name: str
    steps: tuple[Step, ...]
    hooks: Mapping[Role, Hook]
    deadline: float | None = None
    even_while_waiting: bool = False
    soft_deadline: float | None = None

    @cached_property
    def content(self) -> str:
        fields = asdict(self)
        for step, stored in zip(self.steps, fields["steps"], strict=True):
            stored["kind"] = step.kind
        return json.dumps(fields, separators=(",", ":"), sort_keys=True)

    @cached_property
    def digest(self) -> str:
        return blake2b(self.content.encode(), digest_size=16).hexdigest()

    @classmethod
    def read(cls, content: str) -> Self:
        fields = json.loads(content)
        fields["steps"] = tuple(KINDS[step.pop("kind")](**step) for step in fields["steps"])
        fields["hooks"] = {Role(role): Hook(**hook) for role, hook in fields["hooks"].items()}
        return cls(**fields)
