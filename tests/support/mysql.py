"""Throwaway MariaDB and MySQL servers on loopback."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pymysql
from pymysql.constants import CLIENT

from support.mysql_dialect import for_mysql
from support.ports import free_port
from support.site import eventually

HINTS = {
    "mariadb": "MariaDB is not installed (on Debian, apt-get install mariadb-server-core mariadb-client)",
    "mysql": "MySQL is not installed: run `make mysql`, or name its mysqld in MYSQLD",
}
_LIFETIME = "4h"  # in case the tests are killed


def find_server(engine):
    """The program of "mariadb" or "mysql", or None."""
    if engine == "mariadb":
        return shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")
    return shutil.which(os.environ.get("MYSQLD") or Path(__file__).parents[2] / ".venv-mysql/bin/mysqld")


class Connection:
    """With the `execute` of the other drivers. It takes their quotes and statements, so tests can share SQL."""

    def __init__(self, url):
        parts = urlsplit(url)
        self.driver = pymysql.connect(
            host=parts.hostname,
            port=parts.port,
            user=parts.username,
            password=parts.password or "",
            database=parts.path[1:] or None,
            autocommit=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
            sql_mode="ANSI_QUOTES,PIPES_AS_CONCAT,NO_BACKSLASH_ESCAPES,STRICT_ALL_TABLES",
            init_command="SET /*M! max_recursive_iterations */ /*!80000 cte_max_recursion_depth */ = 1000000",
            ssl_disabled=True,
        )

    def execute(self, statement, parameters=None):
        cursor = self.driver.cursor()
        cursor.execute(for_mysql(statement), parameters)
        while cursor.description is None and cursor.nextset():
            pass
        return cursor

    def close(self):
        with suppress(pymysql.Error):
            self.driver.close()


class Server:
    """Its databases belong to `app`, a user with no global rights. `root` is the administrator."""

    def __init__(self, engine, *, fsync=False, options=()):
        self.engine, self.program, self.port = engine, find_server(engine), free_port()
        self.home = Path(tempfile.mkdtemp(prefix=f"gapless-{engine}-"))
        self._options = ["--no-defaults", f"--datadir={self.home}/data", *(["--user=root"] * (os.geteuid() == 0))]
        self._options += [f"--tmpdir={self.home}"]  # a server that starts would delete the others' temporary tables
        if engine == "mariadb":
            setup = ["mariadb-install-db", *self._options, "--auth-root-authentication-method=normal", "--skip-test-db"]
            self._options += [] if fsync else ["--debug-no-sync"]
        else:
            setup = [self.program, *self._options, "--initialize-insecure"]
            self._options += ["--mysqlx=0", "--log-bin-trust-function-creators", "--performance-schema=0"]
            self._options += [] if fsync else ["--sync-binlog=0"]
        self._options += [] if fsync else ["--innodb-flush-log-at-trx-commit=2", "--innodb-flush-method=nosync"]
        subprocess.run(setup, check=True, capture_output=True)
        self._options += options
        self.start()
        self.admin("CREATE USER app@'127.0.0.1'")

    def start(self):
        address = [f"--port={self.port}", f"--socket={self.home}/socket", "--bind-address=127.0.0.1"]
        command = ["timeout", _LIFETIME, self.program, *self._options, *address, f"--pid-file={self.home}/pid"]
        with (self.home / "log").open("a") as log:
            self._process = subprocess.Popen([*command, "--max-connections=300"], stdout=log, stderr=log)

        def answers():
            try:
                self.admin("SELECT 1")
            except pymysql.OperationalError as error:
                raise AssertionError((self.home / "log").read_text()[-2000:]) from error

        eventually(answers, 90)

    def kill(self):
        if self._process.poll() is None:
            os.kill(int((self.home / "pid").read_text()), 9)
            self._process.wait()

    def url(self, database, user="app"):
        return f"mysql://{user}@127.0.0.1:{self.port}/{database}"

    def admin(self, statement, database=""):
        with closing(Connection(self.url(database, "root"))) as db:
            return list(db.execute(statement).fetchall())

    def create_database(self):
        name = f"d{uuid.uuid4().hex[:12]}"
        self.admin(f"CREATE DATABASE {name} CHARACTER SET utf8mb4; GRANT ALL ON {name}.* TO app@'127.0.0.1'")
        return self.url(name)

    def drop_database(self, url):
        name = url.rpartition("/")[2]
        for (session,) in self.admin(f"SELECT id FROM information_schema.processlist WHERE db = '{name}'"):
            with suppress(pymysql.OperationalError):  # it has ended by itself
                self.admin(f"KILL {session}")
        self.admin(f"DROP DATABASE IF EXISTS {name}")

    def client(self, tool, url, *args, user="app", script=None):
        """Run "mysql" or "mysqldump" on a database, and return what it prints."""
        own = Path(self.program).with_name(tool)
        program = own if self.engine == "mysql" and own.exists() else tool.replace("mysql", "mariadb-").rstrip("-")
        if program == own and tool == "mysqldump":  # or a server with GTIDs could not restore its own dump
            args = ("--set-gtid-purged=OFF", *args)
        command = [program, "--no-defaults", "-h127.0.0.1", f"-P{self.port}", f"-u{user}", *args]
        done = subprocess.run([*command, url.rpartition("/")[2]], input=script, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def remove(self):
        self.kill()
        shutil.rmtree(self.home)
