"""queuety with `--processes 2`, and each step in the transaction that records it."""

import queuety

from driver import STEPS, run_step
from drivers import queuety as plain

flow = queuety.workflow("workflow")
for _ in range(STEPS):
    flow = flow.then(run_step, atomic=True)


class Peer(plain.Peer):
    plans = {"postgres": {"orm": {"n": 1500, "children": 2}}}
    flow = flow
