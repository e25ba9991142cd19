"""The ratios that queuety aims for. Each compares medians of one run."""

from collections.abc import Iterator, Mapping

Case = tuple[str, str, str]  # Workload, system, store.

OURS = ("queuety", "queuety_tuned")
FUNCTIONS = ("queuety_function", "queuety_function_tuned")
ENGINES = ("absurd", "django_absurd", "dbos")
REAL_PEERS = (*ENGINES, "celery")
ON_DJANGOS_CONNECTION = ("django_absurd", "django_tasks_db")
#: Its workloads, our systems and store, theirs and their store, and how many times better.
#: Their store is None if each peer has its own.
TARGETS = [
    *(
        (workload, systems, "postgres", REAL_PEERS, None, wanted)
        for workload, wanted in {
            "typical": 2,
            "network": 2,
            "orm": 2.5,
            "once": 2,
            "input": 2,
            "children": 4,
        }.items()
        for systems in (OURS, FUNCTIONS)
    ),
    ("workflows", OURS, "postgres", REAL_PEERS, None, 10),
    ("workflows", ["queuety"], "postgres", ENGINES, "postgres", 5),
    ("workflows", ["queuety"], "sqlite", ["dbos"], "sqlite", 25),
    ("workflows", ["queuety_function"], "postgres", ENGINES, "postgres", 5),
    ("workflows", ["queuety_function_tuned"], "postgres", ENGINES, "postgres", 8),
    ("workflows", ["queuety_function"], "sqlite", ["dbos"], "sqlite", 12),
    ("jobs", OURS, "postgres", ["pgqueuer"], "postgres", 2),
    ("jobs", ["queuety"], "postgres", ["pgqueuer"], "postgres", 1),
    ("jobs", OURS, "sqlite", ["huey"], "sqlite", 5),
    ("jobs", ["queuety_tasks"], "postgres", ["django_tasks_db"], "postgres", 5),
    ("jobs", ["queuety_tasks"], "sqlite", ["django_tasks_db"], "sqlite", 5),
    ("workflows", OURS, "mariadb", OURS, "postgres", 0.5),
    ("jobs", OURS, "mariadb", OURS, "postgres", 0.5),
    ("workflows", OURS, "mysql", OURS, "mariadb", 0.8),
    ("enqueue", OURS, "postgres", ON_DJANGOS_CONNECTION, "postgres", 2),
    ("enqueue", OURS, "sqlite", ON_DJANGOS_CONNECTION, "sqlite", 2),
    ("enqueue-workflow", OURS, "postgres", ENGINES, "postgres", 1),
    ("bulk", OURS, "postgres", ["pgqueuer"], "postgres", 1),
    ("latency", OURS, "postgres", ["pgqueuer"], "postgres", 1),
    ("latency", OURS, "sqlite", ["huey"], "sqlite", 2),
    ("lone", OURS, "postgres", ENGINES, "postgres", 1),
    ("lone", FUNCTIONS, "postgres", ENGINES, "postgres", 1),
    ("lone", OURS, "sqlite", ENGINES, "sqlite", 2),
    ("expiry", ["queuety_expiring"], "postgres", ["queuety_one_step"], "postgres", 0.5),
    ("expiry", ["queuety_expiring"], "sqlite", ["queuety_one_step"], "sqlite", 0.5),
]


def judge(medians: Mapping[Case, float]) -> Iterator[str]:
    paces = {
        case: 1 / figure if case[0] in ("latency", "lone") else figure
        for case, figure in medians.items()
    }

    def best(workload: str, systems: list[str], store: str | None) -> tuple[float, str, str] | None:
        found = [
            (pace, system, on)
            for (work, system, on), pace in paces.items()
            if work == workload
            and system in systems
            and store in (None, on)
            and (store or on != "sqlite")
        ]
        return max(found, default=None)

    for workload, systems, store, peers, their_store, wanted in TARGETS:
        ours, theirs = best(workload, systems, store), best(workload, peers, their_store)
        if ours and theirs:
            ratio = ours[0] / theirs[0]
            yield (
                f"{'met   ' if ratio >= wanted else 'MISSED'} {workload}: {ours[1]} on {store} is "
                f"{ratio:.2f} times {theirs[1]} on {theirs[2]}, for a target of {wanted}"
            )
