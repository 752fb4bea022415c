"""Compares rows from the source with the store, and stamps and writes those that differ.

A row has a live version for each of its owners, all with the same content. One of its versions is its *main* one, which
readers of all owners see. The others are outdated from the start.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, repeat
from typing import Any, TypeVar

from gapless.config.readers import PUBLIC, Owners
from gapless.config.spec import MAX_CHILDREN, Spec
from gapless.sequencer.passes.bad_rows import BadRows
from gapless.sequencer.passes.bodies import Bodies
from gapless.sequencer.passes.scratch import Scratch
from gapless.source.interface import Batch, RowError
from gapless.store.interface import Writer
from gapless.store.model import NewVersion, Version

T = TypeVar("T")

_MOST_ROWS, _MOST_BYTES = 4000, 2**24  # of stored versions that are read at once
_MOST_TALLIES = 20_000  # that wait to be written


class _Edits:
    """What some rows need written."""

    def __init__(self) -> None:
        self.versions: list[NewVersion] = []
        self.kept: list[int] = []  # the stamps of live versions that stay
        self.replaced: list[int] = []
        self.outdated: list[int] = []


class Diff:
    """First `put` the rows that the source has. Then delete, among the others, those that it should have had.

    End with `save_tallies`.
    """

    def __init__(
        self, spec: Spec, writer: Writer, bodies: Bodies, scratch: Scratch, bad_rows: BadRows, first_stamp: int
    ) -> None:
        self._table = spec.table
        self._readers = spec.readers
        self._writer = writer
        self._bodies = bodies
        self._scratch = scratch
        self._bad_rows = bad_rows
        self._first = first_stamp
        self.last_stamp = first_stamp - 1
        self.rows = 0  # how many more are live than before
        self.found = 0  # how many that were live the source still has
        self.widest = writer.state.widest
        self.changes = 0  # in versions
        self.updates = 0  # some of those, which only gave a live row new content
        self._deletions = 0
        self._tallies: Counter[bytes | None] = Counter()  # how many more rows each owner has than the store says

    def put(self, batch: Batch) -> None:
        keys, facets = self._bodies.read(batch.bodies)
        keys = keys or self._scratch.content_keys(batch.bodies, batch.owners)
        owners = self._readers.stored_under(batch.owners)
        if refused := self._refuse_unfit(keys, owners, batch.bodies):
            if (fit := batch.only([key not in refused for key in keys])).bodies:
                self.put(fit)
            return
        self.widest = max(self.widest, *map(len, batch.bodies))
        self._bad_rows.drop(keys)
        for part in self._parts(keys, self._writer.current_sizes):
            self._put(keys[part], owners[part], batch.bodies[part], [f[part] for f in facets], batch.may_repeat)

    def _refuse_unfit(self, keys: list[bytes], owners: list[Owners], bodies: list[bytes]) -> set[bytes]:
        """Returns the keys to leave out. Each test is for the whole batch first, since nearly all pass."""
        distinct = set(keys)
        if len(distinct) < len(keys) or b"" in distinct:
            counts = Counter(keys)
            for key, its_owners in zip(keys, owners, strict=True):
                if counts[key] > 1 or not key:
                    self._refuse_key(key, its_owners)
        if max(map(len, bodies)) > 2 * MAX_CHILDREN:
            for key, its_owners, body in zip(keys, owners, bodies, strict=True):
                if field := self._bodies.long_list(body):
                    problem = f"has more than {MAX_CHILDREN:,} children in {field!r}"
                    hint = "Serve them as a table of their own, and take the field out."
                    self._refuse(key, its_owners, RowError(self._table, problem, hint))
        for part, longest in self._writer.longest.items():
            if _longest(keys if part == "key" else chain.from_iterable(owners)) > longest:
                for key, its_owners in zip(keys, owners, strict=True):
                    if (length := _longest([key] if part == "key" else its_owners)) > longest:
                        problem = f"has {length:,} bytes in its {part}, and this store takes up to {longest:,}"
                        hint = f"Shorten it, choose other {part} columns, or use the SQLite store."
                        self._refuse(key, its_owners, RowError(self._table, problem, hint))
        return distinct & self._bad_rows.refused

    def _refuse_key(self, key: bytes, owners: Owners) -> None:
        problem = "shares its key with another" if key else "has a key that is null"
        hint = 'Give each row a key of its own, or name columns that are unique with pk = ["…"].'
        self._refuse(key, owners, RowError(self._table, problem, hint), is_one_row=False)

    def refuse(self, bare: Batch, error: RowError, *, when_fails: bool) -> None:
        """Leave these rows' content as the store has it.

        If a rule's `when` fails, the batch has all the readers that one might let in. None of those counts as let in.
        """
        keys, _ = self._bodies.read(bare.bodies)
        for key, given in zip(keys, bare.owners, strict=True):
            certain = self._readers.without_conditions(given) if when_fails else given
            owners, perhaps = self._readers.stored_under([certain, given])
            self._refuse(key, owners, error, perhaps=perhaps)

    def _refuse(
        self, key: bytes, owners: Owners, error: RowError, *, perhaps: Owners = (), is_one_row: bool = True
    ) -> None:
        """`owners` are those that it has in the source. Answers are stale for those that it `perhaps` has too."""
        held = self._writer.current([key])
        live = [version.stamp for version in held if not version.deleted]
        readers = [version.owner for version in held if not version.deleted or version.stamp >= self._first]
        unstored = int(not live) if is_one_row else None
        concerned = [*owners, *perhaps, *readers]
        self._bad_rows.refuse(key, concerned, error, unstored=unstored, refused_at=self._first if live else 0)
        if live and is_one_row and max(live) < self._first and not self._scratch.seen(live):  # no other row has its key
            self._withdraw(held, owners)
        self._scratch.see(live)

    def _withdraw(self, held: list[Version], owners: Owners) -> None:
        """Keep a bad row's last good version only for those who could see it, and still may."""
        had, may_be_public = _live_owners(held), self._readers.may_be_public
        # A row that has a single owner can only have moved. It stays with the old one until the new one can have it.
        if self._readers.stores_by_owner or had.issubset(owners) or (may_be_public and owners == (PUBLIC,)):
            return
        if may_be_public and had == {PUBLIC}:
            longest = self._writer.longest.get("owner", math.inf)
            had = {owner for owner in owners if owner and len(owner) <= longest}
        keeping = tuple(owner for owner in owners if owner in had)
        main = next(version for version in held if version.outdated is None)
        body, edits = self._bodies.carry_over(main.body, deleted=False), _Edits()
        [facets] = self._bodies.facets([body])
        self._change((main.key, keeping, body, *facets), main, [one for one in held if one is not main], edits)
        self._write(edits)

    def _put(
        self,
        keys: list[bytes],
        owners: list[Owners],
        bodies: list[bytes],
        facets: list[list[bytes | None]],
        may_repeat: bool,
    ) -> None:
        if held := self._writer.current(keys):
            self._compare(held, zip(keys, owners, bodies, *facets, strict=True), may_repeat)
        else:  # as in every batch of a first read
            self._add(keys, owners, bodies, facets)

    def _add(
        self, keys: list[bytes], owners: list[Owners], bodies: list[bytes], facets: list[list[bytes | None]]
    ) -> None:
        """Rows that are all new. Each one's versions are together, so no owner's order depends on the other readers."""
        each_owner = list(chain.from_iterable(owners))
        columns: list[Iterable[Any]] = [keys, bodies, *facets]
        outdated: Iterable[int | None] = repeat(None)
        if len(each_owner) > len(keys):
            counts = list(map(len, owners))
            columns = [chain.from_iterable(map(repeat, column, counts)) for column in columns]
            marks = {n: [None] + [self._first] * (n - 1) for n in set(counts)}
            outdated = chain.from_iterable(map(marks.__getitem__, counts))
        stamps, (each_key, *content) = count(self.last_stamp + 1), columns
        self.rows += len(keys)
        versions = zip(stamps, each_key, each_owner, repeat(False), outdated, *content, strict=False)
        self._tallies.update(each_owner)
        self._append(list(versions))

    def _compare(self, held: list[Version], rows: Iterator[NewVersion], may_repeat: bool) -> None:
        """Each row is its key, its owners, its body and its facets."""
        mains = {version.key: version for version in held if version.outdated is None}
        # Those of a row's other owners, and tombstones for the ones that it has left, which stay until it comes back.
        others: defaultdict[bytes, list[Version]] = defaultdict(list)
        for version in held if len(held) > len(mains) else ():
            if version.outdated is not None:
                others[version.key].append(version)
        met = set(self._scratch.seen([version.stamp for version in mains.values()]))
        edits = _Edits()
        for row in rows:
            key, owners, body = row[:3]
            main, rest = mains.get(key), others.get(key, ())
            if main and (main.stamp >= self._first or main.stamp in met):  # one row reads alike throughout a snapshot
                if not (may_repeat and main.body == body and _live_owners([main, *rest]) == set(owners) - {None}):
                    self._refuse_key(key, owners)
            elif not main or rest or main.deleted or owners != (main.owner,):
                self._change(row, main, rest, edits)
            else:  # most rows keep their one owner, and `_change` would take longer to do this
                self.found += 1
                if main.body == body:
                    edits.kept.append(main.stamp)
                else:
                    stamp = self.last_stamp + 1 + len(edits.versions)
                    self.updates += 1
                    edits.replaced.append(main.stamp)
                    edits.versions.append((stamp, key, main.owner, False, None, *row[2:]))
                    self._tallies[main.owner] += 0  # which notes that it has changed
        self._write(edits)

    def _write(self, edits: _Edits) -> None:
        self._scratch.see(edits.kept)
        if edits.replaced:
            self._writer.replace(edits.replaced, self._first)
        if edits.outdated:
            self._writer.outdate(edits.outdated, self._first)
        self._append(edits.versions)

    def _change(self, row: NewVersion, main: Version | None, rest: Sequence[Version], edits: _Edits) -> None:
        """An owner that had the row as it is now gets no new version, whatever happens to the other readers."""
        key, owners, body = row[:3]
        was_live = main is not None and not main.deleted
        self.found += was_live
        self.rows += not was_live
        held = [main, *rest] if main else rest
        staying = _live_owners(held).intersection(owners) if main and main.body == body else set()
        new = [owner for owner in owners if owner is not None and owner not in staying]
        keeps_main = (
            main and was_live and main.body == body and (main.owner in staying or (main.owner is None and not new))
        )
        if not (keeps_main or new):  # readers of all owners need a version of their own
            new = [None]

        for old in held:
            if old.owner in staying or (old is main and keeps_main):
                edits.kept.append(old.stamp)
            elif not old.deleted:
                edits.replaced.append(old.stamp)
                self._tallies[old.owner] -= 1
                if old.owner is not None and old.owner not in owners:  # readers of all owners never see this deletion
                    edits.versions += self._tombstones([old], self.last_stamp + 1 + len(edits.versions), lives_on=True)
            elif old.owner is None or old.owner in new:
                edits.replaced.append(old.stamp)
            elif old is main:
                edits.outdated.append(old.stamp)
        outdated = self._first if keeps_main else None
        for owner in new:
            edits.versions.append((self.last_stamp + 1 + len(edits.versions), key, owner, False, outdated, *row[2:]))
            self._tallies[owner] += 1
            outdated = self._first

    def unknown(self, batch: Batch) -> Batch:
        """The rows of which the store has no version. One with a null in its key is no row."""
        keys, _ = self._bodies.read(batch.bodies)
        held = self._writer.current_sizes(keys)
        return batch.only([key and key not in held for key in keys])

    def bury(self, batch: Batch) -> None:
        """Add tombstones with these bodies, for the rows that are unknown."""
        batch, longest = self.unknown(batch), self._writer.longest
        keys, _ = self._bodies.read(batch.bodies)
        owned, facets = self._readers.stored_under(batch.owners), self._bodies.tombstone_facets(batch.bodies)
        rows = dict(zip(keys, zip(owned, batch.bodies, facets, strict=True), strict=True))
        stamps = count(self.last_stamp + 1)
        versions: list[NewVersion] = [
            (next(stamps), key, owner, True, self._first if n else None, body, *its_facets)
            for key, (owners, body, its_facets) in rows.items()
            if all(_longest([key] if part == "key" else owners) <= most for part, most in longest.items())
            for n, owner in enumerate(owners)
        ]
        self.widest = max([self.widest, *map(len, batch.bodies)])
        self._deletions += len(versions)
        self._tallies.update({version[2]: 0 for version in versions})  # they have changed all the same
        self._append(versions)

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
            past = set(self._writer.past_stamps(stamps[0] - 1, stamps[-1], len(stamps)))
            bodies = [
                self._bodies.carry_over(v.body, deleted=v.deleted) if v.stamp in past or v.key in unrendered else v.body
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
            self._tallies.subtract(version.owner for version in gone)
            self.rows -= sum(version.outdated is None for version in gone)
            self._writer.replace(stamps[part], self._first)
            self._append(self._tombstones(gone, self.last_stamp + 1, lives_on=False))

    def _tombstones(self, gone: list[Version], stamp: int, *, lives_on: bool) -> list[NewVersion]:
        bodies = [self._bodies.tombstone(version.body) for version in gone]
        rows = zip(gone, bodies, self._bodies.tombstone_facets(bodies), strict=True)
        return [
            (stamp + n, old.key, old.owner, True, self._first if lives_on or old.outdated else None, body, *facets)
            for n, (old, body, facets) in enumerate(rows)
        ]

    def _append(self, versions: list[NewVersion]) -> None:
        if versions:
            self._writer.append(versions)
            self.last_stamp += len(versions)
            self.changes += len(versions)
        if len(self._tallies) > _MOST_TALLIES:
            self.save_tallies()

    def save_tallies(self) -> None:
        if owned := {owner: rows for owner, rows in self._tallies.items() if owner is not None}:
            self._writer.add_tallies(owned, self._first)
        self._tallies.clear()


def _live_owners(versions: Iterable[Version]) -> set[bytes]:
    return {version.owner for version in versions if version.owner is not None and not version.deleted}


def _longest(values: Iterable[bytes | None]) -> int:
    return max(map(len, filter(None, values)), default=0)
