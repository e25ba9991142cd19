"""Which of a worker's queues to claim from: the most urgent, unless another is being starved."""

from collections.abc import Iterator, Mapping

LONGEST_NEGLECT = 1.0


class Rota:
    def __init__(self) -> None:
        self._heads: Mapping[str, int] = {}
        self._served_at: dict[str, float] = {}
        self._now = 0.0
        self._starved: list[str] = []
        #: A job below this priority would jump ahead of work that is more urgent.
        self.bar = -100

    def __bool__(self) -> bool:
        return bool(self._heads)

    def update(self, heads: Mapping[str, int], now: float) -> None:
        """`heads` has the highest ready priority of each queue, and `now` is monotonic."""
        self._heads, self._now = heads, now
        self._served_at = {queue: self._served_at.get(queue, now) for queue in heads}
        self._starved = [q for q, at in self._served_at.items() if now - at > LONGEST_NEGLECT]
        self.bar = 101 if self._starved else max(heads.values(), default=-100)

    def order(self) -> Iterator[tuple[str, int]]:
        """Each queue, with the number of queues (itself included) that share what room is left."""
        heads, served_at, starved = self._heads, self._served_at, self._starved
        queues = sorted(heads, key=lambda q: (-101 if q in starved else -heads[q], served_at[q]))
        for position, queue in enumerate(queues):
            rest = queues[position:]
            served_at[queue] = self._now
            yield (
                queue,
                len(rest) if queue in starved else sum(heads[q] == heads[queue] for q in rest),
            )
