"""Records memberships in the ledger, at the end of each round.

Stamps are ordered only within a table, and a member's feed mixes the stamps of a table with those of the ledger.
Three rules put them on one scale:

1. The ledger's horizon covers only rows that were read no later than the memberships were. A member reads no further.
2. A pass over a table with members stamps after the ledger's horizon. One that runs alone first lets the present round
   end, since that may have read the memberships before the pass read its rows.
3. Joining and leaving are stamped at the new horizon, and a member's run ends at the lesser of the two horizons.

So no membership lands behind a checkpoint. What the round itself changed counts as before a joining, and as after a
leaving, since nobody knows which came first, and the member was shown none of it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gapless.config import Config
from gapless.config.model import Members
from gapless.config.spec import Spec
from gapless.sequencer import horizon
from gapless.sequencer.row_json import split_fields, value_or_null
from gapless.sequencer.syncs import announce
from gapless.store.interface import Store, View, Writer
from gapless.store.ledger import Entry, Span, decode_entry, entry_key, member_id
from gapless.store.model import Selection, State
from gapless.store.owners import FOR_EVER, KeyRange

_BATCH = 1000  # members


class _Mark(Struct, array_like=True):
    """How far the ledger has read one membership table."""

    floor: int  # its last expiry. One that starts over does not say whose rows it has lost.
    changed: int

    @classmethod
    def of(cls, state: State) -> "_Mark":
        return cls(max(state.born, state.expired), state.changed)


_decode_marks = msgspec.json.Decoder(dict[str, _Mark]).decode


class _Row(NamedTuple):
    stamp: int
    owner: bytes  # in the store's sense: a member
    body: bytes


class _Times(NamedTuple):
    floor: int  # a leaving up to here brings no deletions any more
    until: int  # no later row was shown to a member who is leaving now
    stamp: int  # of what is recorded now


def ledger_spec(members: Sequence[Members]) -> Spec:
    """What a ledger is made from. A server whose settings give another must not trust it."""
    made_from = sorted(f"{one.name} as {one.member_name}" for one in members)
    return Spec(table=members[0].ledger, columns=made_from)


class Ledger:
    """The writer of one ledger."""

    def __init__(self, store: Store, members: Sequence[Members], tables: Sequence[str], *, adopt: bool) -> None:
        self.spec = ledger_spec(members)
        self.name = self.spec.table
        self.sources = [one.name for one in members]  # the hidden tables that it is made from
        self.served = frozenset(tables)
        self.tables = [*tables, *self.sources]  # all whose horizons it must cover
        self.last_change = 0  # a member's run must get this far to include every joining and leaving
        self._settled = State()  # as we last left it
        self._store = store
        self._members = members
        self._adopt = adopt

    @classmethod
    def all(cls, config: Config, store: Store, *, adopt: bool) -> "list[Ledger]":
        owned: defaultdict[str | None, list[str]] = defaultdict(list)
        for name, table in config.tables.items():
            if table.members:
                owned[table.owner_name].append(name)
        return [cls(store, config.tables[names[0]].members, names, adopt=adopt) for names in owned.values()]

    def settle(self, states: Mapping[str, State]) -> bool:
        """Record the memberships, and return whether there was news for any member.

        `states` has each of `tables`. None may hold a row from a later snapshot than the last look at the `sources`.
        """
        covered = max(states[name].horizon for name in self.tables)
        marks = {name: _Mark.of(states[name]) for name in self.sources}
        floor = min(states[name].floor for name in self.served)
        bookmark = msgspec.json.encode(marks).decode()

        def is_settled(state: State) -> bool:
            return covered <= state.horizon and (state.spec, state.bookmark) == (self.spec, bookmark)

        if is_settled(self._settled):
            return False
        with self._store.write(self.name, wait=0) as writer:
            state = writer.state
            if state.spec != self.spec and self.spec.digest in state.retired and not self._adopt:
                return False  # another server's settings are in force, and this one refuses members
            if not is_settled(state):
                writer.save(state := replace(self._record(writer, marks, covered, floor), bookmark=bookmark))
        self._adopt, self.last_change = False, max(state.changed, state.renewed)
        has_news = announce(self._store, self.name, state)
        self._settled = state
        return has_news

    def _record(self, writer: Writer, marks: Mapping[str, _Mark], covered: int, floor: int) -> State:
        """`floor` is the stamp up to which every served table has forgotten its deletions."""
        before, now = writer.state, self._store.now()
        if before.spec:
            state = replace(before, horizon=max(covered, before.horizon + 1), clock=now)
        else:  # new, or lost: no checkpoint from before can be honoured
            state = replace(horizon.expire(before, now, covered), fault=None)
        read = _decode_marks(before.bookmark) if before.spec == self.spec else {}
        is_whole = not read or any(read[name].floor != mark.floor for name, mark in marks.items())

        changed = self._changed_members(dict.fromkeys(marks, 0) if is_whole else {n: read[n].changed for n in marks})
        if is_whole:
            with self._store.read(self.name) as view:
                changed = {**dict.fromkeys(view.owners_changed(0)), **changed}
        members, changes = list(changed), before.changes
        for start in range(0, len(members), _BATCH):
            batch = {member: changed[member] for member in members[start : start + _BATCH]}
            changes = self._update(writer, batch, _Times(floor, before.horizon, state.horizon), changes)

        retired = {*before.retired, *([before.spec.digest] if before.spec else [])} - {self.spec.digest}
        changed_at = state.horizon if changes > before.changes else before.changed
        return replace(state, spec=self.spec, retired=sorted(retired), changes=changes, changed=changed_at)

    def _changed_members(self, after: Mapping[str, int]) -> dict[bytes, tuple[str, bytes] | None]:
        """Each one's id in the ledger, with its name and value."""
        changed: dict[bytes, tuple[str, bytes] | None] = {}
        for members in self._members:
            with self._store.read(members.name) as view:
                for value in view.owners_changed(after[members.name]):
                    changed[member_id(members.member_name, value)] = members.member_name, value
        return changed

    def _owners_of(self, batch: Mapping[bytes, tuple[str, bytes] | None]) -> defaultdict[bytes, set[str]]:
        """What the membership tables say now. Reading all of a member's rows makes repeated ones harmless."""
        owners: defaultdict[bytes, set[str]] = defaultdict(set)
        for members in self._members:
            ids = {who[1]: member for member, who in batch.items() if who and who[0] == members.member_name}
            with self._store.read(members.name) as view:
                for row in _live_rows(view, list(ids)):
                    if (owner := _text(split_fields(row.body)[members.owner_column])) is not None:
                        owners[ids[row.owner]].add(owner)
        return owners

    def _update(
        self, writer: Writer, batch: Mapping[bytes, tuple[str, bytes] | None], times: _Times, changes: int
    ) -> int:
        """Bring these members' entries in line. `changes` counts all entries ever written, and numbers them."""
        floor, until, stamp = times
        joined = self._owners_of(batch)
        with self._store.read(self.name) as view:
            rows = list(_live_rows(view, list(batch)))
        written: list[tuple[bytes, Entry]] = []
        replaced, ended_long_ago = [], []
        for row in rows:
            entry = decode_entry(row.body)
            belongs = entry.owner in joined[row.owner]
            joined[row.owner].discard(entry.owner)
            if belongs != entry.spans[-1].is_open:
                entry.spans.append(Span(stamp) if belongs else Span(entry.spans.pop().joined, until, stamp))
                written.append((row.owner, Entry(entry.owner, [span for span in entry.spans if span.left > floor])))
                replaced.append(row.stamp)
            elif entry.spans[-1].left <= floor:
                ended_long_ago.append(row)
        written += [(member, Entry(owner, [Span(stamp)])) for member in joined for owner in sorted(joined[member])]
        if not written:
            return changes

        changed = {member for member, _ in written}  # what the others read must stay the same
        replaced += [row.stamp for row in ended_long_ago if row.owner in changed]
        if replaced:  # no reader needs an old entry, since the new one has its history
            writer.replace(replaced, stamp)
            writer.forget(replaced)
        writer.append(
            [
                (number, entry_key(member, entry.owner), member, False, None, msgspec.json.encode(entry))
                for number, (member, entry) in enumerate(written, changes + 1)
            ]
        )
        gained: defaultdict[bytes, int] = defaultdict(int)
        for member, entry in written:
            gained[member] += 1 if entry.spans[-1].is_open else -1
        writer.add_tallies(gained, stamp)
        return changes + len(written)


def _live_rows(view: View, owners: Sequence[bytes]) -> Iterator[_Row]:
    found = view.owners.keys([KeyRange(owner, b"", FOR_EVER) for owner in owners])
    stamps = [stamp for rows in found for _, stamp in rows]
    for stamp, _, owner, _, _, body in view.owners.fetch(stamps, Selection(), FOR_EVER):
        yield _Row(stamp, owner or b"", body)


def _text(rendered: Raw) -> str | None:
    """An owner as the source would give it as text. A membership of null is one of nothing."""
    value = value_or_null(rendered)
    if isinstance(value, Raw):
        return bytes(value).decode()
    return str(value) if type(value) in (str, int) else None
