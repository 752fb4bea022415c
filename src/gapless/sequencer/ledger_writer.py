"""Records memberships in the ledger, for each round that has read them.

Stamps are ordered only within a table, and a member's feed mixes the stamps of a table with those of the ledger. So
each round reserves a stamp: after all that its quick passes wrote, and before all that later rounds will write. The
joinings and leavings that it finds get that stamp, and it becomes the ledger's horizon. A member reads no further.

That is enough for a table which is in every such round. What the round itself changed there counts as before a joining,
and as after a leaving, since nobody knows which came first, and the member was shown none of it.

Any other table *lags*: it is late, at fault or polled. Members go on reading it as it was. Once a pass over it has
ended, and the memberships have been read no earlier than its rows, members may read up to the end of that pass. The
joinings that its snapshot is not older than take effect there, and so do all leavings so far. Each such *delay* is kept
in the member's entry. But the first time concerns every member, so then the ledger only notes when the table *opened*.

The links of a chain are recorded one by one, and `access.rules.chains` joins them. That is sound if they were read at
one instant. A polled one was read earlier, and may have ended since, so a new link of its chain *awaits* its next poll.
"""

from base64 import b64decode
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gapless.config import Config
from gapless.config.members import OWNER_FIELD, chained, usual_owner
from gapless.config.model import Members, Table
from gapless.config.spec import Spec
from gapless.errors import GaplessError
from gapless.sequencer import horizon
from gapless.sequencer.ledger_entries import Entries, Links, Polls
from gapless.sequencer.row_json import split_fields, value_or_null
from gapless.sequencer.sync_times import announce
from gapless.store.interface import Store, Writer
from gapless.store.ledger import live_rows, member_id, owner_text
from gapless.store.model import Lag, State

_BATCH = 1000  # members


class Sighting(NamedTuple):
    """What a round can tell a ledger."""

    time: int  # when it began
    stamp: int  # that it has reserved
    known: int | None  # the ledger's horizon at the round's instant, if it has recorded the memberships already
    shown: Mapping[str, State]  # the tables in its cut, and the polled ones as they were before its snapshot
    before: Mapping[str, State]  # all the ledger's tables, as they were then


class Recorded(NamedTuple):
    state: State
    known: int | None  # see Sighting. None if this round's memberships cannot be recorded.
    has_news: bool = False


class _Who(NamedTuple):
    name: str  # such as user_id
    inherit: bool
    value: bytes


class _Mark(Struct, array_like=True):
    """How far the ledger has read one membership table."""

    floor: int  # its last expiry. One that starts over does not say whose rows it has lost.
    changed: int
    polled: int = 0  # when its last poll began, if links may await that


_decode_marks = msgspec.json.Decoder(dict[str, _Mark]).decode


class _PrunedError(Exception):
    """A membership table no longer has its rows of the round's instant."""


def ledger_spec(table: Table) -> Spec:
    """What a table's ledger is made from. A server whose settings give another must not trust it."""

    def described(one: Members) -> str:
        owner = "" if one.owner_name == usual_owner(table.ledger) else f" of {one.owner_name}"
        return f"{one.name} as {one.member_name}{owner}{', inherited' * one.inherit}"

    return Spec(table=table.ledger, columns=sorted(map(described, table.members)))


