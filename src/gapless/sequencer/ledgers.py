"""The scheduler's part in memberships: it settles each ledger as a round ends. See `memberships` for the rules."""

from collections.abc import Collection, Iterable, Iterator

from gapless.errors import GaplessError
from gapless.sequencer.memberships import Ledger
from gapless.sequencer.tables import Moment, Table, Tables
from gapless.site import Site
from gapless.store.interface import PassRunningError


class Ledgers:
    """A member's request is known by naming the hidden tables that its ledger is made from, beside those it reads."""

    def __init__(self, site: Site, tables: Tables, *, adopt: bool) -> None:
        self._tables = tables
        self._all = Ledger.all(site.config, site.store, adopt=adopt)
        # Tables that a long pass keeps from showing a change of membership, and the horizon at which each waits.
        self.held_back: dict[str, int] = {}  # replaced whole, since requests read it

    def asked_for(self, names: Collection[str]) -> list[Ledger]:
        """The ledgers that a request needs."""
        return [ledger for ledger in self._all if ledger.sources[0] in names]

    def lagging(self, names: Collection[str]) -> Iterator[tuple[Table, int]]:
        """A request's tables whose horizons are short of the last change of membership, each with its stamp."""
        for ledger in self.asked_for(names):
            for table in (self._tables.all[name] for name in ledger.served.intersection(names)):
                if table.state.layout and table.state.horizon < ledger.last_change:
                    yield table, ledger.last_change

    def settle(self, left_out: set[str], requests: Iterable[Collection[str]], began: Moment) -> bool:
        """Call it after a round's passes, and before its cut. Returns whether there was news for any member.

        A ledger that is not up to date puts its hidden tables in `left_out`, so that members' answers are stale.
        """
        has_news = False
        for ledger in self._all:
            sources = [self._tables.all[name] for name in ledger.sources]
            if any(source.name in left_out or not _is_current(source) for source in sources):
                continue
            try:
                has_news |= ledger.settle({name: self._tables.all[name].state for name in ledger.tables})
            except GaplessError as error:
                for source in sources:
                    self._tables.did_not_pass(source, error, began)
                left_out.update(source.name for source in sources if not source.polled)
            if ledger.is_behind:
                left_out.update(ledger.sources)

        # Only for those who ask. Otherwise each change of membership would write to every table with that owner.
        for names in requests:
            for table, stamp in self.lagging(names):
                if table.name not in left_out:
                    self._reach(table, stamp, began)
        self._forget_caught_up()
        return has_news

    def _reach(self, table: Table, stamp: int, began: Moment) -> None:
        try:
            state = table.passes.reach(table.state, stamp)
        except PassRunningError:  # it may yet commit earlier stamps
            state = None
        except GaplessError as error:
            self._tables.failed(table, error, began)
            state = None
        if state:
            self._tables.remember(table, state)
        else:
            self._tables.outdated.add(table.name)
            self.held_back = {**self.held_back, table.name: table.state.horizon}

    def _forget_caught_up(self) -> None:
        tables = self._tables.all
        self.held_back = {name: at for name, at in self.held_back.items() if tables[name].state.horizon <= at}


def _is_current(source: Table) -> bool:
    """Whether it holds what the source last showed, under the settings in force."""
    state = source.state
    return bool(state.layout and not source.failure and state.spec == source.passes.spec_for(state))
