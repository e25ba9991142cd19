"""A week of made-up tickets, played on the simulator so that the admin has clocks to show."""

import random
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import partial
from itertools import cycle

import queuety
from example_project.helpdesk.workflows import office, solve_ticket
from queuety.testing import Simulator

DAYS = 7
TICKETS = 24
ACCOUNTS = ("acme", "globex", "initech")
TOPICS = ("A parcel is late", "An invoice is wrong", "A refund has not arrived", "Cannot log in")


class Desk:
    """Plans every ticket's messages, and sends each when its time comes."""

    def __init__(self, sim: Simulator) -> None:
        self.sim, chance, start = sim, random.Random(7), sim.now
        self.agenda: list[tuple[datetime, Callable[[], object]]] = []
        self.runs: dict[int, int] = {}
        for n in range(TICKETS):
            waits = [chance.lognormvariate(0.4, 0.8) for _ in range(chance.choice([1, 3, 3, 5]))]
            self.plan(n + 1, start + timedelta(days=DAYS * n / TICKETS), waits, is_solved=True)
        # Whatever the day of the week, one of these is missed, one is paused and one is running.
        self.plan(101, start + timedelta(days=1), [1, 3], is_solved=False)
        self.plan(102, start + timedelta(days=2), [2, 4, 3], is_solved=False)
        self.plan(103, start + timedelta(days=DAYS, minutes=-40), [], is_solved=False)
        self.agenda.sort(key=lambda entry: entry[0])

    def plan(self, number: int, at: datetime, waits: Sequence[float], *, is_solved: bool) -> None:
        """`waits` has the working hours that the agent and the customer take, in turn."""
        self.agenda.append((at, partial(self.open, number)))
        for n, (hours, sender) in enumerate(zip(waits, cycle(["agent", "customer"])), 1):
            at, says = (
                office.add(at, hours=hours),
                "solved" if is_solved and n == len(waits) else "asked",
            )
            self.agenda.append((at, partial(self.send, number, sender, says)))

    def open(self, number: int) -> None:
        with queuety.tenant(ACCOUNTS[number % len(ACCOUNTS)]):
            self.runs[number] = solve_ticket.dispatch(number, TOPICS[number % len(TOPICS)])

    def send(self, number: int, sender: str, says: str) -> None:
        queuety.signal(self.runs[number], sender, says)

    def work_until(self, end: datetime) -> None:
        while self.agenda and self.agenda[0][0] <= end:
            at, act = self.agenda.pop(0)
            self.sim.advance_to(max(at, self.sim.now))
            act()
        self.sim.advance_to(max(end, self.sim.now))