class Ledger:
    """The writer of one ledger."""

    def __init__(self, store: Store, tables: Mapping[str, Table], is_in_force: Callable[[], bool]) -> None:
        first = next(iter(tables.values()))  # all have the same members
        members = first.members
        self.spec = ledger_spec(first)
        self.name = self.spec.table
        self.sources = frozenset(one.name for one in members)  # the hidden tables that it is made from
        self.served = frozenset(tables)
        self.tables = [*tables, *sorted(self.sources)]
        self.state = State()  # as the scheduler last saw it
        self._store = store
        self._members = members
        self._chained = chained(members)
        self._is_in_force = is_in_force

    @classmethod
    def all(cls, config: Config, store: Store, is_in_force: Callable[[], bool]) -> "list[Ledger]":
        served: defaultdict[str, dict[str, Table]] = defaultdict(dict)
        for name, table in config.tables.items():
            if table.ledger:
                served[table.ledger][name] = table
        return [cls(store, tables, is_in_force) for tables in served.values()]

    @property
    def last_change(self) -> int:
        """A member must read this far, to have every joining and leaving, and a checkpoint above the ledger's floor."""
        return max(self.state.changed, self.state.renewed)

    def load(self) -> None:
        """Read its state. A new one is begun at once, so that the first round can record the memberships."""
        with self._store.read(self.name) as view:
            self.state = view.state
        if not self.state.spec:
            with suppress(GaplessError), self._store.write(self.name, wait=0) as writer:  # else `record` begins it
                if not writer.state.spec:
                    writer.save(self._begun(writer.state))
                self.state = writer.state

    def _begun(self, state: State) -> State:
        """For one that is new, or lost. No checkpoint from before can be honoured."""
        return replace(horizon.expire(state, self._store.now()), spec=self.spec, fault=None)

    def is_out_of_step(self, name: str, table: State) -> bool:
        """Whether a table is short of the last change of membership, or has more than members may read yet.

        That is a poll, or its jump over the start of another server, which a round may not have known of.
        """
        known = self.state.horizon_in(name)
        is_unread = table.horizon > known and bool(_is_polled(table) or table.downtime_around(known, known))
        return bool(table.layout) and (table.horizon < self.last_change or is_unread)

    def recorded_already(self, sighting: Sighting) -> Recorded | None:
        """Without a look in the store, if a round has nothing to add."""
        recorded = self._plan(self.state, sighting)
        return recorded if recorded.known is not None and recorded.state == self.state else None

    def record(self, sighting: Sighting) -> Recorded:
        try:
            with self._store.write(self.name, wait=0) as writer:
                before = writer.state
                if before.spec != self.spec and not self._is_in_force():
                    return Recorded(before, None)  # this server is about to hear of newer settings
                if before.spec:
                    state, known, _ = self._plan(before, sighting)
                else:  # the next round stamps after this
                    state, known = self._begun(before), None
                if known is not None and state != before:
                    state = self._write_entries(writer, before, state, sighting)
                if state != before:
                    writer.save(state)
        except _PrunedError:
            return Recorded(before, None)
        return Recorded(state, known, announce(self._store, self.name, state))

    def _plan(self, before: State, sighting: Sighting) -> Recorded:
        """The ledger's next state, but for what its entries add to that."""
        state, known = before, sighting.known
        if known is None:
            marks = msgspec.json.encode(
                {one.name: self._mark(one.name, sighting.shown[one.name]) for one in self._members}
            )
            if (before.spec, before.bookmark) == (self.spec, marks.decode()) and self._covers(before, sighting):
                known = min(before.horizon, sighting.stamp)
            elif not before.spec or sighting.stamp < next_stamp(before):  # a later round has come first
                return Recorded(before, None)
            else:
                state = replace(before, spec=self.spec, bookmark=marks.decode())
                state.horizon = known = sighting.stamp
                state.inherited = sorted(
                    {*before.inherited, *(one.member_name for one in self._members if one.inherit)}
                )
                state.clock = min(
                    [sighting.time, *_last_polls(sighting, self.sources).values()]
                )  # it is complete so far
        elif not (before.spec == self.spec and before.bookmark):  # it has been lost or replaced since
            return Recorded(before, None)

        lags: dict[str, Lag | None] = {}
        in_step = Lag(state.horizon, state.horizon, state.horizon)
        for name in sorted(before.lags.keys() | self.served):  # also those that have left the settings
            lag = self._lag(before, name, sighting)
            if name in self.served and (table := sighting.shown.get(name)) and table.spec:
                if table.spec.apart:
                    next_lag = Lag(
                        max(lag.joinings, table.members_known), state.horizon, table.horizon, table.rescanned
                    )
                else:
                    next_lag = Lag(known, state.horizon, max(known, table.horizon))
                lag = next_lag if next_lag.horizon > lag.horizon else lag
            lags[name] = None if lag == in_step else lag
        return Recorded(replace(state, lags=lags), known)

    def _mark(self, name: str, table: State) -> _Mark:
        polled = table.rescanned if _is_polled(table) and self._chained[name] else 0
        return _Mark(max(table.born, table.expired), table.changed, polled)

    def _covers(self, ledger: State, sighting: Sighting) -> bool:
        """Whether members can already read all that the round shows."""
        watched = [
            (name, table) for name, table in sighting.shown.items() if name in self.served and not _is_polled(table)
        ]
        return all(horizon.resumed(table) <= ledger.horizon and not ledger.lags.get(name) for name, table in watched)

    def _lag(self, ledger: State, name: str, sighting: Sighting) -> Lag:
        """In a table that the ledger has not met yet, nothing has taken effect beyond that table's horizon."""
        at = ledger.horizon if name in ledger.lags else min(ledger.horizon, sighting.before[name].horizon)
        is_first = name not in ledger.lags and not ledger.changed  # the ledger has had no entry yet
        return ledger.lags.get(name) or Lag(min(at, ledger.born) if is_first else at, at, at)

    def _write_entries(self, writer: Writer, before: State, state: State, sighting: Sighting) -> State:
        catching_up = {}  # the tables in which something may take effect later than it was recorded
        opening = {}
        for name, lag in state.lags.items():
            old, new = self._lag(before, name, sighting), lag or Lag(state.horizon, state.horizon, state.horizon)
            if old != new and (lag or old != Lag(before.horizon, before.horizon, before.horizon)):
                if old.joinings <= before.born < new.joinings:  # no joining has ever taken effect there
                    opening[name] = new.horizon
                    old = old._replace(joinings=new.joinings, leavings=min(new.leavings, new.horizon))
                catching_up[name] = old, new
        changed = self._changed_members(before, state)
        members = dict.fromkeys(changed)
        if catching_up:
            after = min(
                old.joinings if old.joinings < new.joinings else old.leavings for old, new in catching_up.values()
            )
            with self._store.read(self.name) as view:
                members |= dict.fromkeys(view.owners_changed(after) if after < before.changed else ())
        if before.awaited_since and _polls_in(before) != _polls_in(state):
            with self._store.read(self.name) as view:
                members |= dict.fromkeys(view.owners_changed(before.awaited_since - 1))
            state = replace(state, awaited_since=0)  # until an entry turns out to be waiting still

        # A leaving can be forgotten once it has taken effect in every table, and no checkpoint is older than that.
        lags = [self._lag(before, name, sighting) for name in self.served]
        tables = [sighting.shown.get(name, sighting.before[name]) for name in self.served]
        floor = min(
            [*(table.floor for table in tables), *(lag.leavings for lag in lags if lag.leavings < before.changed)]
        )
        polls = Polls(_last_polls(sighting, self.sources), self._store.now())
        entries = Entries(writer, before, replace(state, opened=state.opened | opening), floor, catching_up, polls)
        if opening and before.changed:
            entries.tell_everyone()
        everyone = list(members)
        for batch in (everyone[start : start + _BATCH] for start in range(0, len(everyone), _BATCH)):
            links = self._links_of({member: changed[member] for member in batch if member in changed}, sighting)
            with self._store.read(self.name) as view:
                entries.update(list(live_rows(view, batch)), links)
        return entries.state

    def _lost(self, table: str, read: _Mark) -> bool:
        """Whether a hidden table lacks what was read of it, because it is from an older backup than the ledger."""
        with self._store.read(table) as view:
            return view.state.downtime_around(read.changed, read.changed) is not None

    def _changed_members(self, before: State, state: State) -> dict[bytes, _Who | None]:
        """By their ids in the ledger. None is for one that no membership table may have any more."""
        read = _decode_marks(before.bookmark) if before.bookmark and before.spec == self.spec else {}
        if read and before.bookmark == state.bookmark:
            return {}
        changed: dict[bytes, _Who | None] = {}
        marks = _decode_marks(state.bookmark)
        if not read or any(read[name].floor != marks[name].floor or self._lost(name, read[name]) for name in marks):
            with self._store.read(self.name) as view:
                read, changed = {}, dict.fromkeys(view.owners_changed(0))
        for members in self._members:
            with self._store.read(members.name) as view:
                for value in view.owners_changed(read[members.name].changed if read else 0):
                    who = _Who(members.member_name, members.inherit, value)
                    changed[member_id(who.name, value, inherit=who.inherit)] = who
        return changed

    def _links_of(self, batch: Mapping[bytes, _Who | None], sighting: Sighting) -> dict[bytes, Links]:
        """What the membership tables say at the round's instant. A member may have several rows for one owner."""
        links: dict[bytes, Links] = {member: {} for member in batch}
        for members in self._members:
            kind = members.member_name, members.inherit
            ids = {who.value: member for member, who in batch.items() if who and who[:2] == kind}
            name = "" if members.owner_name == usual_owner(self.name) else members.owner_name
            polls = tuple(one for one in self._chained[members.name] if _is_polled(sighting.shown[one]))
            at = sighting.shown[members.name].horizon
            with self._store.read(members.name) as view:
                if not (view.state.is_whole_at(at) and view.state.expired <= at <= view.state.horizon):
                    raise _PrunedError
                for row in live_rows(view, list(ids), at):
                    if (owner := _owner_in(row.body, members.owner_column)) is not None:
                        found = links[ids[row.owner]]
                        found[name, owner] = min(found.get((name, owner), polls), polls)
        return links


def next_stamp(ledger: State) -> int:
    """The least that a round can reserve for this ledger."""
    return ledger.horizon + 1


def has_recorded(ledger: State, name: str, table: State) -> bool:
    """Whether a ledger has read all that the store has of one of its membership tables."""
    mark = _decode_marks(ledger.bookmark or "{}").get(name)
    return mark is not None and mark.changed >= table.changed


def _is_polled(table: State) -> bool:
    return bool(table.spec and table.spec.apart)


def _last_polls(sighting: Sighting, sources: Iterable[str]) -> dict[str, int]:
    return {name: sighting.shown[name].rescanned for name in sources if _is_polled(sighting.shown[name])}


def _polls_in(ledger: State) -> dict[str, int]:
    return {name: mark.polled for name, mark in _decode_marks(ledger.bookmark or "{}").items()}


def _owner_in(body: bytes, column: str) -> str | None:
    """As the ledger writes it. A membership of null is one of nothing."""
    fields = split_fields(body)
    if (encoded := value_or_null(fields.get(OWNER_FIELD))) is not None:
        return owner_text(b64decode(encoded))
    value = value_or_null(fields[column])
    if isinstance(value, Raw):
        return bytes(value).decode()
    return str(value) if type(value) in (str, int) else None
