"""Replaces the command with which Django empties the database after a test that commits."""

from django.core.management.color import no_style
from django.core.management.commands import flush
from django.db import connections

#: `migrate` fills these and no test changes them, so they need not be emptied and filled again.
KEPT = {"auth_permission", "django_content_type"}
#: PostgreSQL deletes a few rows far sooner than it truncates, which makes a file for each index.
LARGE = "SELECT relname FROM pg_class WHERE relname = ANY(%s) AND pg_relation_size(oid) > 100000"


class Command(flush.Command):
    def handle(self, database, **options):
        connection = connections[database]
        tables = sorted(set(connection.introspection.django_table_names(True, False)) - KEPT)
        if connection.vendor != "postgresql":
            statements = connection.ops.sql_flush(no_style(), tables)
        else:
            large = [name for (name,) in connection.cursor().execute(LARGE, [tables])]
            statements = connection.ops.sql_flush(no_style(), large, allow_cascade=True)
            statements.append("; ".join(f"DELETE FROM {table}" for table in tables))
        connection.ops.execute_sql_flush(statements)
