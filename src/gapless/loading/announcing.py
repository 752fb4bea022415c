"""Tells the store how a load went. The outcome is settled by then, so a store out of reach does not change it."""

from collections.abc import Sequence
from contextlib import closing, suppress

from gapless.config import Config
from gapless.errors import GaplessError
from gapless.loading.table_load import TableLoad
from gapless.site import Site
from gapless.status import loads as notes
from gapless.store.model import EVERYONE


def announce_success(config: Config, loads: Sequence[TableLoad]) -> None:
    for each in loads:
        if not each.served:
            message = f"Table {each.name!r} is not in the configuration, so it will not be served."
            each.warnings.add("served", f"{message} Add it under [tables].")
    if not (served := [name for each in loads for name in each.served]):
        return
    try:
        with closing(Site(config)) as site:
            notes.note_success(site.store, served)
            for each in loads:
                try:
                    for name in each.served:
                        note_load(site, name)
                except GaplessError as error:
                    _warn_of_store(each, error)
    except (GaplessError, OSError) as error:
        _warn_of_store(loads[-1], error)


def note_load(site: Site, table: str) -> None:
    """A load moves `last_sync_at` even if no row changed. A polled table has no triggers, so it is read first."""
    if site.config.tables[table].poll:
        from gapless.sequencer import Sequencer  # slow to import, and few loads need it

        Sequencer(site, serving=False).rescan(table)
    site.store.syncs.record(table, [EVERYONE])


def announce_refusal(config: Config, loads: Sequence[TableLoad], error: GaplessError) -> None:
    culprits = ", ".join(repr(each.name) for each in loads if each.problems)
    reasons: dict[str, str] = {}
    for each in loads:
        if each.problems:
            reason = " ".join(map(_without_cells, each.problems))
        elif culprits:
            reason = f"It is loaded together with {culprits}, whose files were refused."
        else:
            reason = _without_cells(error)
        reasons |= dict.fromkeys(each.served, reason)
    if reasons:
        with suppress(GaplessError, OSError), closing(Site(config)) as site:
            notes.note_refusal(site.store, reasons)


def _without_cells(problem: GaplessError) -> str:
    """The store must keep no content that `erase` could miss. A message quotes cells only after its first colon."""
    return f"{problem.message.partition(': ')[0].rstrip('.')}. {problem.hint or ''}".rstrip()


def _warn_of_store(load: TableLoad, error: Exception) -> None:
    load.warnings.add("store", f"The rows are loaded, but the store was not told, so last_sync_at may lag: {error}")
