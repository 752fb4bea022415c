"""How far the store has got with each table: what the store keeps of that, and what the source does."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import msgspec

from gapless.db import literal
from gapless.db.mysql import SERVER, Connection
from gapless.source import receipts
from gapless.source.mysql.catalog import OURS
from gapless.source.mysql.witnesses import Witnesses
from gapless.source.plan import capture_name

FORMAT = 1
READER, RECEIPTS = f"{OURS}reader", f"{OURS}receipts"

SCHEMA = [
    f"""CREATE TABLE IF NOT EXISTS {READER} (
    id tinyint PRIMARY KEY COMMENT 'There is one row',
    format integer NOT NULL,
    store varchar(100) CHARACTER SET ascii NOT NULL COMMENT 'The one that reads the queues; empty until one does',
    claim bigint unsigned NOT NULL COMMENT 'Changes with each take-over'
) ENGINE = InnoDB COMMENT 'Made by Gapless. Remove it with `gapless uninstall`.'""",
    f"""CREATE TABLE IF NOT EXISTS {RECEIPTS} (
    name varchar(40) CHARACTER SET ascii,
    token bigint COMMENT 'The horizon of the store when it had taken entries from the queues. The highest counts',
    PRIMARY KEY (name, token)
) ENGINE = InnoDB COMMENT 'Made by Gapless. Remove it with `gapless uninstall`.'""",
    f"INSERT INTO {READER} VALUES (1, {FORMAT}, '', 0) ON DUPLICATE KEY UPDATE id = id",
]


class Present(NamedTuple):
    """What the source says now."""

    server: str
    # Any DDL on a table, TRUNCATE too, makes the server load its definition again when it is next used, and the server
    # counts those loads. So if this is as before, and we have just used a table, then that table has had no DDL.
    loads: str
    store: str | None  # that reads the queues
    claim: int
    receipts: dict[str, int]
    replicated: str  # changes with each transaction that MariaDB takes from another server

    @classmethod
    def read(cls, db: Connection, table: str | None = None) -> "Present":
        """With the receipt of one table, or of all."""
        only = f"WHERE name = {literal(capture_name(table))}" if table else ""
        [(server, replicated)], [(_, loads)], readers, tokens = db.execute(
            f"SELECT {SERVER}, CONCAT('' /*M! , @@gtid_slave_pos */);"
            " SHOW GLOBAL STATUS LIKE 'Opened_table_definitions';"
            f" SELECT format, store, claim FROM {READER};"
            f" SELECT name, MAX(token) FROM {RECEIPTS} {only} GROUP BY name"
        )
        format_, store, claim = readers[0] if readers else (FORMAT, None, 0)
        if format_ > FORMAT:
            raise receipts.newer_format(format_)
        return cls(server, f"{server} {loads}", store, claim, dict(tokens), replicated)

    def receipt(self, table: str) -> int:
        return self.receipts.get(capture_name(table), 0)


class Bookmark(msgspec.Struct, frozen=True):
    fingerprint: str = ""
    claim: int = 0
    token: int = 0  # the store's horizon after that pass, which its receipt tells the source
    previous: int = 0  # the receipt that the pass saw
    server: str = ""
    loads: str = ""
    witnesses: list[dict[str, Witnesses]] = []  # for each tap, by partition
    replicated: str = ""
    alters: str = ""  # `Alters.counted`
    taps: list[str] = []  # `TableCapture.tap_fingerprints`

    @classmethod
    def parse(cls, text: str) -> "Bookmark":
        return _decode(text or "{}")

    def mismatch(self, table: str, now: Present) -> str | None:
        """Why the queues may not hold all that has changed since this bookmark."""
        same_server = self.server == now.server
        found = receipts.mismatch(
            now.receipt(table), given=self.token, seen_before=self.previous, same_server=same_server
        )
        if not found and self.claim != now.claim:
            return "another store had read its queue"
        return found or ("the source has replicated another's writes" if self.replicated != now.replicated else None)


_decode = msgspec.json.Decoder(Bookmark).decode


def acknowledge(db: Connection, table: str, bookmark: Bookmark, deletions: Iterable[str]) -> None:
    """Leave a receipt, and delete the entries which the store holds. It may run late, in part, or never.

    It does nothing on a server other than the one that was read, where the receipt would hide lost commits.
    """
    name = literal(capture_name(table))
    # Each receipt is a new row. A restore that is filling this table would fail if we took one of its rows' keys.
    receipt = (
        f"INSERT INTO {RECEIPTS} VALUES ({name}, {bookmark.token}) ON DUPLICATE KEY UPDATE name = name;"
        f" DELETE FROM {RECEIPTS} WHERE name = {name} AND token < {bookmark.token}"
    )
    deletions = iter(deletions)
    first = "; ".join(filter(None, [receipt, next(deletions, None)]))  # for most passes, one commit does it all
    for statements in chain([first], deletions):
        with db.transaction():
            found = db.query(f"SELECT {SERVER}, claim FROM {READER} LOCK IN SHARE MODE")
            if found != [(bookmark.server, bookmark.claim)]:
                return
            db.execute(statements)


def claim(db: Connection, store_id: str, *, take_over: bool) -> None:
    """Runs no DDL."""
    with db.transaction():
        for format_, store in db.query(f"SELECT format, store FROM {READER} FOR UPDATE"):
            if format_ > FORMAT:
                raise receipts.newer_format(format_)
            if store == store_id:
                return
            if store and not take_over:
                raise receipts.another_store()
        db.execute(
            f"REPLACE INTO {READER} VALUES (1, {FORMAT}, {literal(store_id)}, UUID_SHORT()); DELETE FROM {RECEIPTS}"
        )
