"""Measure what each special path is worth, by turning it off alone.

A path stays only if that costs 20% on work whose handlers do something, or on latency.

    python paths.py postgresql://postgres@127.0.0.1/postgres [NAME ...]
"""

import argparse
import statistics

from driver import Settings
from run import measure

ROWS = {"n": 600}
ATOMIC = {"n": 500, "children": 2, "step": {"atomic": True}}
#: The work on which each path helps most: what it is, its workload in `run.py`, and its settings.
WORK: dict[str, tuple[str, Settings]] = {
    "rows": ("orm", ROWS),
    "rows, one at a time": ("orm", {"n": 200, "step": {"concurrency": 1}}),
    "rows, from a function": ("orm", ROWS | {"function": True}),
    "children, from a function": ("children", ROWS | {"function": True}),
    "atomic rows": ("orm", ATOMIC),
    "an input of 100 kB": ("input", {"n": 400}),
    "a dispatch": ("enqueue-workflow", {"n": 1500}),
}
PATHS = {
    "prefetch": "rows",
    "next steps": "rows",
    "claiming at admission": "rows, one at a time",
    "last batch": "atomic rows",
    "one statement": "a dispatch",
    "shared prepare": "a dispatch",
    "state changes": "an input of 100 kB",
    "going on in memory": "rows, from a function",
    "recent visits": "children, from a function",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("postgres", metavar="URL")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PATHS))
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    for work, (workload, settings) in WORK.items():
        names = [name for name in args.names or PATHS if PATHS[name] == work]
        runs: dict[str, list[float]] = {name: [] for name in ("", *names)}
        for _ in range(args.runs if names else 0):
            for name, found in runs.items():
                figures = measure(
                    "_paths", "postgres", vars(args), workload, settings | {"without": name}
                )
                unit, value = next(iter(figures.items()))
                found.append(value)
        for name in names:
            usual, without = statistics.median(runs[""]), statistics.median(runs[name])
            cost = 1 - without / usual
            print(f"{name}, on {work}: {usual:,.1f} {unit}, {without:,.1f} without ({cost:.0%})")


if __name__ == "__main__":
    main()
