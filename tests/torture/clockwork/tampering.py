"""Changes Gapless's modules as they are imported, since it has no setting for any of this."""

import sys
import time
from contextlib import closing
from importlib.machinery import PathFinder

# Each size at which Gapless takes another path. The torture test's tables have a few dozen rows, its transactions a
# few writes and its pages 2 to 100 rows, so with these both sides of each are reached.
THRESHOLDS = {
    "gapless.access.rules.audiences": {"_FEW_OWNERS": 1},
    "gapless.reading.merged_rows": {"_SMALLEST_BATCH": 2, "_LARGEST_BATCH": 7},
    "gapless.reading.timeline": {"_FEW_OWNERS": 1, "_FIRST_LOOK": 2, "_WORTH_A_RANGE": 2},
    "gapless.api.request.compression": {"_LARGE": 300, "_WORTH_A_THREAD": 1000},
    "gapless.api.request.long_poll": {"_MANY": 4},
    "gapless.api.request.sending": {"PIECE": 1000},
    "gapless.db.sqlite": {"_MOST_VALUES": 100},
    "gapless.mirroring.destinations.sqlite": {"_ROWS_WORTH_A_RENAME": 20},
    "gapless.mirroring.incoming": {"_BATCH_ROWS": 5},
    "gapless.mirroring.offers": {"_PAGE_ROWS": 16},
    "gapless.sequencer.passes.diff": {"_MOST_BYTES": 500},
    "gapless.sequencer.ledger_writer": {"_BATCH": 1},
    "gapless.sequencer.maintenance.packing": {"_FEWEST": 6, "_MOST": 20},
    "gapless.sequencer.maintenance.pruning": {"_MOST_ROWS": 20},
    "gapless.sequencer.passes.rescans": {"SMALL": 22},
    "gapless.source.interface": {"BATCH_BYTES": 1000, "BATCH_ROWS": 8},
    "gapless.source.mysql.queue": {"MOST_ENTRIES": 12, "_IDS_AT_ONCE": 5},
    "gapless.source.mysql.survey": {"_AT_ONCE": 2},
    "gapless.source.mysql.table_snapshot": {"ENTRIES_AT_ONCE": 3},
    "gapless.source.postgres.log.decoding": {"MOST_BYTES": 1000},
    "gapless.source.postgres.log.journal": {"MOST_BYTES": 5000},
    "gapless.source.postgres.table_snapshot": {"_PIECE": 70},
    "gapless.source.postgres.triggers": {"MOST_KEYS": 12},
    "gapless.source.sqlite.capture": {"RING": 64, "_TRIM_EVERY": 8, "_QUEUES_AT_ONCE": 1},
    "gapless.store.chunks": {"_FEWEST": 3, "_CHUNK_BYTES": 300, "_STEP": 5},
    "gapless.store.model": {"PAGE_BYTES": 12_000},  # but a whole table must fit, for `Glance`
    "gapless.store.postgres.ranges": {"_FEW": 10},
    "gapless.store.sqlite.table_files": {"MOST_IDLE": 1},
    "gapless.store.sqlite.view": {"_FEW": 10, "_SMALL_PAGE": 2},
}
# And each time after which it does. A pass here takes from a few milliseconds to a few dozen.
THRESHOLDS |= {
    "gapless.sequencer.passes.first_read": {"SHORTEST_PART": 0},
    "gapless.sequencer.scheduling.decide": {"QUICK": 0.03, "SLOW": 0.01},
    "gapless.sequencer.maintenance.cleaner": {"_GRACE": 2, "_BUSY": 2000},
}


def shrink_thresholds():
    for name in THRESHOLDS:
        _after_import(name, lambda module: vars(module).update(THRESHOLDS[module.__name__]))


def take_a_snapshot_for_each_table():
    """A fault, for the test of the checker: a cut then joins tables that were read at different instants."""

    def tamper(rounds):
        pass_table = rounds.Round._pass

        def pass_in_own_snapshot(self, table, snapshot, *others):
            time.sleep(0.01)
            with closing(self._shop.site.source.snapshot(self._shop.site.store.id)) as own:
                return pass_table(self, table, own, *others)

        rounds.Round._pass = pass_in_own_snapshot

    _after_import("gapless.sequencer.scheduling.rounds", tamper)


_changes = {}  # for each module's name, the functions to call with it


def _after_import(name, change):
    if not _changes:
        sys.meta_path.insert(0, _Finder)
    _changes.setdefault(name, []).append(change)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in _changes:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            for change in _changes[name]:
                change(module)

        spec.loader.exec_module = execute_and_change
        return spec
