"""Compares rows from the source with the store, and stamps and writes those that differ."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import count, repeat
from typing import TypeVar

from gapless.config.spec import MAX_CHILDREN
from gapless.sequencer.passes.bad_rows import BadRows
from gapless.sequencer.passes.bodies import Bodies
from gapless.sequencer.passes.scratch import Scratch
from gapless.source.interface import Batch, RowError
from gapless.store.interface import Writer
from gapless.store.model import NewVersion, Version

T = TypeVar("T")

_MOST_ROWS, _MOST_BYTES = 4000, 2**24  # of stored versions that are read at once


class Diff:
    """First `put` the rows that the source has. Then delete, among the others, those that it should have had."""

    def __init__(
        self, table: str, writer: Writer, bodies: Bodies, scratch: Scratch, bad_rows: BadRows, first_stamp: int
    ) -> None:
        self._table = table
        self._writer = writer
        self._bodies = bodies
        self._scratch = scratch
        self._bad_rows = bad_rows
        self._first = first_stamp
        self.last_stamp = first_stamp - 1
        self.rows = 0  # how many more are live than before
        self.found = 0  # how many that were live the source still has
        self.widest = writer.state.widest
        self.changes = 0
        self._deletions = 0

    def put(self, batch: Batch) -> None:
        keys, facets = self._bodies.read(batch.bodies)
        keys = keys or self._scratch.content_keys(batch.bodies, batch.owners)
        if refused := self._refuse_unfit(keys, batch):
            if (fit := batch.only([key not in refused for key in keys])).bodies:
                self.put(fit)
            return
        self.widest = max(self.widest, *map(len, batch.bodies))
        self._bad_rows.drop(keys)
        for part in self._parts(keys, self._writer.current_sizes):
            self._put(keys[part], batch.owners[part], batch.bodies[part], [f[part] for f in facets], batch.may_repeat)

    def _refuse_unfit(self, keys: list[bytes], batch: Batch) -> set[bytes]:
        """Returns the keys to leave out. Each test is for the whole batch first, since nearly all pass."""
        distinct, owners = set(keys), batch.owners
        if len(distinct) < len(keys) or b"" in distinct:
            counts = Counter(keys)
            for key, owner in zip(keys, owners, strict=True):
                if counts[key] > 1 or not key:
                    self._refuse_key(key, owner)
        if max(map(len, batch.bodies)) > 2 * MAX_CHILDREN:
            for key, owner, body in zip(keys, owners, batch.bodies, strict=True):
                if field := self._bodies.long_list(body):
                    problem = f"has more than {MAX_CHILDREN:,} children in {field!r}"
                    hint = "Serve them as a table of their own, and take the field out."
                    self.refuse(key, owner, RowError(self._table, problem, hint))
        for part, longest in self._writer.longest.items():
            values = keys if part == "key" else owners
            if max(map(len, filter(None, values)), default=0) > longest:
                for key, owner, value in zip(keys, owners, values, strict=True):
                    if value and len(value) > longest:
                        problem = f"has {len(value):,} bytes in its {part}, and this store takes up to {longest:,}"
                        hint = f"Shorten it, choose other {part} columns, or use the SQLite store."
                        self.refuse(key, owner, RowError(self._table, problem, hint))
        return distinct & self._bad_rows.refused

    def _refuse_key(self, key: bytes, owner: bytes | None) -> None:
        problem = "shares its key with another" if key else "has a key that is null"
        hint = 'Give each row a key of its own, or name columns that are unique with pk = ["…"].'
        self.refuse(key, owner, RowError(self._table, problem, hint), is_one_row=False)

    def refuse(self, key: bytes, owner: bytes | None, error: RowError, *, is_one_row: bool = True) -> None:
        """Leave a row as the store has it. `owner` is the one that it has in the source."""
        held = self._writer.current([key])
        live = [version.stamp for version in held if not version.deleted]
        readers = [version.owner for version in held if not version.deleted or version.stamp >= self._first]
        self._bad_rows.refuse(key, [owner, *readers], error, unstored=1 - len(live) if is_one_row else None)
        self._scratch.see(live)

    def _put(
        self,
        keys: list[bytes],
        owners: Sequence[bytes | None],
        bodies: list[bytes],
        facets: list[list[bytes | None]],
        may_repeat: bool,
    ) -> None:
        if held := self._writer.current(keys):
            self._compare(held, zip(keys, owners, bodies, *facets, strict=True), may_repeat)
        else:  # all new, as in every batch of a first read
            stamps = count(self.last_stamp + 1)
            versions = zip(stamps, keys, owners, repeat(False), repeat(None), bodies, *facets, strict=False)
            self._append(list(versions), Counter(owners))

    def _compare(self, held: list[Version], rows: Iterator[NewVersion], may_repeat: bool) -> None:
        newest = {version.key: version for version in held if version.outdated is None}
        # Tombstones for owners that a row has left. They stay current until it comes back.
        parked = {(version.key, version.owner): version.stamp for version in held if version.outdated is not None}
        versions: list[NewVersion] = []
        tallies: Counter[bytes | None] = Counter()
        met = set(self._scratch.seen([version.stamp for version in newest.values()]))
        unchanged, replaced, outdated = list[int](), list[int](), list[int]()
        for row in rows:
            key, owner, body = row[:3]
            old = newest.get(key)
            if old and (old.stamp >= self._first or old.stamp in met):  # one row reads alike throughout a snapshot
                if not (may_repeat and old.body == body and old.owner == owner):
                    self._refuse_key(key, owner)
                continue
            if old and not old.deleted:
                if old.body == body and old.owner == owner:
                    unchanged.append(old.stamp)
                    continue
                self.found += 1
                tallies[old.owner] -= 1
                if old.owner not in (owner, None):  # a deletion for that owner, which readers of all owners never see
                    versions += self._tombstones([old], self.last_stamp + 1 + len(versions), outdated=self._first)
            if old:
                (outdated if old.deleted and old.owner not in (owner, None) else replaced).append(old.stamp)
            if parked and (key, owner) in parked:
                replaced.append(parked[key, owner])
            versions.append((self.last_stamp + 1 + len(versions), key, owner, False, None, *row[2:]))
            tallies[owner] += 1

        self.found += len(unchanged)
        self._scratch.see(unchanged)
        if replaced:
            self._writer.replace(replaced, self._first)
        if outdated:
            self._writer.outdate(outdated, self._first)
        self._append(versions, tallies)

    def keep(self, keys: list[bytes]) -> None:
        """The source still has the rows with these key-only bodies. Put no row after this."""
        stored, _ = self._bodies.read(keys)
        self._bad_rows.keep(stored)
        self._scratch.see(self._live_stamps(stored))

    def delete_unseen(self, keys: list[bytes]) -> None:
        """Delete the rows with these key-only bodies, unless they were put."""
        stored, _ = self._bodies.read(keys)
        self._bad_rows.drop(filter(None, stored))
        self._delete(self._scratch.unseen(self._live_stamps(stored)))

    def delete_all_unseen(self) -> Iterator[None]:
        """Yields after each batch."""
        for stamps in self._batches(self._writer.live_stamps, 0, self._first - 1):
            self._delete(self._scratch.unseen(stamps))
            yield

    def rewrite_earlier(self, *, live_too: bool) -> Iterator[None]:
        """Bring the versions from before this pass in line with new columns or filters. Yields after each batch."""
        unrendered = self._bad_rows.refused  # their live versions are still in the old form
        live_too = live_too or bool(unrendered)
        for stamps in self._batches(self._writer.stamps if live_too else self._writer.past_stamps, 0, self._first - 1):
            versions = self._writer.fetch(stamps)
            bodies = [
                self._bodies.carry_over(v.body, deleted=v.deleted)
                if v.deleted or v.outdated or v.key in unrendered
                else v.body
                for v in versions
            ]
            new_facets = self._bodies.stored_facets(bodies, (version.deleted for version in versions))
            rewritten = zip(versions, bodies, new_facets, strict=True)
            self._writer.rewrite([(version.stamp, body, *facets) for version, body, facets in rewritten])
            yield

    def move_rows_past_deletions(self) -> Iterator[None]:
        """Stamp this pass's rows again, after its tombstones. Yields after each batch.

        When a key goes from 1.0 to 1.00, a client that compares ids by value must delete first and insert second.
        """
        if not self._deletions:
            return
        for stamps in self._batches(self._writer.live_stamps, self._first - 1, self.last_stamp):
            rows = self._writer.fetch(stamps)
            self._writer.replace(stamps, self._first)
            again = zip(count(self.last_stamp + 1), rows, self._bodies.facets([row.body for row in rows]), strict=False)
            self._writer.append([(stamp, *row[1:], *facets) for stamp, row, facets in again])
            self.last_stamp += len(rows)
            yield

    def _batches(self, select: Callable[[int, int, int], list[int]], after: int, upto: int) -> Iterator[list[int]]:
        stamps = [after]
        while stamps := select(stamps[-1], upto, _MOST_ROWS):
            for part in self._parts(stamps, self._writer.sizes):
                yield stamps[part]

    def _parts(self, wanted: list[T], sizes_of: Callable[[list[T]], dict[T, int]]) -> Iterator[slice]:
        """Cuts a list of keys or stamps into parts whose stored bodies fit in memory."""
        start = total = 0
        if len(wanted) * self.widest > _MOST_BYTES:
            sizes = sizes_of(wanted)
            for end, one in enumerate(wanted):
                if total > _MOST_BYTES:
                    yield slice(start, end)
                    start, total = end, 0
                total += sizes.get(one, 0)
        yield slice(start, None)

    def _live_stamps(self, keys: list[bytes]) -> list[int]:
        return self._writer.live_stamps_of(list(dict.fromkeys(keys)), upto=self._first - 1)

    def _delete(self, stamps: list[int]) -> None:
        for part in self._parts(stamps, self._writer.sizes) if stamps else ():
            gone = self._writer.fetch(stamps[part])
            self._deletions += len(gone)
            tallies: Counter[bytes | None] = Counter()
            tallies.subtract(version.owner for version in gone)
            self._writer.replace(stamps[part], self._first)
            self._append(self._tombstones(gone, self.last_stamp + 1, outdated=None), tallies)

    def _tombstones(self, gone: list[Version], stamp: int, outdated: int | None) -> list[NewVersion]:
        bodies = [self._bodies.tombstone(version.body) for version in gone]
        rows = zip(gone, bodies, self._bodies.tombstone_facets(bodies), strict=True)
        return [
            (stamp + n, version.key, version.owner, True, outdated, body, *facets)
            for n, (version, body, facets) in enumerate(rows)
        ]

    def _append(self, versions: list[NewVersion], tallies: Counter[bytes | None]) -> None:
        if versions:
            self._writer.append(versions)
            self.last_stamp += len(versions)
            self.changes += len(versions)
            self.rows += tallies.total()
            if owned := {owner: rows for owner, rows in tallies.items() if owner is not None}:
                self._writer.add_tallies(owned, self._first)
