"""Large outputs. Bytes and files go to a storage, and other values to the database."""

import json
import random
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from django.conf import settings
from django.core.files import File
from django.core.files.base import ContentFile
from django.core.files.storage import FileSystemStorage, Storage, storages
from django.db import transaction
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import QuerySet

from queuety import clock, codec
from queuety.batched import batched
from queuety.db import Database, database, jobs
from queuety.db.records import JobRecord
from queuety.exceptions import ArtifactNotFound, InvalidContext
from queuety.make_async import make_async
from queuety.statuses import Role
from queuety.text import brief, digest_of
from queuety.validation import as_id, valid_name

if TYPE_CHECKING:
    from queuety.models import Artifact

ALIAS = "queuety"
#: A file with no row is left for this long after its last write, since the row may be on its way.
ORPHAN_AGE = timedelta(days=1)
FOLDERS_AT_ONCE = 20
PATHS_AT_ONCE = 500
SAVE_ATTEMPTS = 3

_installations: dict[tuple[str, ...], str] = {}


def storage() -> Storage:
    """Return the storage for artifacts. It is never the default one, which is usually public."""
    if ALIAS in settings.STORAGES:
        return storages[ALIAS]
    folder = Path(getattr(settings, "BASE_DIR", "."), "queuety_artifacts")
    return FileSystemStorage(folder, file_permissions_mode=0o640, directory_permissions_mode=0o750)


def of(workflow_id: object) -> QuerySet["Artifact"]:
    return database().rows("Artifact").filter(workflow=as_id(workflow_id) or 0)


def put(job: JobRecord, key: str, content: Any) -> str | None:
    """Store an artifact, and return the path of its file if it has one.

    It takes no lock on the workflow, so an atomic step that calls it delays no expiry.
    """
    if not job.workflow_id:
        raise InvalidContext("Only a workflow has artifacts. A job can return its result.")
    db, key, workflow_id = database(), valid_name(key, "An artifact's key"), job.workflow_id
    path = encoded = None
    if (is_file := hasattr(content, "read")) or isinstance(content, bytes | bytearray):
        db.through_outages(lambda is_repeat: _installation(may_be_old=True))  # `_save` needs it.
        path = _save(workflow_id, File(content) if is_file else ContentFile(content))
    else:
        encoded = codec.encode(content, "the artifact")
    size = storage().size(path) if path else len(encoded or "")

    def take_back_if_erased() -> None:
        if not jobs.existing(db, [job.id]):
            of(workflow_id).delete()

    def write(is_repeat: bool) -> str | None:
        db.check_storable(encoded or "")
        same_key = of(workflow_id).filter(key=key).defer("encoded_value")
        # Deleting a second row for the same file would delete the file.
        stored = same_key.filter(path=path).first() if is_repeat and path else None
        if not (stored or _is_current(db, job)):
            discard([path])
            return None
        stored = stored or of(workflow_id).create(
            workflow_id=workflow_id,
            key=key,
            size=size,
            created_at=clock.now(),
            path=path,
            is_file=is_file,
            encoded_value=encoded,
        )
        same_key.filter(pk__lt=stored.pk).delete()
        if (job.tenant or job.subject_id is not None) and not db.commits_by_hand:
            db.after_commit(take_back_if_erased)
        return path

    return db.through_outages(write)


def _is_current(db: Database, job: JobRecord) -> bool:
    """Return whether the job is still this attempt's, and its workflow has not moved past it."""
    standing = jobs.claim_statuses(db, [job.id]).get(job.id)
    if not standing or standing.token != job.token:
        return False
    return job.role is not Role.STEP or standing.visit == job.visit


def discard(paths: Iterable[str | None]) -> None:
    """Delete files that no row has. One that is left behind does less harm than an error here."""
    for path in filter(None, paths):
        with suppress(Exception):
            delete(path)


def delete(path: str) -> None:
    storage().delete(path)
    _remove_if_empty(path.rpartition("/")[0])


def _remove_if_empty(folder: str) -> None:
    if folder and isinstance(files := storage(), FileSystemStorage):
        with suppress(OSError):
            Path(files.path(folder)).rmdir()


def _save(workflow_id: int, file: "File[Any]") -> str:
    name = f"{workflow_id}/{_installation(may_be_old=True)}{uuid4().hex}"
    for _ in range(SAVE_ATTEMPTS - 1):
        try:
            return storage().save(name, file)
        except FileNotFoundError as error:
            # Another process may remove the new folder as empty, before anything has been read.
            if Path(str(error.filename)).name not in name.split("/"):
                raise
    return storage().save(name, file)


def _installation(*, may_be_old: bool = False) -> str:
    """Return the start of this database's file names, since several may share one storage.

    It changes only if the database is made anew. A file that is saved under the old name is never
    swept, which is harmless, but a sweep must not delete by the old name.
    """
    connection = database().connection
    address = tuple(str(connection.settings_dict[key]) for key in ("HOST", "PORT", "NAME"))
    if not (may_be_old and address in _installations):
        recorder, migrated_at = MigrationRecorder(connection), None
        if recorder.has_table():
            applied = recorder.migration_qs.filter(app="queuety").order_by("pk")
            migrated_at = applied.values_list("applied", flat=True).first()
        _installations[address] = digest_of(*address, str(migrated_at))[:12]
    return _installations[address]


