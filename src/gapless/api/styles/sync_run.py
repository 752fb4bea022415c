"""A run over many tables, which ends with all of them at one instant. Sync and shapes are two ways to send it.

The first page fixes the instant, as a horizon for each table, and the cursor carries those. Pages then go through the
tables in turn. If pruning has taken versions of that instant before they were read, the run does not end there: it
takes a newer instant and goes through the tables again, which brings every row that has changed since.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gapless.access.rules.grants import Access
from gapless.api.request.call import Call
from gapless.api.request.errors import ApiError, unavailable
from gapless.api.request.reading import read_rows
from gapless.api.request.sending import room_for_a_page
from gapless.api.request.service import Service
from gapless.api.styles.changes import ChangesPage, read_changes
from gapless.api.styles.sync_tables import Wanted
from gapless.reading.checkpoints import can_follow, can_read_at
from gapless.reading.rows import Rows, rows_for
from gapless.status.checkpoints import Checkpoint
from gapless.store.model import PAGE_BYTES, State


class RunLostError(Exception):
    """The store has forgotten deletions that the run needs, so only a new run can go on."""


class TableSpan(Struct, array_like=True, gc=False):
    """What a run has to read of one table."""

    held: int  # the client's checkpoint; 0 if the table comes whole
    after: int  # equal to `at` if there is nothing to read
    at: int


class SyncRun(Struct, array_like=True):
    spans: list[TableSpan]  # one for each wanted table, in their order
    stale: list[str]
    total: int = 0  # rows in the tables that come whole
    position: int = 0  # of the table to read next
    resume: bytes = b""  # within that table
    torn: bool = False  # whether some of the instant was pruned before it was read
    last_leaving: int = 0  # a member's, when the run was planned

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


decode_run = msgspec.msgpack.Decoder(SyncRun).decode


class PageSize(NamedTuple):
    rows: int  # and deleted keys
    bytes: int = PAGE_BYTES


class RunPage(NamedTuple):
    changes: dict[str, ChangesPage]  # of the tables that have some, by the client's names
    run: SyncRun  # as it stands after this page
    more: bool


async def plan(call: Call, tables: Sequence[Wanted], held: Sequence[int]) -> SyncRun:
    """A run to the newest instant. A table comes whole if its checkpoint in `held` is 0, or has expired.

    This goes by states that are in memory, so an idle table is never opened.
    """
    instant = await call.instant([wanted.served.name for wanted in tables])
    spans, reachable = [], instant.horizons is not None
    for wanted, checkpoint in zip(tables, held, strict=True):
        name = wanted.served.name
        state = instant.states[name]
        at = instant.horizons[name] if instant.horizons else state.horizon
        if state.horizon < checkpoint or (instant.stale and checkpoint < state.changed):
            state = await call.state(name)  # the one in memory may be too old to tell
        _require_key(wanted, state)
        if not can_follow(state, checkpoint):
            checkpoint = 0
        if wanted.filters and not checkpoint:
            wanted.selection(state)  # refuses a bad value, even if the table has nothing to read
        if (
            instant.stale
            and not wanted.served.spec.apart
            and checkpoint < at
            and not (can_follow(state, at) and state.is_whole_at(at))
        ):
            at, reachable = state.horizon, False
        at = max(at, checkpoint)  # a client that is ahead of the instant is not taken back
        spans.append(TableSpan(checkpoint, checkpoint if checkpoint < state.changed else at, at))
    if not reachable:  # that instant is pruned or unknown, so a client stays at its own while a table is behind
        is_one_table = sum(not wanted.served.spec.apart for wanted in tables) == 1  # which is always at one instant
        if not (instant.stale and (is_one_table or all(span.held for span in spans))):
            raise unavailable("These tables have no instant in common at present. Please retry, or ask for fewer.")
        spans = [TableSpan(span.held, span.held, span.held) if span.held else span for span in spans]
        if oldest := min((span.held for span in spans if span.held), default=0):  # and is no more complete than that
            call.stale = {name: min(since, oldest) for name, since in call.stale.items()}
    stale = set(instant.stale)
    names = [wanted.name for wanted in tables if wanted.served.name in stale] if stale else []
    return SyncRun(spans, names, last_leaving=call.caller.last_leaving)


async def first_page(
    call: Call, tables: Sequence[Wanted], held: Sequence[int], size: PageSize, *, counted: bool = False
) -> RunPage:
    """Of a new run: see `plan`. Only one that is `counted` has a total."""
    for _ in range(3):
        run = await plan(call, tables, held)
        if counted:
            run.total = await _count_whole(call, tables, run)
        try:
            return await _read(call, tables, run, size)
        except RunLostError:  # a table expired after the run was planned
            await call.freshen([wanted.served.name for wanted in tables], move_horizons=False)
    raise unavailable()


async def next_page(call: Call, tables: Sequence[Wanted], run: SyncRun, size: PageSize) -> RunPage:
    if run.position == len(tables):
        run = await _catch_up(call, tables, run)
    return await _read(call, tables, run, size)


async def _count_whole(call: Call, tables: Sequence[Wanted], run: SyncRun) -> int:
    """The rows in the tables that come whole."""
    whole = [wanted for wanted, span in zip(tables, run.spans, strict=True) if not span.after]

    def count(wanted: Wanted, rows: Rows) -> int:
        return rows.count(wanted.selection(rows.state))

    return sum([await read_rows(call, wanted.served.name, partial(count, wanted)) for wanted in whole])


def note_checkpoints(call: Call, tables: Sequence[Wanted], page: RunPage) -> None:
    """For the key's lag in `status`."""
    if not page.more:
        for wanted, span in zip(tables, page.run.spans, strict=True):
            if span.at != span.held:
                checkpoint = Checkpoint(wanted.served.name, "sync", span.held, span.at, span.at)
                call.service.recorder.checkpoints.see(call.key, checkpoint)


