"""Passes that move a sweep on, and writes that only a rescan can find."""

from contextlib import closing

from msgspec.structs import replace

from gapless.sequencer.passes.publishing import Publisher, rescan_needed
from gapless.store.model import Sweep

REASON = "a day had passed"


def begin(rig):
    with rig.sequencer.site.store.write("birds", wait=1) as writer:
        writer.save(replace(writer.state, sweep=Sweep(REASON, rig.now())))


def one_slice(rig, seconds=0):
    """Returns the reason for a whole rescan, if it took one."""
    site = rig.sequencer.site
    with site.store.write("birds", wait=1) as writer, closing(site.source.snapshot(site.store.id)) as snapshot:
        table = snapshot.table(writer.state.spec, writer.state.bookmark)
        reason = rescan_needed(table, writer.state)
        publisher = Publisher(writer, writer.state.spec, table, rig.now, lambda: None, after=0)
        writer.save(state := publisher.publish(rescan=bool(reason), slice_seconds=seconds))
    table.acknowledge(state.horizon)
    return reason


def sweep(rig):
    """Returns what each pass gave."""
    begin(rig)
    passes = []
    while rig.state().sweep:
        passes.append(one_slice(rig))
        assert len(passes) < 100
    return passes


def unnoticed(rig, *statements):
    """Writes whose entries in the queue are thrown away."""
    site = rig.sequencer.site
    rig.site.source.execute(*statements)
    with site.store.write("birds", wait=1) as writer, closing(site.source.snapshot(site.store.id)) as snapshot:
        with closing(snapshot.table(writer.state.spec, writer.state.bookmark)) as table:
            horizon = writer.state.horizon + 1
        writer.save(replace(writer.state, horizon=horizon, bookmark=table.bookmark(horizon)))
    table.acknowledge(horizon)
