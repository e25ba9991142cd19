"""The pytest plugin, which pytest finds by itself."""

from collections.abc import Iterator

import pytest

from queuety.testing import Simulator


@pytest.fixture
def queuety_sim(db: None) -> Iterator[Simulator]:
    """A worker in the test's own thread and transaction, on a clock that the test moves."""
    with Simulator() as simulator:
        yield simulator
