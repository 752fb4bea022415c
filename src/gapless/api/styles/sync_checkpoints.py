"""The checkpoints of sync, and those of the other styles, which a copy may bring when it changes over."""

from collections.abc import Sequence
from contextlib import suppress

from gapless.api.request.call import Call
from gapless.api.styles.cursors import BadSealError, Cursors
from gapless.api.styles.sync_tables import Wanted
from gapless.api.styles.table_changes import sync_text, sync_times
from gapless.reading.checkpoints import can_follow


def seal(cursors: Cursors, wanted: Wanted, stamp: int) -> str:
    return cursors.seal(["sync", *wanted.identity], stamp)


async def stamps_of(call: Call, tables: Sequence[Wanted], checkpoints: Sequence[str | None]) -> list[int]:
    """The stamp up to which the client holds each table. It is 0 where the checkpoint is of no use."""
    stamps = []
    for wanted, checkpoint in zip(tables, checkpoints, strict=True):
        if not checkpoint:
            stamps.append(0)
        elif ":" in checkpoint:  # a time, since no sealed token has a colon
            stamps.append(await _stamp_of_sync_time(call, wanted, checkpoint))
        else:
            stamps.append(await _open(call, wanted, checkpoint))
    return stamps


async def _open(call: Call, wanted: Wanted, checkpoint: str) -> int:
    purposes = [["sync", *wanted.identity]]
    if not wanted.filters:  # a filtered watermark copy has drifted
        name, caller = wanted.served.name, wanted.grant.identity
        purposes += [["checkpoint", name, caller, {}], ["handle", name, caller]]
    for purpose in purposes:
        with suppress(BadSealError):
            marks, within = call.service.cursors.open(purpose, checkpoint)  # a position has two marks
            if min(marks) < max(marks) and not can_follow(await call.state(wanted.served.name), max(marks)):
                return 0
            return min(marks) - 1 if within else min(marks)  # and may be part way through a stamp
    return 0


async def _stamp_of_sync_time(call: Call, wanted: Wanted, last_sync_at: str) -> int:
    """A copy made in the tables style is current for as long as its last_sync_at is."""
    service, name = call.service, wanted.served.name
    if wanted.grant.ledger or wanted.grant.listed:  # the time does not say which owners the copy has
        return 0
    # In this order: all that the state holds has then been given its sync time, before the times are read.
    state = await service.lookup(service.site.state, name)
    announced = await service.lookup(service.store.syncs.recorded, name) >= max(state.changed, state.renewed)
    time = (await sync_times(call, [name])).get(name)
    return state.horizon if announced and time and sync_text(time) == last_sync_at and not wanted.filters else 0
