"""A SQLite file, its tables and their queues, read in one transaction."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import apsw
import msgspec

from gapless.config.spec import Column, Spec
from gapless.db.sqlite import File, transaction, translating
from gapless.source.interface import Batch, CaptureBrokenError, Watched
from gapless.source.plan import Plan, Scalar, Value
from gapless.source.sqlite import capture, evictions, planning, rendering
from gapless.source.sqlite.keys import following, index_order, matching, position_at


class Bookmark(msgspec.Struct):
    fingerprint: str = ""
    seq: int = 0  # the last entry read
    tag: int = 0

    @classmethod
    def parse(cls, text: str) -> "Bookmark":
        return msgspec.json.decode(text or "{}", type=cls)


@dataclass
class Memory:
    """What was found under one schema. It only saves work, which would otherwise grow with the number of tables."""

    fingerprint: str = ""
    plans: dict[str, Plan] = field(default_factory=dict)  # whose capture was sound
    idle: dict[str, tuple[str, int]] = field(default_factory=dict)  # a bookmark with no work, and its entry's tag


class SqliteSnapshot:
    def __init__(self, file: File, memory: Memory) -> None:
        with ExitStack() as stack:
            self._db = stack.enter_context(file.connection())
            stack.enter_context(transaction(self._db))
            # This first read fixes the instant.
            self._fingerprint = f"{file.inode()}:{self._db.pragma('schema_version')}"
            self._release = stack.pop_all()
        self._file = file
        self.memory = memory if memory.fingerprint == self._fingerprint else Memory(self._fingerprint)

    def with_work(self, tables: Sequence[Watched]) -> set[str]:
        with self._file.translating():
            tags = capture.last_tags(self._db, [table.spec.table for table in tables])
        idle, work = self.memory.idle, set()
        for (spec, text), tag in zip(tables, tags, strict=True):
            if idle.get(spec.table) == (text, tag):
                continue
            bookmark = Bookmark.parse(text)
            if (bookmark.fingerprint, bookmark.tag) == (self._fingerprint, tag):
                idle[spec.table] = text, bookmark.tag
            else:
                work.add(spec.table)
        return work

    def table(self, spec: Spec, bookmark: str) -> "SqliteTableSnapshot":
        with self._file.translating():
            plan = self.memory.plans.pop(spec.table, None)
            if plan and plan.spec == spec and capture.last_tags(self._db, [spec.table]) != [None]:
                table = SqliteTableSnapshot(self._db, plan, self._fingerprint, bookmark)
                if not table.whole:  # or else this may be another file's content, under the same fingerprint
                    self.memory.plans[spec.table] = plan
                    return table
            plan = planning.plan(self._db, spec)
            if not (spec.polled or capture.is_sound(self._db, plan)):
                raise CaptureBrokenError(spec.table)
            self.memory.plans[spec.table] = plan
            return SqliteTableSnapshot(self._db, plan, self._fingerprint, bookmark)

    def close(self) -> None:
        self._release.close()


class SqliteTableSnapshot:
    ahead = 0  # we leave nothing in the source, so a restored store takes `gapless expire`

    def __init__(self, db: apsw.Connection, plan: Plan, fingerprint: str, bookmark: str) -> None:
        self._db = db
        self._plan = plan
        self._release = ExitStack()
        self._queue = capture.queue_name(plan.spec.table)
        self.layout = plan.layout
        self._before = Bookmark.parse(bookmark)
        self._now = Bookmark(fingerprint)
        self._taps: list[int] = []  # those with new entries
        self.queued = False
        self.whole: str | None = "it has no queue"
        if not plan.spec.polled:
            self._read_queue()

    def _read_queue(self) -> None:
        db, queue, before = self._db, self._queue, self._before
        self._now.seq, self._now.tag = db.execute(f"SELECT seq, tag FROM {queue} ORDER BY seq DESC LIMIT 1").get
        self.queued = self._now.seq != before.seq
        self._taps = [
            n
            for (n,) in db.execute(
                f"SELECT DISTINCT tap FROM {queue} WHERE seq > ? AND tap >= 0 ORDER BY 1", (before.seq,)
            )
        ]
        self.whole = self._why_whole()

    def _why_whole(self) -> str | None:
        db, queue, before = self._db, self._queue, self._before
        if self._now.fingerprint != before.fingerprint:
            return "the database's schema changed, or its file was replaced"
        if db.execute(f"SELECT tag FROM {queue} WHERE seq = ?", (before.seq,)).get != before.tag:
            return "its queue overflowed, or the database was restored"
        null = " OR ".join(f"old{n} IS NULL OR new{n} IS NULL" for n in range(capture.width(self._plan)))
        keyless = f"tap = 0 AND ({null})" if self.layout.key else "true"
        if db.execute(f"SELECT 1 FROM {queue} WHERE seq > ? AND {keyless} LIMIT 1", (before.seq,)).get:
            return "a row with no key was written"
        return None

    def _entries(self, tap: int) -> str:
        """The old values of a tap's entries, and the new ones that differ. Not UNION, to which 1 and 1.0 are one."""
        places = range(len(self._plan.taps[tap].columns))
        differ = " OR ".join(f"new{n} IS NOT old{n} OR typeof(new{n}) <> typeof(old{n})" for n in places)
        sides = (
            f"SELECT {', '.join(f'+{side}{n} AS k{n}' for n in places)} FROM {self._queue}"
            f" WHERE seq > {self._before.seq} AND tap = {tap} AND {side}0 IS NOT NULL AND ({condition})"
            for side, condition in (("old", "true"), ("new", differ))
        )
        return f"({' UNION ALL '.join(sides)})"

    def _read(
        self,
        columns: Sequence[Column],
        values: Mapping[str, Value],
        owner: str,
        rest: str,
        parameters: Sequence[Any] = (),
        skip: int = 0,
    ) -> Iterator[Batch]:
        with translating("the source"):
            batches = rendering.read(self._db, columns, values, owner, rest, parameters, skip)
            yield from self._release.enter_context(closing(batches))

    def _rows(self, where: str, parameters: Sequence[Any] = (), skip: int = 0) -> Iterator[Batch]:
        plan = self._plan
        return self._read(self.layout.columns, plan.values, plan.owner, f"FROM {plan.joined} {where}", parameters, skip)

    def _keys(self, values: Mapping[str, Value], rest: str, parameters: Sequence[Any] = ()) -> Iterator[list[bytes]]:
        return (batch.bodies for batch in self._read(self.layout.key, values, "NULL", rest, parameters))

    def all_rows(self, skip: int = 0) -> Iterator[Batch]:
        return self._rows("", skip=skip)

    def queued_rows(self) -> Iterator[Batch]:
        for tap in self._taps:
            for condition in self._plan.changed(tap, self._entries(tap)):
                for batch in self._rows(f"WHERE {condition}"):
                    yield batch._replace(may_repeat=tap > 0)

    def queued_keys(self) -> Iterator[list[bytes]]:
        queued = {column.field: Scalar(f"k{n}", column.type) for n, column in enumerate(self.layout.key)}
        for tap in self._taps:
            if tap == 0:
                yield from self._keys(queued, f"FROM {self._entries(0)}")
            for condition in self._plan.hidden(tap, self._entries(tap)):
                yield from self._keys(self._plan.values, f"FROM {self._plan.stored} WHERE {condition}")

    def surviving_keys(self, expected: int) -> Iterator[list[bytes]] | None:
        with translating("the source"):
            if 0 not in self._taps or not evictions.are_possible(self._db, self._plan, self._queue, self._before.seq):
                return None
            if self._db.execute(f"SELECT count(*) FROM {self._plan.live}").get >= expected:
                return None
        return self._keys(self._plan.values, f"FROM {self._plan.live}")

    def _key_order(self) -> list[str]:
        with translating("the source"):
            return index_order(self._db, self._plan)

    def can_walk(self) -> bool:
        return bool(self._key_order())

    def keys_after(self, position: str, count: int) -> tuple[list[bytes], str]:
        plan, order = self._plan, self._key_order()
        rest, parameters = following(order, position)
        first = f"FROM (SELECT {', '.join(plan.key)} FROM {plan.table.sql} AS t0 {rest} LIMIT {count:d}) AS t0"
        keys = [*chain(*self._keys(plan.values, first, parameters))]
        with translating("the source"):
            return keys, position_at(self._db, plan, order, position, len(keys)) if keys else position

    def rows_with(self, keys: list[bytes]) -> Iterator[Batch]:
        for condition, parameters in matching(self._plan, keys):
            yield from self._rows(f"WHERE {condition}", parameters)

    def live_keys(self, keys: list[bytes]) -> list[bytes]:
        plan, found = self._plan, list[bytes]()
        for condition, parameters in matching(plan, keys):
            found += chain(*self._keys(plan.values, f"FROM {plan.live} WHERE {condition}", parameters))
        return found

    def close(self) -> None:
        self._release.close()

    def bookmark(self, horizon: int) -> str:
        return msgspec.json.encode(self._now).decode()

    def acknowledge(self, horizon: int) -> None:
        """The ring trims itself."""
