"""A durable function, with more processes or threads."""

from drivers import queuety_function, queuety_tuned

TWO = {"workflows": queuety_function.DRAIN["workflows"] | {"children": 2}}


class Peer(queuety_function.Peer):
    plans = {"postgres": TWO | queuety_tuned.REAL_WORK, "sqlite": TWO, "mariadb": TWO, "mysql": TWO}
