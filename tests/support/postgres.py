"""A throwaway PostgreSQL cluster on loopback."""

import glob
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psycopg

from support.ports import free_port


def find_tools():
    """The folder that holds initdb, or None."""
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), key=lambda path: int(Path(path).parts[-3]))
    initdb = shutil.which("initdb") or (debian[-1] if debian else None)
    return initdb and Path(initdb).resolve().parent


class Cluster:
    """Its databases belong to `app`, a role with no special rights. `postgres` is the superuser.

    If it is `logical`, then `app` may read its log.
    """

    def __init__(self, *, fsync=False, standby_of=None, logical=False):
        self.tools = find_tools()
        self.port = free_port()
        self.home = Path(tempfile.mkdtemp(prefix="gapless-pg-"))
        self.user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if self.user:
            shutil.chown(self.home, self.user)
        if standby_of:
            primary = standby_of.url("postgres", "postgres")
            self.run("pg_basebackup", "-D", "data", "-d", primary, "-R", "-c", "fast", "--no-sync", "--no-manifest")
        else:
            self.run("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
        with (self.home / "data/postgresql.conf").open("a") as settings:
            settings.write(
                f"port = {self.port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\n"
                f"max_connections = 200\nfsync = {'on' if fsync else 'off'}\n"
                f"wal_level = {'logical' if logical else 'replica'}\n"
            )
        self.start()
        if not standby_of:
            self.admin(f"CREATE ROLE app LOGIN {'REPLICATION' if logical else ''}")

    def run(self, tool, *args):
        subprocess.run([self.tools / tool, *args], user=self.user, cwd=self.home, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self.run("pg_ctl", "-D", "data", "-l", "log", "start")

    def stop(self, mode="immediate"):
        self.run("pg_ctl", "-D", "data", "-m", mode, "stop")

    def promote(self):
        self.run("pg_ctl", "-D", "data", "promote")

    def url(self, database, role="app"):
        return f"postgresql://{role}@127.0.0.1:{self.port}/{database}"

    def admin(self, statement, database="postgres"):
        with psycopg.connect(self.url(database, "postgres"), autocommit=True) as db:
            db.execute(statement)

    def create_database(self):
        name = f"d{uuid.uuid4().hex[:12]}"
        has_strategies = int((self.home / "data/PG_VERSION").read_text()) >= 15  # the older way is half the work
        self.admin(f"CREATE DATABASE {name} OWNER app {'STRATEGY file_copy' if has_strategies else ''}")
        return self.url(name)

    def drop_database(self, url):
        """Its files are far quicker to remove now than after they have reached the disk."""
        name = url.rpartition("/")[2]
        # FORCE does not end a slot's reader.
        self.admin(
            f"SELECT pg_terminate_backend(active_pid, 10000) FROM pg_replication_slots WHERE database = '{name}'"
        )
        self.admin(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")

    def remove(self):
        if (self.home / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.home)


class Pair:
    """A primary and a streaming standby, with one database. Its `url` names both, and reaches the writable one."""

    def __init__(self):
        self.primary = Cluster()
        self.name = self.primary.create_database().rpartition("/")[2]
        self.standby = Cluster(standby_of=self.primary)
        hosts = f"127.0.0.1:{self.primary.port},127.0.0.1:{self.standby.port}"
        self.url = f"postgresql://app@{hosts}/{self.name}?target_session_attrs=read-write"

    def catch_up(self):
        """Wait until the standby shows all that has been written so far."""
        with psycopg.connect(self.primary.url("postgres", "postgres"), autocommit=True) as db:
            [(written,)] = db.execute("SELECT pg_current_wal_flush_lsn()")
            while not db.execute("SELECT FROM pg_stat_replication WHERE replay_lsn >= %s", [written]).rowcount:
                time.sleep(0.02)

    def fall_behind(self):
        """The standby gets all that has been written so far, and nothing after."""
        self.catch_up()
        with psycopg.connect(self.primary.url("postgres", "postgres"), autocommit=True) as db:
            self.standby.admin("ALTER SYSTEM SET primary_conninfo = ''")
            self.standby.admin("SELECT pg_reload_conf()")
            while db.execute("SELECT FROM pg_stat_replication").rowcount:
                time.sleep(0.02)

    def fail_over(self):
        self.primary.stop()
        self.standby.promote()

    def remove(self):
        self.primary.remove()
        self.standby.remove()
