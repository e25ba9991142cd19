"""The CPU that a long chain costs to build, to dispatch and to run, on a worker with default flags.

Usage: DATABASE_URL=<an empty database> python benchmarks/chains.py [LENGTH ...]
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import psutil
import queuety

from project import set_up_empty_database, worker

LENGTHS = (100, 1000, 10_000)
#: Shorter chains are repeated until they have made this many steps.
STEPS = 3000

_numbers = count()


@queuety.job
def double(n: int) -> int:
    return 2 * n


def add_one(state: dict[str, int]) -> dict[str, int]:
    return {"n": state.get("n", 0) + 1}


def chain_of_calls(length: int) -> Any:
    from chains import double  # A worker cannot import this script as `__main__`.

    calls = [double.call(n) for n in range(length)]
    chain = queuety.chain(calls[:1000], name=f"chain {next(_numbers)}")
    for call in calls[1000:]:
        chain = chain.then(call)
    return chain


def builder_of_steps(length: int) -> Any:
    from chains import add_one

    flow = queuety.workflow(f"builder {next(_numbers)}")
    for _ in range(length):
        flow = flow.then(add_one)
    return flow


def cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    supervisor = psutil.Process(process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in [supervisor, *supervisor.children()])


def measure(build: Callable[[int], Any], length: int, process: subprocess.Popen[bytes]) -> None:
    """Each chain has a new name, so that its definition is compiled, stored and read afresh."""
    from queuety.models import Workflow

    building, dispatching, before = [], [], cpu_seconds(process)
    for _ in range(rounds := max(1, STEPS // length)):
        began = time.process_time()
        chain = build(length)
        building.append((built := time.process_time()) - began)
        run = Workflow.objects.filter(pk=chain.dispatch())
        dispatching.append(time.process_time() - built)
        while run.filter(status="running").exists():
            time.sleep(0.05)
        if not run.filter(status="completed", visit=length).exists():
            raise SystemExit("The chain did not complete.")
    running = (cpu_seconds(process) - before) / rounds
    parts = (statistics.median(building), statistics.median(dispatching), running)
    shown = ", ".join(f"{1000 * seconds:,.1f}" for seconds in parts)
    print(f"{build.__name__} of {length:,}: {shown} ms to build, dispatch and run", flush=True)


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    with worker() as working:
        time.sleep(2)
        for kind in (chain_of_calls, builder_of_steps):
            for each_length in map(int, sys.argv[1:] or LENGTHS):
                measure(kind, each_length, working)
