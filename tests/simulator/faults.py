"""Deliberate faults, one or more for each guarantee, to show that the checkers can fail. `--fault NAME` puts one in."""

from contextlib import closing, suppress
from pathlib import Path

import apsw

from gapless.access.rules import chains
from simulator.kernel import kernel
from simulator.seams import seams
from simulator.sqlite import Connection


def _skip(side, *methods, result=None):
    for method in methods:
        seams.tampering[side, method] = lambda *_, **__: result


def miss_deletions():
    """G1."""
    _skip("source", "queued_keys", result=iter(()))


def notice_commits_late():
    """G2."""
    seams.tampering["source", "pulse"] = lambda real: int(kernel.now)


def read_each_table_at_its_own_instant():
    """G3."""
    openers, extra = {}, {}

    def snapshot(real, *args):
        openers[opened := real(*args)] = lambda: real(*args)
        return opened

    def table(real, *args, **kwargs):
        extra.setdefault(real.__self__, []).append(own := openers[real.__self__]())
        return own.table(*args, **kwargs)

    def close(real):
        real()
        for own in extra.pop(real.__self__, ()):
            own.close()

    seams.tampering |= {("source", change.__name__): change for change in (snapshot, table, close)}


def take_every_write_for_a_change():
    """G4."""

    def current(real, *args):
        return [one if one.deleted else one._replace(body=one.body.replace(b"<", b"<0")) for one in real(*args)]

    seams.tampering["store", "current"] = current


def never_repair_triggers():
    """G5."""
    _skip("source", "repair")


def write_to_the_source():
    """G6."""

    def snapshot(real, *args):
        with suppress(apsw.BusyError), closing(apsw.Connection("app.db")) as db:
            db.pragma("user_version", next(kernel.serials))
        return real(*args)

    seams.tampering["source", "snapshot"] = snapshot


def mix_up_two_owners():
    """G7."""

    def queued_rows(real, *args):
        for batch in real(*args):
            yield batch._replace(owners=[b"1" if owner == b"2" else owner for owner in batch.owners])

    seams.tampering["source", "queued_rows"] = queued_rows


def ignore_conditions():
    """G7, with rules. A changed row is public if its table has a rule for everyone, whatever that says."""

    def queued_rows(real, *args):
        for batch in real(*args):
            yield batch._replace(owners=[owner and owner.replace(b"-", b"") for owner in batch.owners])

    seams.tampering["source", "queued_rows"] = queued_rows


def inherit_for_ever():
    """G7, with rules. Whoever has once been in a team keeps all that the team has."""
    chains._overlaps = lambda while_member, spans: spans


def keep_own_settings():
    """G7, in a deploy."""
    seams.tampering["store", "get"] = lambda real, kind, *names: {} if kind == "servers" else real(kind, *names)


def commit_when_killed():
    """G8. The store keeps the half of a pass that was done."""
    abandon = Connection.abandon

    def commit_and_abandon(self):
        if self.in_transaction and Path(self.filename).name.startswith("table-"):
            with suppress(apsw.Error):
                self.execute("COMMIT")
        abandon(self)

    Connection.abandon = commit_and_abandon


def erase_nothing():
    """G9."""
    _skip("store", "rewrite", "scrub")


def never_prune():
    """G10."""
    _skip("store", "forget")
    _skip("store", "prune", result=(0, 0))
