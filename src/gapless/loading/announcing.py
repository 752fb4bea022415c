"""Tells the store how a load went. The outcome is settled by then, so a store out of reach does not change it."""

import re
from collections.abc import Collection, Sequence
from contextlib import closing, suppress

from gapless.config import Config
from gapless.errors import GaplessError, TryAgainError
from gapless.loading.parsing import DATE_FORMATS
from gapless.loading.table_load import TableLoad
from gapless.sequencer.restarts import note_start
from gapless.site import Site
from gapless.status import loads as notes
from gapless.store.model import EVERYONE

_QUOTED = re.compile(r"""(?<!\w)'(?:[^'\\]|\\.)*'|".*\"""", re.DOTALL)
_HARMLESS = (*",;|\t", *DATE_FORMATS)  # which messages quote, and which are no cells


def announce_success(config: Config, loads: Sequence[TableLoad]) -> None:
    for each in loads:
        if not each.served:
            message = f"Table {each.name!r} is not in the configuration, so it will not be served."
            each.warnings.add("served", f"{message} Add it under [tables].")
    if not (served := [name for each in loads for name in each.served]):
        return
    try:
        with closing(Site(config)) as site:
            note_start(site.store, config.tables)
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
    if site.config.tables[table].poll or site.config.poll:
        from gapless.sequencer import Sequencer  # slow to import, and few loads need it

        Sequencer(site, serving=False).rescan(table)
    site.store.syncs.record(table, [EVERYONE])


def announce_refusal(config: Config, loads: Sequence[TableLoad], error: GaplessError) -> None:
    culprits = ", ".join(repr(each.name) for each in loads if each.problems)
    names = {repr(name) for each in loads for name in (each.name, *each.columns, *_HARMLESS)}
    reasons: dict[str, str] = {}
    for each in loads:
        if each.problems:
            reason = " ".join(_without_cells(problem, names) for problem in each.problems)
        elif culprits:
            reason = f"It is loaded together with {culprits}, whose files were refused."
        else:
            reason = _without_cells(error, names)
        reasons |= dict.fromkeys(each.served, reason)
    if reasons:
        with suppress(GaplessError, OSError), closing(Site(config)) as site:
            notes.note_refusal(site.store, reasons)


def _without_cells(problem: GaplessError, names: Collection[str]) -> str:
    """The store must keep no content that `erase` could miss.

    A message has cells only after its first colon, and in quotes. So of what is quoted there, only `names` stay. But
    the source's own words may hold anything, and give way to the name of its error, such as "unique violation".
    """
    place, colon, cause = problem.message.partition(": ")
    if colon and problem.__cause__ and not isinstance(problem, TryAgainError):
        cause = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(problem.__cause__).__name__).lower() + "."
    cause = _QUOTED.sub(lambda quoted: quoted[0] if quoted[0] in names else "'…'", cause)
    return f"{place}{colon}{cause} {problem.hint or ''}".rstrip()


def _warn_of_store(load: TableLoad, error: Exception) -> None:
    load.warnings.add("store", f"The rows are loaded, but the store was not told, so last_sync_at may lag: {error}")
