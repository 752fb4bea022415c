"""Finds out whether replication keeps triggers from telling every change on a server."""

from contextlib import suppress
from pathlib import PurePosixPath

import pymysql

from gapless.db import literal
from gapless.db.mysql import Connection

_USUAL_LOGS = ("binlog", "mysql-bin", "mysql-bin-changelog")
_SQL_RUNNING = 11  # a column of SHOW REPLICA STATUS


def obstacle(db: Connection) -> str | None:
    """Why no table of this server can be watched with triggers."""
    [(read_only, own_log)] = db.query("SELECT CONCAT(@@read_only), COALESCE(@@log_bin_basename, 'binlog')")
    if read_only not in ("0", "OFF"):
        return "the source is read-only, as a replica is"
    if _mariadb_replicates(db) if db.is_mariadb else _mysql_replicates(db, PurePosixPath(own_log).name):
        return "the source is a replica, and replicated rows fire none"
    if db.logs_statements:
        return "the source's binlog_format is STATEMENT, and they need ROW or MIXED"
    return None


def _mariadb_replicates(db: Connection) -> bool:
    return any(threads != "0" for _, threads in db.query("SHOW GLOBAL STATUS LIKE 'Slaves_running'"))


def _mysql_replicates(db: Connection, own_log: str) -> bool:
    """MySQL says so only to a user with REPLICATION CLIENT. But anyone may wait for a place in the primary's log.

    That gives a null unless it is being replicated. It takes the log's name, so we try the likely ones.
    """
    replica, source = ("REPLICA", "SOURCE") if db.version >= (8, 0, 26) else ("SLAVE", "MASTER")
    with suppress(pymysql.Error):
        return any(channel[_SQL_RUNNING] == "Yes" for channel in db.query(f"SHOW {replica} STATUS"))
    waits = (f"{source}_POS_WAIT({literal(f'{log}.000001')}, 4, 0.001, '')" for log in (own_log, *_USUAL_LOGS))
    with suppress(pymysql.Error):  # a hosted service may not offer it
        return db.query(f"SELECT COALESCE({', '.join(waits)})") != [(None,)]
    return False
