"""One batch of a table's upkeep, at a time of the test's choosing. Each returns whether there may be more."""

from gapless.sequencer.maintenance import packing, pruning


def prune(site, table, settled, needed=()):
    with site.store.write(table, wait=0) as writer:
        return pruning.prune(writer, settled, needed)


def pack(site, table):
    with site.store.write(table, wait=0) as writer:
        return packing.pack(writer)
