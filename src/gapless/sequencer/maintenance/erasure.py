"""Takes content that the source no longer has out of one table of the store.

Tombstones are cut down to their keys and keep their stamps, so every client still gets its deletions. Replaced versions
go as if they had been pruned, which every style allows for.
"""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from gapless.sequencer.passes.bodies import Bodies
from gapless.store.interface import View, Writer
from gapless.store.model import State, Version

_BATCH_BYTES = 2**25


class Scope(NamedTuple):
    """Which rows to erase. None stands for any."""

    keys: Collection[bytes] | None
    owners: Collection[bytes] | None

    def covers(self, version: Version) -> bool:
        has_key = self.keys is None or version.key in self.keys
        return has_key and (self.owners is None or version.owner in self.owners)


def erase_history(writer: Writer, scope: Scope) -> int:
    """Returns how many versions lost their content."""
    state = writer.state
    if state.unfinished:  # nobody has read those rows, and the source may have lost some of them since
        writer.clear()
        writer.save(replace(state, unfinished=None))
    if not (state.spec and state.layout):
        return 0
    if not state.spec.readers.stores_by_owner:  # one owner's content may be under any other
        scope = scope._replace(owners=None)
    bodies = Bodies(state.spec, state.layout, state.layout)
    cut_down = forgotten = 0
    stamps, size = [0], max(1, min(4000, _BATCH_BYTES // (state.widest or 1)))
    while stamps := writer.past_stamps(stamps[-1], state.horizon, size):
        versions = [version for version in writer.fetch(stamps) if scope.covers(version)]
        if replaced := [version.stamp for version in versions if not version.deleted]:
            writer.forget(replaced)
            forgotten += len(replaced)
        bare = {v.stamp: body for v in versions if v.deleted and (body := bodies.key_only(v.body)) != v.body}
        if bare:
            facets = bodies.tombstone_facets(list(bare.values()))
            writer.rewrite([(*version, *its) for version, its in zip(bare.items(), facets, strict=True)])
            cut_down += len(bare)
    if forgotten:  # no version was replaced later than the last change
        state = replace(state, pruned=max(state.pruned, state.changed))
    writer.links.clear()  # the next pass makes them again, from what the source has then
    writer.save(replace(state, linked=None))
    return cut_down + forgotten


def count_live(view: View, scope: Scope) -> int:
    if scope.keys is None:
        return view.state.rows if scope.owners is None else sum(view.tally(owner).rows for owner in scope.owners)
    owners: Collection[bytes | None] = scope.owners or (None,)
    found = (view.find(key, owner) for key in scope.keys for owner in owners)
    return sum(1 for version in found if version and not version.deleted)


def drop(writer: Writer) -> None:
    """Forget the whole table. Its times stay, so that if it comes back, its old checkpoints have expired."""
    writer.clear()
    writer.set_facets(0)
    writer.save(State(horizon=writer.state.horizon, born=writer.state.born, clock=writer.state.clock))
