"""The durable functions that this process keeps in memory between their steps."""

import atexit
from collections import OrderedDict
from typing import NamedTuple

from queuety.db import database
from queuety.db.records import JobRecord
from queuety.jobs import large_values
from queuety.worker.functions.background import Periodic
from queuety.worker.functions.execution import Execution

MAX_FUNCTIONS = 10_000
MAX_BYTES = 64 * 2**20
#: No function counts for more than this, or a large one would be replayed at every step.
MAX_BYTES_OF_ONE = MAX_BYTES // 16
SWEEP_SECONDS = 5.0
#: After this many sweeps without a step, a function is kept only if it is small. Its run may have
#: ended, or gone on in another process, and nothing tells this process so.
IDLE_SWEEPS = 6
SMALL_BYTES = 2**16


class Entry(NamedTuple):
    execution: Execution
    #: The step that it has asked for has this visit, or a later one.
    visit: int
    size: int
    sweep: int


class Cache:
    """Taking a function removes it, so that only one thread at a time can run it."""

    def __init__(self) -> None:
        self._sweeper = Periodic("queuety-function-cache", SWEEP_SECONDS, self.sweep)
        self._entries = OrderedDict[int, Entry]()
        self._size = self._sweeps = 0

    def __len__(self) -> int:
        return len(self._entries)

    def peek(self, workflow_id: int) -> Entry | None:
        return self._entries.get(workflow_id)

    def arguments_of(self, job: JobRecord) -> str:
        """Return a job's whole arguments. Its function may have them, which saves a query."""
        if not large_values.is_shortened(job):
            return job.arguments or ""
        if entry := self.peek(job.workflow_id or 0):
            token, arguments = entry.execution.latest_call
            if token == job.payload:
                return arguments
        db = database()
        return db.through_outages(lambda _: large_values.whole_arguments(db, job, to_run=True))

    def take(self, workflow_id: int) -> Entry | None:
        with self._sweeper.lock:
            entry = self._entries.pop(workflow_id, None)
            self._size -= entry.size if entry else 0
        return entry

    def put(self, workflow_id: int, execution: Execution, visit: int) -> None:
        entry = Entry(execution, visit, min(execution.size(), MAX_BYTES_OF_ONE), self._sweeps)
        with self._sweeper.lock:
            self._sweeper.want()
            dropped = [known] if (known := self._entries.pop(workflow_id, None)) else []
            self._entries[workflow_id] = entry
            self._size += entry.size - (known.size if known else 0)
            while len(self._entries) > MAX_FUNCTIONS or self._size > MAX_BYTES:
                dropped.append(self._entries.popitem(last=False)[1])
                self._size -= dropped[-1].size
        for each in dropped:  # This runs users' code, so the lock must be free.
            each.execution.close()

    def drop(self, workflow_id: int) -> None:
        if entry := self.take(workflow_id):
            entry.execution.close()

    def sweep(self) -> bool:
        """Drop the large functions that have become idle. Return whether more may become so."""
        with self._sweeper.lock:
            self._sweeps += 1
            entries, idle_since = list(self._entries.items()), self._sweeps - IDLE_SWEEPS
        for workflow_id, entry in entries:
            if entry.sweep == idle_since and entry.execution.size(afresh=True) > SMALL_BYTES:
                self.drop(workflow_id)
        return any(entry.sweep > idle_since for _, entry in entries)

    def clear(self) -> None:
        for workflow_id in list(self._entries):
            self.drop(workflow_id)


cache = Cache()

# Otherwise Python would close them as it exits, when their `finally` blocks have no scope.
atexit.register(cache.clear)
