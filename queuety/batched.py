"""Splitting items into batches. Python 3.11 lacks `itertools.batched`."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield the items in lists of this size, of which the last may be shorter."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def batched_by_size(
    items: Iterable[T], size_of: Callable[[T], int], most_items: int, most_bytes: int
) -> Iterator[list[T]]:
    """Yield the items in lists within both limits. An item that is too large has its own list."""
    batch, total = list[T](), 0
    for item in items:
        if batch and (len(batch) == most_items or total + size_of(item) > most_bytes):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size_of(item)
    if batch:
        yield batch
