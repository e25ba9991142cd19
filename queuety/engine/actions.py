"""Doing what an operator has asked for exactly once, however often the request arrives."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from queuety import clock
from queuety.db import Database
from queuety.db.tables import table_name

#: A request can be repeated for this long. The admin refuses forms that are older.
REPEATABLE_FOR = timedelta(days=7)


def do_once(db: Database, digest: str, work: Callable[[], Any]) -> Any:
    """Run `work` unless it has run under this digest, and return its result, in JSON's types.

    A second caller waits for the first one's transaction. If `work` raises, nothing is recorded.
    """

    def attempt() -> Any:
        new = (digest, db.instant(clock.now()))
        db.upsert(table_name("Action"), ["digest", "created_at"], [new])
        action = db.rows("Action").filter(pk=digest)
        if earlier := action.select_for_update().get().result:
            return json.loads(earlier)
        action.update(result=json.dumps(result := work()))
        return result

    return db.transact(attempt)


def forget_old(db: Database) -> None:
    """Delete the actions whose forms have expired, allowing a day for hosts whose clocks differ."""
    old = db.rows("Action").filter(created_at__lt=clock.now() - REPEATABLE_FOR - timedelta(days=1))
    if old.exists():
        old.delete()
