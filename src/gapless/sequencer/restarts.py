"""What a start does about a store that may have come from a backup, here or in another database.

A store cannot tell a restore from a restart, and need not. Either way it issued nothing between its last horizon and
its next start. So each start records that span, and the horizon jumps over it. After an ordinary restart no client has
a checkpoint in there. After a restore, those who have one start again (see `reading.checkpoints`).
"""

import logging
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from gapless.errors import ConfigError, GaplessError
from gapless.sequencer import horizon, roll
from gapless.store.interface import PassRunningError, Store
from gapless.store.model import Downtime, State
from gapless.store.webhooks import pause_webhook

log = logging.getLogger("gapless")

# Every read decodes them, so their number is bounded. Past it the shortest go, which are the least likely restores.
_NEWEST_KEPT, _LONGEST_KEPT = 16, 16
_WAIT = 0.2  # seconds, for a table's lock


def refuse_copy(store: Store, *, take_over: bool) -> None:
    """Refuse a copy of a store, such as staging gets with a dump, unless it is meant. It must call no customer."""
    if store.is_copy():
        if not take_over:
            raise ConfigError(
                "The store was copied here from another database, with its API keys and webhooks.",
                hint="To serve it here, run `gapless serve --take-over` once, which pauses those webhooks. "
                "To start with no keys, drop the schema gapless_store first.",
            )
        for key in store.keys.with_webhooks():
            pause_webhook(store.keys, key, "The store was copied from another database.")
        roll.clear(store)
    with suppress(GaplessError):  # it takes no writes at present, and the next start will do
        store.adopt_home()


def note_start(store: Store, tables: Iterable[str]) -> None:
    """Call it before this process moves any horizon, or gives a sync time."""
    try:
        now = store.now()
        last_sync = store.syncs.latest()
        for table in tables:
            with suppress(PassRunningError):  # another process is at work, and has recorded its own start
                _note(store, table, last_sync, now)
    except GaplessError as error:  # a store that is full must still be served
        log.warning("This start could not be recorded. If the store was restored, run `gapless expire`. %s", error)


def _note(store: Store, table: str, last_sync: int, now: int) -> None:
    with store.read(table) as view:
        if not view.state.spec:  # it has issued nothing, and its first read will put the floor above all there is
            return
    with store.write(table, _WAIT) as writer:
        state = writer.state
        state = replace(state, downtimes=_worth_keeping(state, Downtime(state.horizon, last_sync, now)))
        if store.syncs.recorded(table) > max(state.changed, state.renewed):
            state = horizon.expire(state, now)  # its file is from an older backup than the catalog
        writer.save(state)


def _worth_keeping(state: State, newest: Downtime) -> list[Downtime]:
    # The newest covers one from the same horizon, unless a command has given a sync time in between.
    distinct = [down for down in state.downtimes if down.horizon < newest.horizon or down.last_sync < newest.last_sync]
    downtimes = [down for down in distinct if down.resumed > state.floor]
    downtimes.append(newest)
    longest = sorted(downtimes[:-_NEWEST_KEPT], key=lambda down: down.horizon - down.ended)[:_LONGEST_KEPT]
    return sorted(longest) + downtimes[-_NEWEST_KEPT:]
