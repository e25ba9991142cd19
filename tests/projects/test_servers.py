"""Servers that Django accepts, and that queuety cannot work on."""

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, connections

from queuety.db import database
from queuety.db.backends.requirements import unmet_requirement
from tests.support import servers
from tests.support.driving import in_thread, only_on

pytestmark = only_on("mysql")


class StatementLogging(servers.MySQL):
    more = ("--log-bin=binlog", "--binlog-format=STATEMENT")

    def command(self):
        return [*super().command(), *self.more]


@pytest.fixture(scope="module")
def server(django_db_setup, django_db_blocker):
    with django_db_blocker.unblock():
        server = StatementLogging().__enter__()
    yield server
    server.__exit__()


def on(server, function, **options):
    """Call it in a new thread, because Django's connections remember what their server was."""
    with servers.connected_to(server.settings | {"OPTIONS": options}):
        return in_thread(function).result()


def assert_refused(reason):
    for command in (["check", "--database", "default"], ["migrate"], ["queuety_work", "--drain"]):
        with pytest.raises(CommandError, match=reason):
            call_command(*command)
    assert connections["default"].introspection.table_names() == []


def test_statement_logging_is_refused_by_check_migrate_and_the_worker(transactional_db, server):
    on(server, lambda: assert_refused("binlog_format=STATEMENT"))


def test_a_session_that_logs_rows_is_accepted_on_a_server_that_logs_statements(
    transactional_db, server
):
    def check():
        call_command("check", "--database", "default")

    on(server, check, init_command="SET binlog_format = 'MIXED'")


def test_a_storage_engine_without_transactions_is_refused(transactional_db, server):
    init_command = "SET binlog_format = 'ROW', default_storage_engine = MyISAM"
    on(server, lambda: assert_refused("uses MyISAM"), init_command=init_command)


def test_mysql_before_8_4_is_refused_by_its_own_version(transactional_db, monkeypatch):
    monkeypatch.setitem(vars(connections["default"]), "mysql_is_mariadb", False)
    monkeypatch.setitem(vars(connections["default"]), "display_name", "MySQL")
    monkeypatch.setitem(vars(connections["default"]), "mysql_version", (8, 0, 40))
    assert unmet_requirement(database()) == "queuety needs MySQL 8.4 or later."
    monkeypatch.setitem(vars(connections["default"]), "mysql_version", (8, 4, 0))
    assert unmet_requirement(database()) is None


def test_the_engine_of_tables_that_exist_counts_and_not_the_default(transactional_db):
    options = {"init_command": "SET default_storage_engine = MyISAM"}
    with servers.connected_to({"OPTIONS": connection.settings_dict["OPTIONS"] | options}):
        assert database().fetch("SELECT @@default_storage_engine")[0] == ("MyISAM",)
        call_command("check", "--database", "default")
