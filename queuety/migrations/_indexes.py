"""Builds indexes while their tables are in use. A migration that does so has `atomic = False`."""

from typing import Any

from django.db import migrations, models

_SCHEMA = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass(%s)"
_COLUMNS_IF_VALID = (
    "SELECT pg_get_indexdef(indexrelid, n, true) FROM pg_index, generate_series(1, indnatts) n "
    "WHERE indexrelid = to_regclass(%s) AND indisvalid ORDER BY n"
)
_INDEX_IF_IT_EXISTS = (
    "SELECT DISTINCT index_name FROM information_schema.statistics "
    "WHERE table_schema = DATABASE() AND table_name = %s AND index_name = %s"
)


class BuildIndex(migrations.AddIndex):
    """Adds an index, in the place of any that has the same name.

    Queries name their index on SQLite, MySQL and MariaDB, so the name must stay.
    """

    def state_forwards(self, app_label: str, state: Any) -> None:
        state.remove_index(app_label, self.model_name_lower, self.index.name)
        super().state_forwards(app_label, state)

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        if not self.allow_migrate_model(schema_editor.connection.alias, model):
            return
        name = self.index.name
        if wanted := next((each for each in model._meta.indexes if each.name == name), None):
            build_index(schema_editor, model, wanted)
        else:
            _drop(schema_editor, model, f"{name}_new")
            _drop(schema_editor, model, name)

    database_backwards = database_forwards


def build_index(editor: Any, model: Any, index: models.Index) -> None:
    """Build the index under another name, and then let it replace the one that has its name."""
    name, new = index.name, index.clone()
    new.name = f"{name}_new"
    if editor.connection.vendor == "postgresql":
        new_name = _in_schema(editor, model, new.name)
        columns = [model._meta.get_field(field).column for field, _ in index.fields_orders]
        # If an earlier run stopped after the build, queries may have only the new index left.
        if _fetch(editor, _COLUMNS_IF_VALID, new_name) != columns:
            _drop(editor, model, new.name)
            editor.add_index(model, new, concurrently=True)
        _drop(editor, model, name)
        editor.execute(f"ALTER INDEX {new_name} RENAME TO {name}", None)
    elif editor.connection.vendor == "mysql":
        _drop(editor, model, new.name)
        editor.add_index(model, new)
        _drop_and_alter(editor, model, name, f"RENAME INDEX {new.name} TO {name}")
    else:
        _drop(editor, model, name)
        editor.add_index(model, index)


def _drop(editor: Any, model: Any, name: str) -> None:
    if editor.connection.vendor == "postgresql":
        editor.execute(f"DROP INDEX CONCURRENTLY IF EXISTS {_in_schema(editor, model, name)}", None)
    elif editor.connection.vendor == "mysql":
        _drop_and_alter(editor, model, name)
    else:
        editor.execute(f"DROP INDEX IF EXISTS {name}")


def _drop_and_alter(editor: Any, model: Any, name: str, *changes: str) -> None:
    """Drop an index if it exists, and make other changes to its table in the same statement."""
    table = model._meta.db_table
    if editor.connection.mysql_is_mariadb:
        changes = (f"DROP INDEX IF EXISTS {name}", *changes)
    elif _fetch(editor, _INDEX_IF_IT_EXISTS, table, name):
        changes = (f"DROP INDEX {name}", *changes)
    if changes:
        editor.execute(f"ALTER TABLE {table} {', '.join(changes)}")


def _in_schema(editor: Any, model: Any, name: str) -> str:
    """Prefix the table's schema, since PostgreSQL looks for a bare name in all of `search_path`."""
    return ".".join([*_fetch(editor, _SCHEMA, model._meta.db_table), name])


def _fetch(editor: Any, sql: str, *names: str) -> list[str]:
    with editor.connection.cursor() as cursor:
        cursor.execute(sql, names)
        return [value for (value,) in cursor.fetchall()]
