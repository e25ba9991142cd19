"""How fan-out, loops and parked workflows scale, on a worker with default flags.

Usage: DATABASE_URL=<an empty database> python benchmarks/language.py
"""

import statistics
import time
from itertools import pairwise

import queuety

from handlers import double, five
from project import megabytes, model, set_up_empty_database, worker
from worker import measure_idleness

ROUNDS = 10_000


def step(state: dict[str, int]) -> dict[str, int]:
    return {"n": state["n"] + 1, "more": state["n"] + 1 < ROUNDS}


def run(flow: queuety.WorkflowBuilder, states: list[dict[str, object]]) -> tuple[int, float, float]:
    """Returns the last workflow's id, the seconds from dispatch to end, and the peak in MB."""
    with worker() as process:
        time.sleep(2)
        began, peak = time.monotonic(), 0.0
        last = flow.dispatch_many(states)[-1]
        while model("Workflow").objects.filter(status="running").exists():
            peak = max(peak, megabytes(process))
            time.sleep(0.02)
        return last, time.monotonic() - began, peak


def measure_plain_steps() -> None:
    _, seconds, _ = run(five(), [{"n": 0}] * 10_000)
    print(f"plain steps: {50_000 / seconds:,.0f}/s")


def measure_for_each(count: int) -> None:
    # The delay leaves the fanning out to the worker, whose memory is watched.
    flow = queuety.workflow("fan").delay(0.001).for_each("xs", double, "ys")
    last, seconds, peak = run(flow, [{"xs": list(range(count))}])
    if queuety.workflow_status(last).state["ys"] != list(range(0, 2 * count, 2)):
        raise SystemExit("The results are wrong.")
    print(f"for_each of {count:,}: {seconds:.2f} s, {count / seconds:,.0f}/s, {peak:.0f} MB")


def measure_a_loop() -> None:
    flow = queuety.workflow("loop").then("benchmarks.language.step")
    last, _, _ = run(flow.repeat_while("step", "more", ROUNDS), [{"n": 0}])
    steps = model("Step").objects.filter(workflow=last, name="step")
    ends = steps.values_list("finished_at", flat=True)
    rounds = [(after - before).total_seconds() * 1000 for before, after in pairwise(ends)]
    first, final = statistics.median(rounds[:100]), statistics.median(rounds[-100:])
    print(f"a loop of {len(ends):,}: {first:.2f} ms a round at first, {final:.2f} ms at the end")


def measure_parked_workflows() -> None:
    flow = queuety.workflow("parked").wait_for_signal("go", timeout=86_400)
    flow.must_complete_within(days=2).dispatch_many([{}] * 100_000)
    print("with 100,000 parked workflows")
    measure_idleness()


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    measure_plain_steps()
    measure_for_each(10_000)
    measure_for_each(100_000)
    measure_a_loop()
    measure_parked_workflows()
