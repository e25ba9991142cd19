"""queuety with more processes or threads, and with django-tasks-db's options for dispatch."""

from drivers import queuety

TWO = {workload: plan | {"children": 2} for workload, plan in queuety.DRAINS.items()}
BUSY = {"children": 2, "threads": 1, "if_distant": {"threads": 16}}
REAL_WORK = {name: queuety.REAL_WORK[name] | BUSY for name in ("orm", "once", "input", "children")}
REAL_WORK["network"] = {"n": 2500, "threads": 64}
REAL_WORK["typical"] = {"n": 1200, "children": 2, "threads": 20, "if_distant": {"threads": 32}}
PREPARED = {"db_options": {"server_side_binding": True, "prepare_threshold": 2}}


class Peer(queuety.Peer):
    plans = {
        "postgres": TWO | REAL_WORK | {"enqueue": PREPARED | {"n": 5000}},
        "mariadb": TWO,
        "mysql": TWO,
        "sqlite": TWO,
    }
