"""Records memberships in the ledger, at the end of each round.

Stamps are ordered only within a table, and a member's feed mixes the stamps of a table with those of the ledger.
Three rules put them on one scale:

1. The ledger's horizon covers only rows that were read no later than the memberships were. A member reads no further.
2. A pass over a table with members stamps after the ledger's horizon. One that runs alone first lets the present round
   end, since that may have read the memberships before the pass read its rows.
3. Joining and leaving are stamped at the new horizon, and a member's run ends at the lesser of the two horizons.

So no membership lands behind a checkpoint. What the round itself changed counts as before a joining, and as after a
leaving, since nobody knows which came first, and the member was shown none of it.

A great many changes take several rounds, so that they hold up no table. The horizon stays where it is until the last.
"""

import time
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
_LONGEST = 0.5  # seconds of a round, after which it takes no further batch


class _Who(NamedTuple):
    name: str  # such as user_id
    value: bytes


# A member's id in the ledger, and who that is. It is None if no membership table has the member any more.
_Member = tuple[bytes, _Who | None]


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


class _Backlog(NamedTuple):
    """Work that a round left over. Only this process knows of it: another would start again, which does no harm."""

    bookmark: str  # the ledger's, when the work began
    marks: dict[str, _Mark]  # how far the ledger will have read, once these members are done
    members: list[_Member]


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
        self._backlog: _Backlog | None = None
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

    @property
    def is_behind(self) -> bool:
        """Whether `settle` has left work for the next round."""
        return self._backlog is not None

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
        backlog, self._backlog = self._backlog, None  # after a failure, the work starts again
        with self._store.write(self.name, wait=0) as writer:
            state = writer.state
            if state.spec != self.spec and self.spec.digest in state.retired and not self._adopt:
                return False  # another server's settings are in force, and this one refuses members
            if is_settled(state):
                backlog = None
            else:
                before = self._under_our_settings(state)
                work = self._work(before, backlog, marks)
                state, done = self._record(writer, before, work.members, covered, floor)
                if done == len(work.members) and work.marks == marks:
                    state, backlog = replace(state, spec=self.spec, bookmark=bookmark), None
                else:  # the entries are kept, but no member reads as far as their stamp
                    state = replace(before, changes=state.changes, changed=state.changed)
                    backlog = work._replace(members=work.members[done:])
                writer.save(state)
        self._adopt, self._backlog = False, backlog
        if backlog:
            return False
        self.last_change = max(state.changed, state.renewed)
        has_news = announce(self._store, self.name, state)
        self._settled = state
        return has_news

    def _under_our_settings(self, state: State) -> State:
        """A ledger that was made from other `[[members]]` loses its bookmark. Nobody trusts it until it has one."""
        if not state.spec or state.spec == self.spec:
            return state
        retired = {*state.retired, state.spec.digest} - {self.spec.digest}
        return replace(state, spec=self.spec, retired=sorted(retired), bookmark="")

    def _work(self, state: State, backlog: _Backlog | None, marks: dict[str, _Mark]) -> _Backlog:
        """The members to look at next."""
        read = _decode_marks(state.bookmark) if state.bookmark else {}
        if backlog and backlog.bookmark == state.bookmark:
            if backlog.members:
                return backlog
            read = backlog.marks
        if read and all(read[name].floor == mark.floor for name, mark in marks.items()):
            changed = self._changed_members({name: read[name].changed for name in marks})
        else:
            with self._store.read(self.name) as view:
                known = dict.fromkeys(view.owners_changed(0))
            changed = known | self._changed_members(dict.fromkeys(marks, 0))
        return _Backlog(state.bookmark, marks, list(changed.items()))

    def _record(
        self, writer: Writer, before: State, members: Sequence[_Member], covered: int, floor: int
    ) -> tuple[State, int]:
        """Returns the state with a new horizon, and for how many of the members there was time."""
        now, deadline = self._store.now(), time.monotonic() + _LONGEST
        stamp = max(covered, before.horizon + 1, before.changed + 1)
        if before.spec:
            state = replace(before, horizon=stamp, clock=now)
        else:  # new, or lost: no checkpoint from before can be honoured
            state = replace(horizon.expire(before, now, stamp), fault=None)

        done, changes = 0, before.changes
        while done < len(members) and (not done or time.monotonic() < deadline):
            batch = dict(members[done : done + _BATCH])
            changes = self._update(writer, batch, _Times(floor, before.horizon, state.horizon), changes)
            done += len(batch)
        changed = state.horizon if changes > before.changes else before.changed
        return replace(state, changes=changes, changed=changed), done

    def _changed_members(self, after: Mapping[str, int]) -> dict[bytes, _Who | None]:
        """By their ids in the ledger. `after` has a stamp for each hidden table."""
        changed: dict[bytes, _Who | None] = {}
        for members in self._members:
            with self._store.read(members.name) as view:
                for value in view.owners_changed(after[members.name]):
                    changed[member_id(members.member_name, value)] = _Who(members.member_name, value)
        return changed

    def _owners_of(self, batch: Mapping[bytes, _Who | None]) -> defaultdict[bytes, set[str]]:
        """What the membership tables say now. Reading all of a member's rows makes repeated ones harmless."""
        owners: defaultdict[bytes, set[str]] = defaultdict(set)
        for members in self._members:
            ids = {who.value: member for member, who in batch.items() if who and who.name == members.member_name}
            with self._store.read(members.name) as view:
                for row in _live_rows(view, list(ids)):
                    if (owner := _text(split_fields(row.body)[members.owner_column])) is not None:
                        owners[ids[row.owner]].add(owner)
        return owners

    def _update(self, writer: Writer, batch: Mapping[bytes, _Who | None], times: _Times, changes: int) -> int:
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
