"""Writes a ledger's entries: each joining, leaving and delay. `ledger_writer` says when they take effect."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gapless.store.interface import Writer
from gapless.store.ledger import Awaited, Delay, Entry, Row, Span, decode_entry, entry_key
from gapless.store.model import Lag, State

# A member's links: by the owner's name and value, as an `Entry` has them, the polls that a new one has to wait for.
Links = dict[tuple[str, str], tuple[str, ...]]


class Polls(NamedTuple):
    began: Mapping[str, int]  # when the last poll of each polled membership table did
    now: int

    def confirm(self, awaited: Awaited) -> bool:
        """A table that is no longer polled is read in every round."""
        return all(awaited.seen < self.began[name] <= self.now for name in awaited.polls if name in self.began)


class Entries:
    """Brings a ledger's entries in line with its next state."""

    def __init__(
        self,
        writer: Writer,
        before: State,
        state: State,
        floor: int,
        catching_up: Mapping[str, tuple[Lag, Lag]],
        polls: Polls,
    ) -> None:
        self._polls = polls
        self._writer = writer
        self._until = before.horizon  # no later row was shown to a member who is leaving now
        # Nothing says how old the memberships are that a ledger starts with. 0 would mean that nothing is stale.
        self._complete_until = before.clock if before.bookmark else 1
        self._floor = floor
        self._catching_up = catching_up
        # A delay is news for the member too, and a table's horizon may be ahead of the ledger's.
        self._news = max([state.horizon, before.changed + 1, *(new.horizon for _, new in catching_up.values())])
        self.state = state

    def update(self, rows: Sequence[Row], links: Mapping[bytes, Links]) -> None:
        """`rows` are all the entries of some members, and `links` says whose some of those members are now."""
        stored = {(row.owner, (e := decode_entry(row.body)).name, e.owner): (row.stamp, e) for row in rows}
        entries = {key: entry for key, (_, entry) in stored.items()}
        for member, its_links in links.items():
            for name, owner in sorted(its_links):
                entries.setdefault((member, name, owner), Entry(owner, [], name=name))

        written: dict[tuple[bytes, str, str], Entry] = {}
        gained: defaultdict[bytes, int] = defaultdict(int)
        for key, old in entries.items():
            member = key[0]
            entry = self._linked(old, links[member].get(key[1:])) if member in links else old
            if entry.awaited:
                entry = self._waiting(entry, entry.awaited)
            if entry is not old:
                written[key] = entry
                gained[member] += entry.is_open - old.is_open
            if delays := list(self._delays(entry.spans)):
                written[key] = replace(entry, delays=[*entry.delays, *delays])
                gained[member] += 0
        for key, entry in entries.items():
            # Only for the members who get news anyway: what the others read must stay the same.
            if key[0] in gained and (shorter := self._without_old_spans(written.get(key, entry))) != entry:
                written[key] = shorter
        if written:
            self._write(written, [stored[key][0] for key in written if key in stored], gained)

    def tell_everyone(self) -> None:
        self.state = replace(self.state, changed=self._news, renewed=self._news)

    def _linked(self, entry: Entry, polls: tuple[str, ...] | None) -> Entry:
        """`polls` is None if no row makes this link. It returns the same object if nothing changes."""
        if entry.is_open:
            return self._left(entry) if polls is None else entry
        if polls is None:
            return replace(entry, awaited=None) if entry.awaited else entry
        unseen = entry.awaited.unseen if entry.awaited else self._complete_until
        if not polls:
            return self._joined(entry, unseen)
        if entry.awaited and entry.awaited.polls == polls:
            return entry
        return replace(entry, awaited=Awaited(polls, self._polls.now, unseen, self._news))

    def _waiting(self, entry: Entry, awaited: Awaited) -> Entry:
        if self._polls.confirm(awaited):
            return self._joined(entry, awaited.unseen)
        if not 0 < self.state.awaited_since <= awaited.stamp:
            self.state = replace(self.state, awaited_since=awaited.stamp)
        if awaited.seen > self._polls.now:  # the clock has been set back
            return replace(entry, awaited=awaited._replace(seen=self._polls.now))
        return entry

    def _joined(self, entry: Entry, unseen: int) -> Entry:
        stamp = self.state.horizon
        return replace(entry, spans=[*entry.spans, Span(stamp)], times={**entry.times, stamp: unseen}, awaited=None)

    def _left(self, entry: Entry) -> Entry:
        stamp, (*earlier, last) = self.state.horizon, entry.spans
        spans = [*earlier, Span(last.joined, self._until, stamp)]
        return replace(entry, spans=spans, times={**entry.times, stamp: self._complete_until})

    def _delays(self, spans: Sequence[Span]) -> Iterator[Delay]:
        for table, (old, new) in self._catching_up.items():
            for span in spans:
                if old.joinings < span.joined <= new.joinings:
                    yield Delay(table, span.joined, True, new.horizon, old.horizon)
                if old.leavings < span.left <= new.leavings:
                    yield Delay(table, span.left, False, new.horizon, old.horizon)

    def _without_old_spans(self, entry: Entry) -> Entry:
        kept = []
        for span in entry.spans:
            ended = max([span.left, *(delay.at for delay in entry.delays if delay.stamp == span.left)])
            if ended > self._floor:
                kept.append(span)
            elif ended > self.state.floor:  # so a table that is away now expires what its members held, once it is back
                self.state = replace(self.state, floor=ended)
        stamps = {stamp for span in kept for stamp in (span.joined, span.left)}
        delays = [delay for delay in entry.delays if delay.stamp in stamps]
        times = {stamp: at for stamp, at in entry.times.items() if stamp in stamps}
        return replace(entry, spans=kept, delays=delays, times=times)

    def _write(
        self, written: Mapping[tuple[bytes, str, str], Entry], replaced: list[int], gained: Mapping[bytes, int]
    ) -> None:
        if replaced:  # no reader needs an old entry, since the new one has its history
            self._writer.replace(replaced, self._news)
            self._writer.forget(replaced)
        kept = [(member, entry) for (member, _, _), entry in written.items() if entry.spans or entry.awaited]
        self._writer.append(
            [
                (number, entry_key(member, entry), member, False, None, msgspec.json.encode(entry))
                for number, (member, entry) in enumerate(kept, self.state.changes + 1)  # `changes` numbers them
            ]
        )
        self._writer.add_tallies(gained, self._news)
        self.state = replace(self.state, changes=self.state.changes + len(kept), changed=self._news)
