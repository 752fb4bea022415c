"""Keeps a queue from growing without end while nothing reads it.

Once it is full, a write adds no entry. It marks its connection's own row of the queue, which stands for the whole
table. That mark commits with the write, as an entry would. So nothing is lost, whether or not the queue was full.

A trigger cannot count the entries. A plain read would fix its transaction's snapshot early, a locking one would wait
for other writers, and SKIP LOCKED does not work there. So it goes by InnoDB's estimate, which it asks for now and then.
"""

import json
import zlib
from collections.abc import Mapping

from gapless.db import quote
from gapless.source.mysql.dialect import Dialect

ENTRIES = 250_000
MARKS = 2**16  # their ids run from 1 to this, far below those of entries

# The session's variable is 0 if the queue had room, and else the second in which it was found to be full. Most writes
# pay only for the first line, in which each term counts. A mark's `entry` is new with each write.
_GUARD = """IF NOT ({full} <=> 0 AND RAND() > 4e-3) THEN
            IF NOT ({full} <=> UNIX_TIMESTAMP()) OR RAND() < 4e-3 THEN
                SET {full} = 0;
                {measuring};
            END IF;
            IF {full} THEN
                {prefix}INSERT INTO `{queue}` VALUES (1 + CONNECTION_ID() % {marks}, 0, UUID_SHORT())
                ON DUPLICATE KEY UPDATE entry = UUID_SHORT();
                LEAVE queueing;
            END IF;
        END IF"""
_ON_MARIADB = """{prefix}
            SELECT IF(MAX(table_rows) > {entries}, UNIX_TIMESTAMP(), 0) INTO {full} FROM information_schema.tables
            WHERE table_schema = DATABASE() AND table_name = '{queue}'"""
# Reading MySQL's catalog would fix the snapshot too. But the optimizer refuses a join that it expects to be too large.
# If it does not, the first table has no rows, and so the queue is never read.
_ON_MYSQL = """BEGIN
                DECLARE EXIT HANDLER FOR 1104 SET {full} = UNIX_TIMESTAMP();
                SELECT /*+ SET_VAR(max_join_size = {entries}) SET_VAR(sql_big_selects = OFF) */ COUNT(*) INTO {full}
                FROM JSON_TABLE('[]', '$[*]' COLUMNS (n integer PATH '$')) AS nothing STRAIGHT_JOIN `{queue}`;
            END"""


def guard(queue: str, dialect: Dialect) -> str:
    """The first statement of a trigger's block `queueing`. The names of queues need no escaping."""
    shared = {"queue": queue, "full": f"@_gapless_{zlib.crc32(queue.encode()):08x}", "prefix": dialect.prefix}
    measuring = (_ON_MARIADB if dialect.is_mariadb else _ON_MYSQL).format(**shared, entries=ENTRIES)
    return _GUARD.format(**shared, measuring=measuring, marks=MARKS)


def unmarking(queue: str, marks: Mapping[int, str]) -> str:
    """Deletes these marks, given by id with their `entry`, but for those that have been made again since."""
    pairs = json.dumps(list(marks.items()))
    return f"""DELETE marks FROM (
        SELECT found.id
        FROM JSON_TABLE('{pairs}', '$[*]' COLUMNS (id integer PATH '$[0]', entry varchar(20) PATH '$[1]')) AS taken
        STRAIGHT_JOIN {quote(queue)} AS found FORCE INDEX (PRIMARY) ON found.id = taken.id AND found.entry = taken.entry
        LIMIT {MARKS} FOR UPDATE /*!80000 OF found */ SKIP LOCKED
    ) AS free STRAIGHT_JOIN {quote(queue)} AS marks FORCE INDEX (PRIMARY) ON marks.id = free.id"""
