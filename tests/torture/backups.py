"""Copies of a source or a store. A physical one keeps each table's oid and triggers, so little gives it away."""

import shutil
import sqlite3
from contextlib import closing


class SqliteBackup:
    """Taken and restored through the application's own connection, as `.backup` and `.restore` would."""

    def __init__(self, db):
        self._db, self._copy = db, sqlite3.connect(":memory:")
        db.backup(self._copy)

    def restore(self):
        with closing(self._copy):
            self._copy.backup(self._db)


class FolderBackup:
    """Of a SQLite store that nobody has open."""

    def __init__(self, folder):
        self._folder, self._copy = folder, shutil.copytree(folder, f"{folder}-backup")

    def restore(self):
        shutil.rmtree(self._folder)
        shutil.move(self._copy, self._folder)


class PostgresBackup:
    """Taking it and restoring it each cut every connection to the database."""

    def __init__(self, cluster, url):
        self._cluster, self._name = cluster, url.rpartition("/")[2]
        self._close()
        cluster.admin(f"CREATE DATABASE {self._name}_backup TEMPLATE {self._name} OWNER app")
        cluster.admin(f"ALTER DATABASE {self._name} ALLOW_CONNECTIONS true")

    def _close(self):
        self._cluster.admin(f"ALTER DATABASE {self._name} ALLOW_CONNECTIONS false")
        self._cluster.admin(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{self._name}'")

    def restore(self):
        self._close()
        self._cluster.drop_database(self._name)
        self._cluster.admin(f"ALTER DATABASE {self._name}_backup RENAME TO {self._name}")


class MySqlBackup:
    """A dump. It is restored one table at a time, so everyone else is shut out meanwhile."""

    def __init__(self, server, url):
        self._server, self._url, self._name = server, url, url.rpartition("/")[2]
        self._dump = server.client("mysqldump", url, "--single-transaction", user="root")

    def restore(self):
        self._server.admin(f"REVOKE ALL ON {self._name}.* FROM app@'127.0.0.1'")
        self._server.drop_database(self._url)
        self._server.admin(f"CREATE DATABASE {self._name} CHARACTER SET utf8mb4")
        self._server.client("mysql", self._url, user="root", script=self._dump)
        self._server.admin(f"GRANT ALL ON {self._name}.* TO app@'127.0.0.1'")
