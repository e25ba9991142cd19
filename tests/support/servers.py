"""Servers that tests start for themselves on spare loopback ports, and so may kill."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path

import psutil
import pytest
from django.db import Error, connection

from tests.support.driving import wait_until

HOST = "127.0.0.1"
PLACES = [os.environ["PATH"], "/usr/sbin", *sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True)]


def program(name, *first_places):
    if found := shutil.which(name, path=os.pathsep.join([*first_places, *PLACES])):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


def spare_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def connected_to(changes):
    """Point Django, and the workers started meanwhile, at another server."""
    before = dict(connection.settings_dict)
    connection.close()
    connection.settings_dict.update(changes)
    try:
        yield
    finally:
        connection.close()
        connection.settings_dict.update(before)


def answers(changes):
    probe = type(connection._connections["default"])(connection.settings_dict | changes)
    try:
        probe.ensure_connection()
    except Error:
        return False
    probe.close()
    return True


class Server:
    def __init__(self):
        self.port = spare_port()
        self.folder = Path(tempfile.mkdtemp(prefix="queuety-server-"))
        self.user = "nobody" if os.geteuid() == 0 else None  # They refuse to run as root.
        if self.user:
            shutil.chown(self.folder, self.user)
        self.process = None

    def run(self, *command):
        subprocess.run(command, user=self.user, cwd=self.folder, check=True, capture_output=True)

    def start(self):
        wait_until(self._launch_or_answer, seconds=90)
        return self

    def _launch_or_answer(self):
        if self.process is None or self.process.poll() is not None:
            with (self.folder / "log").open("a") as log:
                self.process = subprocess.Popen(
                    self.command(), user=self.user, cwd=self.folder, stdout=log, stderr=log
                )
        return answers(self.settings)

    def crash(self):
        if self.process and self.process.poll() is None:
            main = psutil.Process(self.process.pid)
            main.suspend()
            for process in [*main.children(recursive=True), main]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error):
        self.crash()
        shutil.rmtree(self.folder, ignore_errors=True)


class PostgreSQL(Server):
    """Runs the programs of the server that Django is connected to, if this machine has them."""

    def __init__(self, standby_of=None):
        super().__init__()
        self.programs = ask("SELECT setting FROM pg_config WHERE name = 'BINDIR'")
        address = {"HOST": HOST, "PORT": self.port, "OPTIONS": {"sslmode": "disable"}}
        self.settings = address | {"NAME": "postgres", "USER": "postgres", "PASSWORD": ""}
        if standby_of:
            source = ["-h", HOST, "-p", str(standby_of.port), "-U", "postgres"]
            self.run(
                program("pg_basebackup", self.programs), *source, "-D", "data", "-R", "-c", "fast"
            )
        else:
            self.run(
                program("initdb", self.programs),
                "-D",
                "data",
                "-U",
                "postgres",
                "-A",
                "trust",
                "-N",
                "-EUTF8",
            )

    def command(self):
        return [
            program("postgres", self.programs),
            "-D",
            "data",
            "-h",
            HOST,
            "-p",
            str(self.port),
            "-k",
            "",
        ]

    def promote(self):
        self.run(program("pg_ctl", self.programs), "promote", "-D", "data", "--wait")


class MySQL(Server):
    """MySQL or MariaDB, whichever Django is connected to, and with the same programs."""

    def __init__(self):
        super().__init__()
        address = {"HOST": HOST, "PORT": self.port, "OPTIONS": {}}
        self.settings = address | {"NAME": "test", "USER": "root", "PASSWORD": ""}
        name = "mariadbd" if connection.mysql_is_mariadb else "mysqld"
        server = program(name, os.path.join(ask("SELECT @@basedir"), "sbin"))
        base = Path(server).parents[1]
        place = ["--no-defaults", f"--basedir={base}", f"--datadir={self.folder}/data"]
        if connection.mysql_is_mariadb:
            self.server = [server, *place, "--innodb-log-file-size=16M"]
            install = program("mariadb-install-db", str(base / "bin"))
            self.run(install, *self.server[1:], "--auth-root-authentication-method=normal")
        else:
            self.server = [server, *place, "--secure-file-priv=NULL", "--skip-log-bin"]
            self.run(*self.server, "--initialize-insecure")
            (self.folder / "init.sql").write_text("CREATE DATABASE IF NOT EXISTS test;\n")
            self.server += ["--mysqlx=OFF", f"--init-file={self.folder}/init.sql"]

    def command(self):
        address = [f"--bind-address={HOST}", f"--port={self.port}"]
        return [*self.server, *address, f"--socket={self.folder}/socket"]


class PgBouncer(Server):
    """In transaction mode, in front of the database that Django is connected to."""

    def __init__(self, pool_size=25):
        super().__init__()
        behind = connection.settings_dict
        self.settings = {"HOST": HOST, "PORT": self.port}
        names = ("HOST", "PORT", "USER", "PASSWORD")
        target = " ".join(f"{name.lower()}={behind[name]}" for name in names if behind[name])
        (self.folder / "pgbouncer.ini").write_text(
            "[databases]\n"
            f"* = {target}\n"
            "[pgbouncer]\n"
            f"listen_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {pool_size}\n"
            "server_login_retry = 1\n"
        )

    def command(self):
        return [program("pgbouncer"), "pgbouncer.ini"]


def drop_other_connections():
    """Ends every connection to the test's database but the caller's."""
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE datname = current_database() AND pid <> pg_backend_pid()"
            )
            return
        cursor.execute(
            "SELECT id FROM information_schema.processlist "
            "WHERE db = database() AND id <> connection_id()"
        )
        for (other,) in cursor.fetchall():
            with suppress(Error):
                cursor.execute("KILL %s", [other])
