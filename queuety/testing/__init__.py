"""Tools for your own tests. They need the `testing` extra."""

from queuety.testing.simulator import Simulator

__all__ = ["Simulator"]
