"""Writes a ledger's entries: each joining, leaving and delay. `ledger_writer` says when they take effect."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gapless.store.interface import View, Writer
from gapless.store.ledger import Delay, Entry, Span, decode_entry, entry_key
from gapless.store.model import Lag, Selection, State
from gapless.store.owners import FOR_EVER, StampRange


class Row(NamedTuple):
    stamp: int
    owner: bytes  # in the store's sense: a member
    body: bytes


def live_rows(view: View, owners: Sequence[bytes], at: int) -> Iterator[Row]:
    found = view.owners.stamps([StampRange(owner, 0, at, FOR_EVER) for owner in owners])
    for stamp, _, owner, deleted, _, body in view.owners.fetch([s for some in found for s in some], Selection(), at):
        if not deleted:
            yield Row(stamp, owner or b"", body)


class Entries:
    """Brings a ledger's entries in line with its next state."""

    def __init__(
        self, writer: Writer, before: State, state: State, floor: int, catching_up: Mapping[str, tuple[Lag, Lag]]
    ) -> None:
        self._writer = writer
        self._until = before.horizon  # no later row was shown to a member who is leaving now
        # Nothing says how old the memberships are that a ledger starts with. 0 would mean that nothing is stale.
        self._complete_until = before.clock if before.bookmark else 1
        self._floor = floor
        self._catching_up = catching_up
        # A delay is news for the member too, and a table's horizon may be ahead of the ledger's.
        self._news = max([state.horizon, before.changed + 1, *(new.horizon for _, new in catching_up.values())])
        self.state = state

    def update(self, rows: Sequence[Row], owners: Mapping[bytes, set[str]]) -> None:
        """`rows` are all the entries of some members, and `owners` says whose some of those members are now."""
        stored = {(row.owner, (entry := decode_entry(row.body)).owner): (row.stamp, entry) for row in rows}
        entries = {key: entry for key, (_, entry) in stored.items()}
        entries |= {
            (m, owner): Entry(owner, []) for m in owners for owner in sorted(owners[m]) if (m, owner) not in stored
        }

        written: dict[tuple[bytes, str], Entry] = {}
        gained: defaultdict[bytes, int] = defaultdict(int)
        for (member, owner), entry in entries.items():
            is_member = bool(entry.spans and entry.spans[-1].is_open)
            if member in owners and (owner in owners[member]) != is_member:
                entry = written[member, owner] = self._left(entry) if is_member else self._joined(entry)
                gained[member] += -1 if is_member else 1
            if delays := list(self._delays(entry.spans)):
                written[member, owner] = replace(entry, delays=[*entry.delays, *delays])
                gained[member] += 0
        for key, entry in entries.items():
            # Only for the members who get news anyway: what the others read must stay the same.
            if key[0] in gained and (shorter := self._without_old_spans(written.get(key, entry))) != entry:
                written[key] = shorter
        if written:
            self._write(written, [stored[key][0] for key in written if key in stored], gained)

    def tell_everyone(self) -> None:
        self.state = replace(self.state, changed=self._news, renewed=self._news)

    def _joined(self, entry: Entry) -> Entry:
        stamp = self.state.horizon
        return replace(entry, spans=[*entry.spans, Span(stamp)], times={**entry.times, stamp: self._complete_until})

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
        return Entry(entry.owner, kept, delays, {stamp: at for stamp, at in entry.times.items() if stamp in stamps})

    def _write(
        self, written: Mapping[tuple[bytes, str], Entry], replaced: list[int], gained: Mapping[bytes, int]
    ) -> None:
        if replaced:  # no reader needs an old entry, since the new one has its history
            self._writer.replace(replaced, self._news)
            self._writer.forget(replaced)
        kept = [(member, entry) for (member, _), entry in written.items() if entry.spans]
        self._writer.append(
            [
                (number, entry_key(member, entry.owner), member, False, None, msgspec.json.encode(entry))
                for number, (member, entry) in enumerate(kept, self.state.changes + 1)  # `changes` numbers them
            ]
        )
        self._writer.add_tallies(gained, self._news)
        self.state = replace(self.state, changes=self.state.changes + len(kept), changed=self._news)
