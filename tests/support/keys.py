"""Walks a table by one key after another, and looks each up again."""

from contextlib import closing

from gapless.config.spec import Spec
from gapless.sequencer.passes.bodies import Bodies


def walkable(rig, columns):
    """Those of these columns of `birds` by which, with `id`, it can be walked. Each walk must find the ids 1 and 2."""
    site, found = rig.sequencer.site, []
    for column in columns:
        spec = Spec(table="birds", pk=[column, "id"], columns=[column, "id"], polled=True)
        with closing(site.source.snapshot(site.store.id)) as snapshot, closing(snapshot.table(spec, "")) as table:
            if not table.can_walk():
                continue
            found.append(column)
            bodies, position = Bodies(spec, table.layout, table.layout), ""
            for id_ in (1, 2):
                [key], position = table.keys_after(position, 1)
                assert b'"id":%d' % id_ in key
                [stored], _ = bodies.read([key])
                assert table.live_keys([bodies.of_key(stored)]) == [key]
            assert table.keys_after(position, 1) == ([], position)
    return found
