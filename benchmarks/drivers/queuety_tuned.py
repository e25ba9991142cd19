"""queuety with `--processes 2`."""

from drivers import queuety

TWO = {workload: plan | {"children": 2} for workload, plan in queuety.DRAINS.items()}


class Peer(queuety.Peer):
    plans = {"postgres": TWO, "mariadb": TWO}