def sweep(*, dry_run: bool = False) -> Iterator[int]:
    """Delete this database's orphaned files, a few folders at a time, and yield how many went."""
    files = storage()
    if not (folders := [n for n in _listing(files, "")[0] if str(as_id(n)) == n]):
        return
    prefix = _installation()
    random.shuffle(folders)  # So that sweeps which are cut short reach every folder in the end.
    for some in batched(folders, FOLDERS_AT_ONCE):
        paths = _files_in(files, some, prefix)
        orphans = _orphans(files, some, paths) if paths else []
        if not dry_run:
            for path in orphans:
                delete(path)
            # In a project's own storage, an empty folder may not be ours.
            if ALIAS not in settings.STORAGES:
                for folder in some:
                    _remove_if_empty(folder)
        yield len(orphans)


def paths_of(workflow_ids: list[int]) -> set[str]:
    """Return the paths of workflows' files, including those whose rows were never written."""
    rows = database().rows("Artifact").filter(workflow__in=workflow_ids).exclude(path=None)
    own = set(rows.values_list("path", flat=True))
    found = _files_in(storage(), map(str, workflow_ids), _installation(may_be_old=True))
    return own.union(_unrecorded(found - own))


def _files_in(files: Storage, folders: Iterable[str], prefix: str) -> set[str]:
    ours = re.compile(prefix + "[0-9a-f]{32}")
    return {
        f"{f}/{name}" for f in folders for name in _listing(files, f)[1] if ours.fullmatch(name)
    }


def _unrecorded(paths: Iterable[str]) -> Iterator[str]:
    """Yield the paths that no artifact has. A fork's files are in the folder of its original."""
    for some in batched(paths, PATHS_AT_ONCE):
        rows = database().rows("Artifact").filter(path__in=some)
        yield from set(some).difference(rows.values_list("path", flat=True))


def _listing(files: Storage, folder: str) -> tuple[list[str], list[str]]:
    try:
        return files.listdir(folder)
    except (FileNotFoundError, NotImplementedError):
        return [], []


def _orphans(files: Storage, folders: list[str], paths: set[str]) -> list[str]:
    """Return the paths that no artifact has, and that nothing can still be writing."""
    db, ids = database(), list(map(int, folders))
    rows, claimed = db.rows("Artifact"), db.rows("Job").exclude(worker_id=None)
    # Jobs are read before artifacts, because an atomic step commits both at once.
    busy = set(map(str, claimed.filter(workflow__in=ids).values_list("workflow", flat=True)))
    paths = paths - set(rows.filter(workflow__in=ids).values_list("path", flat=True))
    old = [path for path in paths if path.partition("/")[0] not in busy and _is_old(files, path)]
    return list(_unrecorded(old))


def _is_old(files: Storage, path: str) -> bool:
    try:
        return files.get_modified_time(path).timestamp() < (clock.now() - ORPHAN_AGE).timestamp()
    except (FileNotFoundError, NotImplementedError):
        return False


@contextmanager
def copied_from(workflow_id: object) -> Iterator[Callable[[int], None]]:
    """Copy a workflow's artifacts, unlocked. Yield a function that saves them for a workflow id."""
    copies: list[Artifact] = []

    def give_to(new_id: int) -> None:
        for each in copies:
            each.pk, each.workflow_id = None, new_id
        of(new_id).bulk_create(copies, batch_size=10)

    try:
        for artifact in of(workflow_id).order_by("pk"):
            if artifact.path:
                with open_file(artifact) as file:
                    artifact.path = _save(artifact.workflow_id, file)
            copies.append(artifact)
        yield give_to
    except BaseException:
        discard(each.path for each in copies)
        raise


def find(workflow_id: object, key: str) -> "Artifact":
    if found := of(workflow_id).filter(key=valid_name(key, "An artifact's key")).last():
        return found
    raise ArtifactNotFound(f"Workflow {brief(workflow_id)} has no artifact {key!r}.")


def open_file(artifact: "Artifact") -> "File[bytes]":
    """Open an artifact for reading. A value that is in the database reads as JSON."""
    if not artifact.path:
        value = codec.decode(artifact.encoded_value or "")
        return ContentFile(json.dumps(value, default=codec.plain).encode())
    try:
        return storage().open(artifact.path)
    except FileNotFoundError:
        raise ArtifactNotFound(
            f"The file of the artifact {artifact.key!r} is not in this host's storage. "
            f"Give every host the same STORAGES[{ALIAS!r}]."
        ) from None


def get_artifact(id: int, key: str) -> Any:
    """Return an artifact. A file comes back open, in binary mode, for the caller to close."""
    artifact = find(id, key)
    if not artifact.path:
        return codec.decode(artifact.encoded_value or "")
    if artifact.is_file:
        return open_file(artifact)
    with open_file(artifact) as file:
        return file.read()


def delete_file(instance: "Artifact", using: str, **kwargs: object) -> None:
    if path := instance.path:
        transaction.on_commit(lambda: delete(path), using, robust=True)


aget_artifact = make_async(get_artifact)
