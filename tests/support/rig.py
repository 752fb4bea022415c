"""A sequencer in the test's own process, with a client that follows its store as a mirror would."""

import json
from contextlib import closing, suppress
from dataclasses import dataclass
from decimal import Decimal

import pytest

from gapless.clock import micros, system_clock
from gapless.config import read_config
from gapless.config.shared import Shared
from gapless.errors import GaplessError
from gapless.sequencer import Sequencer, starting
from gapless.site import Site
from gapless.source.interface import Watched
from gapless.store.model import Frame, Selection

_STAMPED = Frame(closing=(b',"_deleted":false,"_second":', b',"_deleted":true,"_second":'))
_ALL = 10**6


def only(engine):
    """Marks a test that is about one source engine."""
    return pytest.mark.parametrize("source", [engine], indirect=True)


@dataclass
class Changes:
    """What one pass sent to one client."""

    put: list
    deleted: list
    rescanned: bool
    expired: bool  # the client's checkpoint was refused, and it began again

    def __bool__(self):
        return bool(self.put or self.deleted or self.expired)


class Rig:
    """Tables default to `birds`, and owners to all."""

    def __init__(self, site):
        self.site = site
        self.sequencer = None
        self.frozen = None  # an instant at which the clock stands still
        self._skew = 0
        self._clients = {}

    def jump(self, seconds):
        """Move the sequencer's clock."""
        self._skew += micros(seconds)

    def now(self):
        return self.frozen or system_clock() + self._skew

    def start(self, settings="[tables.birds.watermark]", *, take_over=False):
        """As `gapless serve` starts, but with no pass yet. The clients keep their copies over a restart."""
        self.stop()
        site = Site(read_config(self.site.configure(settings).config), clock=self.now)
        self.sequencer = Sequencer(site)
        starting.check(site, take_over=take_over)
        self.sequencer.note_start()
        starting.install_capture(site)
        specs = Shared.of(site.config).specs
        with suppress(GaplessError):
            site.source.keep_only(specs, [old for spec in specs if (old := self.state(spec.table).spec)], site.store.id)
        return self

    def follow(self, settings="[tables.birds.watermark]"):
        """Start, and read every table in."""
        self.start(settings)
        for table in self.sequencer.passes:
            self.sync(table)
        return self

    def stop(self):
        if self.sequencer:
            self.sequencer.close()
            self.sequencer = None

    def state(self, table="birds"):
        return self.sequencer.site.state(table)

    def watched(self):
        return [Watched(state.spec, state.bookmark) for state in map(self.state, self.sequencer.passes)]

    def with_work(self, tables=None):
        """The tables for which the source asks for a pass."""
        site = self.sequencer.site
        with closing(site.source.snapshot(site.store.id)) as snapshot:
            return snapshot.with_work(tables or self.watched())

    def sync(self, table="birds", owner=None):
        """Run a pass, and bring a client up to date."""
        before = self.state(table)
        after = self.sequencer.passes[table].run(wait=30)
        changes = self.fetch(table, owner)
        changes.rescanned = after.rescanned != before.rescanned
        return changes

    def fetch(self, table="birds", owner=None):
        """Bring a client up to date with the store. Changes alone must give it all that a listing would."""
        checkpoint, copy = self._clients.get((table, owner), (0, {}))
        selection = Selection(owner=owner and owner.encode())
        with self.sequencer.site.store.read(table) as view:
            state = view.state
            if expired := bool(checkpoint) and not state.floor <= checkpoint <= state.horizon:
                checkpoint, copy = 0, {}
            keyed = bool(state.layout and state.layout.key)
            page = view.by_stamp(selection, _STAMPED, after=checkpoint, at=state.horizon, limit=_ALL, tombstones=keyed)
            listed = _decode(view.by_key(selection, Frame(), after=b"", limit=_ALL).rows)
            assert view.count(selection) == len(listed)

        changes = Changes([], [], rescanned=False, expired=expired)
        for row in _decode(page.rows):
            del row["_second"]
            (changes.deleted if row.pop("_deleted") else changes.put).append(row)
        if state.layout and state.spec.needs_key:  # only a row feed promises tombstones
            key = state.layout.key
            for row in changes.deleted:
                copy.pop(repr([row[column.field] for column in key]), None)
            copy |= {repr([row[column.field] for column in key]): row for row in changes.put}
            assert sorted(map(repr, copy.values())) == sorted(map(repr, listed))
        self._clients[table, owner] = state.horizon, copy
        return changes

    def listing(self, table="birds", **selection):
        """The live rows' JSON, in the order of their keys."""
        with self.sequencer.site.store.read(table) as view:
            return view.by_key(Selection(**selection), Frame(), after=b"", limit=_ALL).rows

    def rows(self, table="birds", **selection):
        return [tuple(row.values()) for row in _decode(self.listing(table, **selection))]

    def history(self, table="birds"):
        """Every body that the store holds: live, replaced or deleted."""
        with self.sequencer.site.store.write(table, wait=30) as writer:
            return [json.loads(version.body) for version in writer.fetch(writer.stamps(0, 2**62, _ALL))]


def _decode(rows):
    return json.loads(b"[%s]" % rows, parse_float=Decimal)


def ids(rows):
    return sorted(row["id"] for row in rows)
