"""10,000 workflows of one step, to set beside as many that expire."""

import queuety

from driver import Kind
from drivers import queuety as plain
from drivers.queuety_expiring import PLAN, handle


class Peer(plain.Peer):
    plans = {"postgres": PLAN, "sqlite": PLAN}

    def enqueue_bulk(self, kind: Kind, ids: range) -> None:
        queuety.workflow("one step").then(handle).dispatch_many([{"id": i} for i in ids])
