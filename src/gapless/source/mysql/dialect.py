"""How triggers differ between the servers."""

from typing import NamedTuple

from gapless.db.mysql import Connection


class Dialect(NamedTuple):
    is_mariadb: bool
    isolation: str  # the variable that holds the level
    # A trigger runs in the application's session. These two, before a statement and after its SELECT, lift the settings
    # there that would refuse a large read, or roll the transaction back for locking a row newer than its snapshot.
    prefix: str
    hint: str

    @classmethod
    def of(cls, db: Connection) -> "Dialect":
        if not db.is_mariadb:
            return cls(False, "@@transaction_isolation", prefix="", hint="/*+ SET_VAR(sql_big_selects = ON) */ ")
        lifted = "sql_big_selects = 1" + (", innodb_snapshot_isolation = 0" if db.has_snapshot_isolation else "")
        return cls(True, "@@tx_isolation", prefix=f"SET STATEMENT {lifted} FOR ", hint="")
