"""The chunks of a workflow's stream."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from queuety.batched import batched
from queuety.db.backends.base import PRIMARY, Database, Lock
from queuety.db.records import UNSAVED, ChunkRecord, JobRecord
from queuety.db.tables import CHUNKS, JOBS, WORKFLOWS
from queuety.statuses import ENDED, Role

_INDEX = "queuety_chunk_workflow"
PAGE = 200
CURSORS_AT_ONCE = 50


@dataclass(frozen=True, slots=True)
class Cursor:
    """A place in a workflow's stream. `position` is that of the last chunk that has been read."""

    workflow_id: int
    position: int


@dataclass(frozen=True, slots=True)
class StoredChunk:
    position: int
    step: str
    job_id: int
    attempt: int
    encoded_value: str


@dataclass(frozen=True, slots=True)
class Page:
    """The chunks that follow a cursor, and how the stream stood just before they were read."""

    chunks: Sequence[StoredChunk]
    last_position: int
    has_ended: bool


def append(db: Database, job: JobRecord, attempt: int, encoded: str) -> bool:
    """Store a chunk. Return False, and store nothing, if the claim or the workflow has moved on."""
    # The workflow's lock keeps a claim from being taken back, and puts branches' chunks in order.
    sql = f"SELECT visit FROM {WORKFLOWS.name} WHERE id = %s {db.locking(Lock.WAIT)}"
    if [*db.fetch(sql, [job.workflow_id])] != [(job.visit,)] and job.role is Role.STEP:
        return False
    [(token, last)] = db.fetch(
        f"SELECT (SELECT token FROM {JOBS.name} WHERE id = %s), (SELECT position FROM "
        f"{CHUNKS.name} WHERE workflow_id = %s ORDER BY position DESC LIMIT 1)",
        [job.id, job.workflow_id],
    )
    if token == job.token:
        chunk = ChunkRecord(UNSAVED, job.workflow_id or 0, (last or 0) + 1, job.id, encoded)
        db.insert(CHUNKS, [chunk], attempt=attempt)
    return bool(token == job.token)


def of_job(db: Database, job: JobRecord) -> list[ChunkRecord]:
    where = "workflow_id = %s AND job_id = %s ORDER BY position"
    return db.select(CHUNKS, _INDEX, where, [job.workflow_id, job.id])


def last_attempt(db: Database, job: JobRecord) -> int:
    """Return the attempt that a job's latest chunk came from, or 0 if the job has no chunk."""
    source = db.source(CHUNKS, _INDEX, "workflow_id = %s AND job_id = %s ORDER BY position DESC")
    sql = f"SELECT COALESCE(attempt, 1) FROM {source} LIMIT 1"
    found = db.fetch(sql, [job.workflow_id, job.id])
    return int(found[0][0]) if found else 0


def pages(db: Database, cursors: Collection[Cursor]) -> Iterator[tuple[Cursor, Page | None]]:
    """Yield the page that follows each cursor, or None if its workflow has been deleted.

    One statement finds the streams that have more chunks, and only those streams are read.
    """
    ends = _ends(db, {cursor.workflow_id for cursor in cursors})
    behind = []
    for cursor in cursors:
        if (end := ends.get(cursor.workflow_id)) and end.last_position > cursor.position:
            behind.append(cursor)
        else:
            yield cursor, end
    for some in batched(behind, CURSORS_AT_ONCE):
        for cursor, found in zip(some, _chunks_after(db, some), strict=True):
            # Positions have no gaps, except while retention is deleting the workflow.
            is_whole = found and found[-1].position == cursor.position + len(found)
            yield cursor, replace(ends[cursor.workflow_id], chunks=found) if is_whole else None


def _ends(db: Database, ids: Collection[int]) -> dict[int, Page]:
    """Return an empty page for each workflow. In one statement, no chunk can come after an end."""
    if not ids:
        return {}
    where = f"workflow_id = run.id {db.correlated_order('workflow_id DESC', 'position DESC')}"
    last = f"(SELECT position FROM {db.source(CHUNKS, _INDEX, where)} LIMIT 1)"
    among, params = db.among_bound(ids)
    source = f"{WORKFLOWS.name} run {db.index_hint(PRIMARY)} WHERE id {among}"
    rows = db.fetch_many(["id", "status", last], source, params)
    return {row_id: Page((), position or 0, status in ENDED) for row_id, status, position in rows}


def _chunks_after(db: Database, cursors: Sequence[Cursor]) -> list[list[StoredChunk]]:
    one_range = (
        "SELECT {:d} AS n, position, job_id, attempt, encoded_value "
        f"FROM {CHUNKS.name} {db.index_hint(_INDEX)} "
        "WHERE workflow_id = %s AND position > %s AND position <= %s"
    )
    step = f"COALESCE((SELECT step_name FROM {JOBS.name} job WHERE job.id = job_id), '')"
    rows = db.fetch_many(
        ["n", "position", step, "job_id", "COALESCE(attempt, 1)", "encoded_value"],
        f"({' UNION ALL '.join(map(one_range.format, range(len(cursors))))}) AS ranges",
        [each for c in cursors for each in (c.workflow_id, c.position, c.position + PAGE)],
    )
    found: list[list[StoredChunk]] = [[] for _ in cursors]
    for n, *columns in sorted(map(tuple, rows)):
        found[n].append(StoredChunk(*columns))
    return found
