"""MySQL and MariaDB. Their reset is a command of the protocol, and takes a round trip."""

from contextlib import closing
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from queuety.db.resets.base import Reset

_COM_RESET_CONNECTION = 0x1F
_MULTI_STATEMENTS = 1 << 16
_IN_TRANSACTION = 1


class MySQLReset(Reset):
    """Resets the session, and repeats the statements that set it up."""

    def __init__(self, connection: BaseDatabaseWrapper, driver: Any) -> None:
        super().__init__(connection, driver)
        self._given = given = connection.get_connection_params()
        # These are what the driver has run while it connected.
        collation = f" COLLATE {given['collation']}" if given.get("collation") else ""
        self._set_up: list[Any] = [f"SET NAMES {driver.character_set_name()}{collation}"]
        self._set_up.append(self._restoring_role())
        if mode := given.get("sql_mode"):
            self._set_up.append(f"SET sql_mode = '{mode}'")
        if command := given.get("init_command"):
            self._set_up.append(command)
        self._is_recording = True
        self._expects_djangos_sql = self._has_other_sql = False
        driver.query = self._query

    def _restoring_role(self) -> str:
        """Return the statement that sets the present role, which a reset leaves as a job set it."""
        # Django queries the server to find this out, which must come before the recording starts.
        if not self.connection.mysql_is_mariadb:  # type: ignore[attr-defined]
            return "SET ROLE DEFAULT"
        with closing(self.driver.cursor()) as cursor:
            cursor.execute("SELECT CURRENT_ROLE()")
            [role] = cursor.fetchone()
        return f"SET ROLE `{role.replace('`', '``')}`" if role else "SET ROLE NONE"

    def _query(self, sql: object, *args: Any, **kwargs: Any) -> Any:
        self.is_used = True
        self._has_other_sql |= not self._expects_djangos_sql
        self._expects_djangos_sql = False
        result = type(self.driver).query(self.driver, sql, *args, **kwargs)
        if self._is_recording:
            self._set_up.append(sql)
        return result

    def note_cursor(self, is_djangos: bool) -> None:
        self._expects_djangos_sql = is_djangos

    def may_have_transaction(self) -> bool:
        # The ORM's statements cannot begin one, even through a trigger or a stored function.
        # PyMySQL's `begin` does not go through `query`, but that driver keeps the server's status.
        has_begun = getattr(self.driver, "server_status", 0) & _IN_TRANSACTION
        return bool(self._has_other_sql or has_begun or not self.driver.get_autocommit())

    def end_set_up(self) -> None:
        self._is_recording = self._has_other_sql = self.is_used = False
        if self.driver.client_flag & _MULTI_STATEMENTS:
            encoding = self.driver.encoding
            texts = [s.encode(encoding) if isinstance(s, str) else s for s in self._set_up]
            self._set_up = [b"\n;".join(text.rstrip(b"; \n") for text in texts)]

    def end_job(self) -> bool:
        driver, given = self.driver, self._given
        database, has_option_file = given.get("database"), "read_default_file" in given
        if not database or (has_option_file and hasattr(driver, "change_user")):
            return False  # Only the driver knows the database, or the password.
        if hasattr(driver, "change_user"):  # This is the only reset that mysqlclient offers.
            driver.change_user(given.get("user", ""), given.get("password", ""), database)
        else:
            driver._execute_command(_COM_RESET_CONNECTION, b"")
            driver._read_ok_packet()
            driver.select_db(database)
        with closing(driver.cursor()) as cursor:
            for sql in self._set_up:
                cursor.execute(sql)
                while cursor.nextset():
                    pass
        driver.autocommit(self.connection.autocommit)
        self._has_other_sql = self.is_used = False
        return True
