"""Forgets the versions that no snapshot, cut or checkpoint can need any more."""

from msgspec.structs import replace

from gapless.clock import micros
from gapless.sequencer import horizon
from gapless.site import Site

_BATCH = 10_000


def prune(site: Site, table: str, *, keep: int | None = None) -> bool:
    """Prune some of a table, but nothing that a read at the horizon `keep` needs. Returns whether there may be more."""
    with site.store.write(table, wait=0) as writer:
        state = writer.state
        if not state.layout:
            return False
        replaced = horizon.next_stamp(state, site.store.now()) - micros(site.config.snapshot_ttl)
        deleted = min(state.floor, horizon.forgettable(state, state.horizon))
        pruned, latest = writer.prune(min(replaced, keep or replaced), deleted, _BATCH)
        if state.spec and state.spec.ledger:
            writer.stays.prune(deleted, _BATCH)
        if latest > state.pruned:
            writer.save(replace(state, pruned=latest))
    return pruned >= _BATCH
