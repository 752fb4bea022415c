"""A SQLite file, its tables and their queues, read in one transaction."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Self

import apsw
import msgspec

from gapless.config.spec import Column, Spec
from gapless.db.sqlite import is_lacking, transaction, translating
from gapless.source.interface import FAILING_SQL_HINT, Batch, CaptureBrokenError, RowError, Taps, Watched
from gapless.source.plan import Plan, Relation, Scalar, Value
from gapless.source.sqlite import by_scans, capture, evictions, planning, rendering
from gapless.source.sqlite.application_file import ApplicationFile
from gapless.source.sqlite.catalog import native
from gapless.source.sqlite.ddl import Definitions, Filling
from gapless.source.sqlite.keys import following, index_order, key_values, matching, position_at


class Bookmark(msgspec.Struct):
    fingerprint: str = ""  # the file's inode, a colon, and its schema_version
    seq: int = 0  # the last entry read
    tag: int = 0
    definitions: str = ""  # with `filled`, tells whether a change of the schema concerns this table: see `ddl`
    filled: list[int] = []  # for each tap
    taps: list[str] = []  # `Definitions.of_taps`
    content: str = ""  # for a poll, its snapshot's `content_mark`

    @classmethod
    def parse(cls, text: str) -> "Bookmark":
        return msgspec.json.decode(text or "{}", type=cls)


class _Known(NamedTuple):
    """A plan whose capture is sound."""

    plan: Plan
    definitions: Definitions
    fillings: list[Filling]
    is_steady: bool = False  # for a poll: see `by_scans`


class _Query(NamedTuple):
    sql: str
    parameters: Sequence[Any] = ()


@dataclass
class Memory:
    """What was found under one schema. It only saves work, which would otherwise grow with the number of tables."""

    fingerprint: str = ""
    plans: dict[str, _Known] = field(default_factory=dict)
    idle: dict[str, tuple[str, int]] = field(default_factory=dict)  # a bookmark with no work, and its entry's tag


class SqliteSnapshot:
    lag = 0.0

    def __init__(self, file: ApplicationFile, memory: Memory, installed: set[str]) -> None:
        """`installed` has the tables whose capture this process may make again."""
        with ExitStack() as stack:
            self._db = stack.enter_context(file.connection())
            stack.enter_context(transaction(self._db))
            pulse = file.pulse()
            # This first read fixes the instant.
            self._fingerprint = f"{file.inode()}:{self._db.pragma('schema_version')}"
            self._content = by_scans.content_mark(pulse, file.pulse())
            self._release = stack.pop_all()
        self._file = file
        self._installed = installed
        self.memory = memory if memory.fingerprint == self._fingerprint else Memory(self._fingerprint)

    def with_work(self, tables: Sequence[Watched]) -> set[str]:
        polled = [table for table in tables if table.spec.polled]
        work = {
            spec.table for spec, text in polled if not self._content or Bookmark.parse(text).content != self._content
        }
        tables = [table for table in tables if not table.spec.polled]
        with self._file.translating():
            tags = capture.last_tags(self._db, [table.spec.table for table in tables])
        idle = self.memory.idle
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
            known = self.memory.plans.pop(spec.table, None)
            if known and known.plan.spec == spec and capture.last_tags(self._db, [spec.table]) != [None]:
                table = SqliteTableSnapshot(self._db, known, self._fingerprint, self._content, bookmark)
                if not table.rescan_reason:  # or else this may be another file's content, under the same fingerprint
                    self.memory.plans[spec.table] = known
                    return table
            known = self._learn(spec)
            if spec.table in self._installed and self._pays_for_others_ddl(known, Bookmark.parse(bookmark)):
                self._installed.discard(spec.table)  # if the repair is put off, a rescan will do
                raise CaptureBrokenError(spec.table)
            self.memory.plans[spec.table] = known
            return SqliteTableSnapshot(self._db, known, self._fingerprint, self._content, bookmark)

    def _learn(self, spec: Spec) -> _Known:
        plan = planning.plan(self._db, spec)
        if spec.polled:
            return _Known(plan, Definitions("", ring_is_last=True, of_taps=[]), [], by_scans.is_steady(self._db, plan))
        if not capture.is_sound(self._db, plan):
            raise CaptureBrokenError(spec.table)
        return _Known(plan, Definitions.read(self._db, plan), [Filling(self._db, tap) for tap in plan.taps])

    def _pays_for_others_ddl(self, known: _Known, before: Bookmark) -> bool:
        """Whether a rescan is due only because a VACUUM has moved the ring. New triggers cost the same, but once."""
        is_same_but_moved = known.definitions.digest == before.definitions and not known.definitions.ring_is_last
        return is_same_but_moved and before.fingerprint != self._fingerprint

    def close(self) -> None:
        self._release.close()


class SqliteTableSnapshot:
    ahead = 0  # we leave nothing in the source that could show a restored store

    def __init__(self, db: apsw.Connection, known: _Known, fingerprint: str, content: str, bookmark: str) -> None:
        plan, self._definitions, self._fillings, is_steady = known
        self._db = db
        self._plan = plan
        self._release = ExitStack()
        self._queue = capture.queue_name(plan.spec.table)
        self.layout = plan.layout
        self._before = Bookmark.parse(bookmark)
        self._now = Bookmark(fingerprint, definitions=self._definitions.digest, taps=self._definitions.of_taps)
        self._after_ddl = fingerprint != self._before.fingerprint
        self._queued: dict[int, _Query] = {}  # for each tap that has new entries, a subquery of their values
        self.taps = Taps(len(plan.taps), plan.signature(_type_of))
        self.queued = False
        self.rescan_reason: str | None = "it is polled"
        if not plan.spec.polled:
            self._read_queue()
        elif is_steady and content:
            self._now.content = content
            self.rescan_reason = None if content == self._before.content else self.rescan_reason

    def _read_queue(self) -> None:
        db, queue, before = self._db, self._queue, self._before
        self._now.seq, self._now.tag = db.execute(f"SELECT seq, tag FROM {queue} ORDER BY seq DESC LIMIT 1").get
        self.queued = self._now.seq != before.seq or self._after_ddl  # so that the bookmark moves on
        written = f"SELECT DISTINCT tap FROM {queue} WHERE seq > ? AND tap BETWEEN 0 AND ? ORDER BY 1"
        taps = [n for (n,) in db.execute(written, (before.seq, len(self._plan.taps) - 1))]
        self.rescan_reason, unwatched = self._what_was_missed(taps)
        self._now.filled = []
        for n, filling in enumerate(self._fillings):
            if {0, n} & unwatched or not before.definitions:  # release 0.2 did not measure
                self._now.filled.append(filling.measure(db))
            elif n in taps:
                self._now.filled.append(filling.after_writes(db, before.filled[n], self._entries(n)))
                self._queued[n] = _Query(self._entries(n))
            else:
                self._now.filled.append(before.filled[n])
        only_joined = sorted(unwatched) if self.rescan_reason and 0 not in unwatched else None
        self.taps = self.taps._replace(queued=[*self._queued], unwatched=only_joined)

    def _what_was_missed(self, written: list[int]) -> tuple[str | None, set[int]]:
        """Why the queue may not tell every change, and for which taps. Tap 0 stands for them all."""
        db, queue, before, now = self._db, self._queue, self._before, self._now
        if now.fingerprint.partition(":")[0] != before.fingerprint.partition(":")[0]:
            return "the database's file was replaced", {0}
        rescan_reason, unwatched = None, set[int]()
        if self._after_ddl and not (now.definitions == before.definitions and self._definitions.ring_is_last):
            rescan_reason = "it or its triggers may have been altered"
            if not now.taps or len(now.taps) != len(before.taps) or now.taps[0] != before.taps[0]:
                return rescan_reason, {0}
            unwatched = {n for n, digest in enumerate(now.taps) if digest != before.taps[n]}
        if db.execute(f"SELECT tag FROM {queue} WHERE seq = ?", (before.seq,)).get != before.tag:
            return rescan_reason or "its queue overflowed, or the database was restored", {0}
        null = " OR ".join(f"old{n} IS NULL OR new{n} IS NULL" for n in range(len(self.layout.key)))
        keyless = f"tap = 0 AND ({null})" if self.layout.key else "true"
        if db.execute(f"SELECT 1 FROM {queue} WHERE seq > ? AND {keyless} LIMIT 1", (before.seq,)).get:
            return rescan_reason or "a row with no key was written", {0}
        for n, filling in enumerate(self._fillings if self._after_ddl else []):
            entries = self._entries(n) if n in written else None
            if n not in unwatched and filling.may_have_been_reset(db, before.filled[n], entries):
                rescan_reason = rescan_reason or "a column may have been dropped and added again"
                unwatched.add(n)
        return rescan_reason, unwatched

    def _entries(self, tap: int) -> str:
        """The old values of a tap's entries, and the new ones that differ. Not UNION, to which 1 and 1.0 are one."""
        places = range(len(self._plan.taps[tap].columns))
        differ = " OR ".join(f"new{n} IS NOT old{n} OR typeof(new{n}) <> typeof(old{n})" for n in places)
        sides = (
            f"SELECT {', '.join(f'+{side}{n} AS k{n}' for n in places)} FROM {self._queue}"
            f" WHERE seq > {self._before.seq} AND tap = {tap} AND ({condition})"
            + "".join(f" AND {side}{n} IS NOT NULL" for n in places)
            for side, condition in (("old", "true"), ("new", differ))
        )
        return f"({' UNION ALL '.join(sides)})"

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with translating("the source"):
            try:
                yield
            except (apsw.SQLError, apsw.TooBigError) as error:
                if is_lacking(error):
                    raise
                raise RowError(self._plan.spec.table, f"cannot be read: {error}", FAILING_SQL_HINT) from error

    def _read(
        self,
        columns: Sequence[Column],
        values: Mapping[str, Value],
        owner: str,
        rest: str,
        parameters: Sequence[Any] = (),
        skip: int = 0,
    ) -> Iterator[Batch]:
        with self._reading():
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
        for tap, (entries, parameters) in self._queued.items():
            for condition in self._plan.changed(tap, entries):
                for batch in self._rows(f"WHERE {condition}", parameters):
                    yield batch._replace(may_repeat=tap > 0)

    def queued_keys(self) -> Iterator[list[bytes]]:
        queued = {column.field: Scalar(f"k{n}", column.type) for n, column in enumerate(self.layout.key)}
        for tap, (entries, parameters) in self._queued.items():
            if tap == 0:
                yield from self._keys(queued, f"FROM {entries}", parameters)
            for condition in self._plan.hidden(tap, entries):
                yield from self._keys(self._plan.values, f"FROM {self._plan.stored} WHERE {condition}", parameters)

    def surviving_keys(self, expected: int) -> Iterator[list[bytes]] | None:
        with self._reading():
            if 0 not in self._queued:
                return None
            # After DDL, a unique index may have come and gone.
            if not (self._after_ddl or evictions.are_possible(self._db, self._plan, self._queue, self._before.seq)):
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

    def count(self, most: int) -> int:
        with self._reading():
            return int(self._db.execute(f"SELECT count(*) FROM (SELECT 1 FROM {self._plan.live} LIMIT {most:d})").get)

    def joined_table(self, tap: int) -> Self:
        return self._with(self._plan.of_tap(tap, {}), {0: self._queued[tap]} if tap in self._queued else {})

    def narrowed(self, tap: int, values: list[bytes] | None = None) -> Self:
        if values is None:
            return self._with(self._plan, {tap: self._queued[tap]})
        return self._with(self._plan, {tap: _Query(*key_values(self._plan.of_tap(tap, {}), values))})

    def bare(self) -> Self:
        return self._with(self._plan.bare(), self._queued)

    def with_deleted(self, *, content: bool) -> Self:
        return self._with(self._plan.with_deleted(content=content), self._queued)

    def _with(self, plan: Plan, queued: dict[int, _Query]) -> Self:
        other = copy(self)
        other._plan, other.layout, other._queued = plan, plan.layout, queued
        return other

    def close(self) -> None:
        self._release.close()

    def bookmark(self, horizon: int) -> str:
        return msgspec.json.encode(self._now).decode()

    def acknowledge(self, horizon: int) -> None:
        """The ring trims itself."""


def _type_of(relation: Relation, column: str) -> tuple[object, object]:
    described = relation.columns[column], native(relation).comparisons[column]
    return described, described
