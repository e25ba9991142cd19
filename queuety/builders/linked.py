"""Immutable lists that grow in constant time, so that a long chain is built in linear time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from queuety.text import NAME_LENGTH
from queuety.workflows.steps.base import END, Step

T = TypeVar("T")


class LinkedList(Generic[T]):
    """A list that shares its earlier items with the list from which it was made."""

    __slots__ = ("_earlier", "_length", "last")
    _earlier: "LinkedList[T]"
    last: T

    def __init__(self) -> None:
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __reversed__(self) -> Iterator[T]:
        while self:
            yield self.last
            self = self._earlier

    def __iter__(self) -> Iterator[T]:
        return reversed([*reversed(self)])

    def plus(self, item: T) -> "LinkedList[T]":
        longer = LinkedList[T]()
        longer._earlier, longer.last, longer._length = self, item, self._length + 1
        return longer

    def with_last(self, item: T) -> "LinkedList[T]":
        return self._earlier.plus(item)


@dataclass
class _Names:
    taken: set[str]
    #: For each name that has been numbered, a number below which none is free.
    numbers: dict[str, int] = field(default_factory=dict)

    def take(self, wanted: str) -> str:
        """Take a name, with the lowest free number after it if the name is taken already."""
        name, stem = wanted, wanted[: NAME_LENGTH - 10]
        while name in self.taken:
            number = self.numbers.get(stem, 2)
            name, self.numbers[stem] = f"{stem}_{number}", number + 1
        self.taken.add(name)
        return name


@dataclass(frozen=True, eq=False)
class StepList:
    """Steps whose names are unique."""

    items: LinkedList[Step] = field(default_factory=LinkedList)
    #: The index of the names, until the first list that is made from this one takes it over. Any
    #: other such list has to index the names again. `pop` is atomic, so threads can share a list.
    _index: list[_Names] = field(default_factory=list)

    def plus(self, step: Step) -> "StepList":
        """Append a step. If its name is taken, the step gets that name with a number."""
        try:
            names = self._index.pop()
        except IndexError:
            names = _Names({END, *(each.name for each in self.items)})
        return StepList(self.items.plus(replace(step, name=names.take(step.name))), [names])

    def with_last(self, step: Step) -> "StepList":
        """Replace the last step with a step of the same name."""
        return StepList(self.items.with_last(step), self._index)
