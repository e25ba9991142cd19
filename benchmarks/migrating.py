"""For how long the migrations since the last release hold up other work, beside many jobs.

Usage: DATABASE_URL=<an empty PostgreSQL database> python benchmarks/migrating.py [JOBS]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from django.core.management import call_command
from django.db import connection

from project import set_up_empty_database

COLUMNS = (
    "visit, step_name, role, lane, queue, priority, status, attempts, crashes, ready, run_at, "
    "created_at, handler, options"
)
#: One job in ten is ready, and they fell due in another order than that of their ids.
FILL = f"""
INSERT INTO queuety_job ({COLUMNS})
SELECT 0, '', 'job', 'shared', 'default', 0,
    CASE WHEN n %% 10 = 0 THEN 'pending' ELSE 'completed' END,
    0, 0, NULLIF(n %% 10 = 0, FALSE), now() - n %% 9973 * interval '1 s', now(), 'a.b', '{{}}'
FROM generate_series(1, %s) n
"""
FIRST = (
    "SELECT id FROM queuety_job WHERE ready = TRUE AND lane = 'shared' AND queue = 'default' "
    "ORDER BY priority DESC, {} run_at, id LIMIT 5000"
)


def migrate() -> None:
    call_command("migrate", verbosity=0)
    connection.close()


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    call_command("migrate", "queuety", "0001", verbosity=0)
    with connection.cursor() as cursor, ThreadPoolExecutor(1) as pool:
        cursor.execute(FILL, [int(sys.argv[1]) if sys.argv[1:] else 10_000_000])
        cursor.execute("ANALYZE queuety_job")
        before = cursor.execute(FIRST.format("")).fetchall()
        began, longest, migration = time.monotonic(), 0.0, pool.submit(migrate)
        while not migration.done():  # Dispatch as the release does.
            asked_at = time.monotonic()
            cursor.execute(FILL, [10])
            longest = max(longest, time.monotonic() - asked_at)
            time.sleep(0.005)
        migration.result()
        took = time.monotonic() - began
        if cursor.execute(FIRST.format("tenant, rank_at,")).fetchall() != before:
            raise SystemExit("The waiting jobs have changed their order.")
    print(
        f"The migrations took {took:.1f} s, and the longest write waited {longest * 1000:.0f} ms."
    )
