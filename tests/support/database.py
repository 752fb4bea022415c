"""A database as an application or an analyst uses it."""

import sqlite3
from contextlib import closing

import psycopg

from support import mysql


class Database:
    def __init__(self, url):
        self.url = str(url)
        if "://" in self.url:
            self.engine = "mysql" if self.url.startswith("mysql") else "postgres"
        else:
            self.engine = "duckdb" if self.url.endswith(".duckdb") else "sqlite"

    def connect(self):
        """A connection in autocommit mode."""
        if self.engine == "postgres":
            return psycopg.connect(self.url, autocommit=True)
        if self.engine == "mysql":
            return mysql.Connection(self.url)
        if self.engine == "duckdb":
            import duckdb

            return duckdb.connect(self.url)
        return sqlite3.connect(self.url, isolation_level=None, timeout=20, check_same_thread=False)

    def execute(self, *statements):
        with closing(self.connect()) as db:
            for statement in statements:
                db.execute(statement)

    def query(self, sql):
        with closing(self.connect()) as db:
            return [tuple(row) for row in db.execute(sql).fetchall()]

    def columns(self, table):
        with closing(self.connect()) as db:
            return [column[0] for column in db.execute(f"SELECT * FROM {table} LIMIT 0").description]