def _require_key(wanted: Wanted, state: State) -> None:
    if not (state.layout or wanted.served.layout(state)).key:
        message = f"Table '{wanted.name}' has no key, so only the tables style serves it."
        raise ApiError(403, "not_permitted", message)


async def _catch_up(call: Call, tables: Sequence[Wanted], run: SyncRun) -> SyncRun:
    await call.freshen([wanted.served.name for wanted in tables], move_horizons=False)
    reached = [span.at for span in run.spans]
    later = await plan(call, tables, reached)
    if not all(span.held for span in later.spans):
        raise RunLostError
    if later.stale and later.last_leaving > run.last_leaving:
        raise RunLostError  # some pages have left out that owner's rows, and this instant may be from before it left
    if [span.at for span in later.spans] == reached:
        raise unavailable("These tables have no newer instant yet. Please retry.")
    spans = [replace(new, held=old.held) for old, new in zip(run.spans, later.spans, strict=True)]
    return SyncRun(spans, later.stale, run.total, last_leaving=later.last_leaving)


async def _read(call: Call, tables: Sequence[Wanted], run: SyncRun, size: PageSize) -> RunPage:
    unread = [n for n, span in enumerate(run.spans) if span.after < span.at and n >= run.position]
    if not unread:
        return RunPage({}, replace(run, position=len(tables)), run.torn)
    due = {position: await call.access(tables[position].served.name) for position in unread}
    if run.stale and call.caller.last_leaving > run.last_leaving:
        raise RunLostError  # earlier pages counted on that owner's rows, and there is no newer instant to go on to

    def fill() -> RunPage:
        with room_for_a_page(size.bytes) as most_bytes:
            page = _fill_page(call.service, tables, run, due, size.rows, most_bytes)
        if page.more and not run.resume and run.position == 0:
            call.service.open_runs.note(span.at for span in run.spans if span.after < span.at)
        return page

    return await call.service.in_thread(fill)


def _fill_page(
    service: Service, tables: Sequence[Wanted], run: SyncRun, due: Mapping[int, Access], limit: int, most_bytes: int
) -> RunPage:
    """A full page goes on until it finds a change that does not fit, so that `more` tells of no other owner's."""
    found: dict[str, ChangesPage] = {}
    torn, size = run.torn, 0
    for position, access in due.items():
        wanted, span = tables[position], run.spans[position]
        with service.store.read(wanted.served.name) as view:
            rows = rows_for(view, access)
            state = rows.state
            if not can_read_at(state, span.at) or (span.after and not can_follow(state, span.after)):
                raise RunLostError
            torn |= not state.is_whole_at(span.at)
            # No page shows an owner that the caller has left. While a table is behind, there is no newer instant.
            torn |= rows.left_after(span.at) and not run.stale
            room = min(limit, max(0, most_bytes - size) // (state.widest or 1)) if found else limit
            resume = run.resume if position == run.position else b""
            changes = read_changes(
                rows, wanted.selection(state), after=span.after, at=span.at, resume=resume, limit=room
            )
        if changes.size:
            found[wanted.name] = changes
        if changes.resume is not None:
            return RunPage(found, replace(run, position=position, resume=changes.resume, torn=torn), more=True)
        limit -= changes.size
        size += sum(map(len, changes.parts)) + sum(map(len, changes.deleted))
    return RunPage(found, replace(run, position=len(tables), resume=b"", torn=torn), more=torn)
