"""Finds out whether the account that our triggers run as can still run them. If not, the application's writes fail.

The catalog tells a plain user nothing about other accounts. So each served table has a probe: an empty table, whose one
trigger has the same definer as the others. It refuses every insert, with a message that says how its account fares.
"""

from collections.abc import Iterable
from typing import NamedTuple

import pymysql
from pymysql.constants import ER

from gapless.db import literal
from gapless.db.mysql import DENIED, Connection, backticked, code, is_transient, reason
from gapless.errors import GaplessError

LOCKED_ACCOUNT = "gapless_triggers@localhost"  # the definer that `gapless install --sql` makes

_SIGNALLED = 1644
_GONE = (ER.NO_SUCH_USER, ER.NONEXISTING_GRANT)
_LONGEST_MESSAGE = 128

_BODY = """BEGIN
    DECLARE answer varchar({longest}) CHARACTER SET utf8mb4
        DEFAULT LEFT(CONCAT('{label} ', {has_rights}, ' ', CURRENT_USER()), {longest});
    SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = answer;
END"""
# The catalog shows the definers of a table's triggers only to an account that may run them.
_MAY_RUN = """EXISTS (SELECT 1 FROM information_schema.triggers
            WHERE event_object_schema = DATABASE() AND event_object_table = {} AND definer IS NOT NULL)"""
_MAY_INSERT = """EXISTS (SELECT 1 FROM information_schema.columns
            WHERE table_schema = DATABASE() AND table_name = {} AND privileges LIKE '%insert%')"""


class DefinerError(GaplessError):
    def __init__(self, table: str, why: str) -> None:
        super().__init__(
            f"Writes fail wherever they fire a trigger of table {table!r}, because of the account that it runs as: "
            f"{why}.",
            hint="Give that account back its rights, or run `gapless install` as another user.",
        )


class DefinerRights(NamedTuple):
    label: str  # as of its trigger
    has_rights: bool
    account: str  # a long one is cut short


def probe_body(label: str, tables: Iterable[str], queues: Iterable[str]) -> str:
    rights = [*map(_MAY_RUN.format, map(literal, tables)), *map(_MAY_INSERT.format, map(literal, queues))]
    return _BODY.format(longest=_LONGEST_MESSAGE, label=label, has_rights="\n        AND ".join(rights))


def ask(db: Connection, table: str, probe: str, *, is_ours: bool) -> DefinerRights | None:
    """Returns None if we cannot ask just now, and an empty answer if the probe or its trigger is gone.

    If the account `is_ours`, the server would go by the rights that this session had when it began.
    """
    try:
        if is_ours:
            db.execute(f"SHOW GRANTS; USE {backticked(db.database)}")
        # If there is no trigger to refuse this, the null does.
        db.execute(f"/*M! SET STATEMENT lock_wait_timeout = 0 FOR */ INSERT INTO {backticked(probe)} VALUES (NULL)")
    except pymysql.Error as error:
        if code(error) == _SIGNALLED:
            label, has_rights, account = error.args[1].split(" ", 2)
            return DefinerRights(label, has_rights == "1", account)
        if code(error) in _GONE or (code(error) in DENIED and (is_ours or "TRIGGER" in reason(error))):
            raise DefinerError(table, reason(error)) from None
        if code(error) in DENIED or (is_transient(error) and not db.closed):
            return None
        if code(error) not in (ER.NO_SUCH_TABLE, ER.BAD_NULL_ERROR):
            raise
    return DefinerRights("", has_rights=False, account="")
