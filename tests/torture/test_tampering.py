"""The torture test's own changes to Gapless have their effect."""

from contextlib import closing
from importlib import import_module

import pytest

from torture.checkers import ViolationError
from torture.clockwork.tampering import THRESHOLDS
from torture.deployment import Deployment
from torture.run import Torture
from torture.upsets import race_the_cuts


def test_each_threshold_that_is_shrunk_exists():
    for module, thresholds in THRESHOLDS.items():
        for name, value in thresholds.items():
            assert value < getattr(import_module(module), name)


def test_cuts_that_are_taken_from_separate_snapshots_are_caught(make_database, tmp_path):
    """So the checker of instants can fail."""
    source = make_database("sqlite")
    with closing(Deployment(tmp_path, source, tampering=["take_a_snapshot_for_each_table"])) as servers:
        torture = Torture(source, servers, seed=1, stretch=0)
        servers.start()
        with closing(torture.app), pytest.raises(ViolationError, match=r"G3: Sync.* no one commit"):
            for _ in range(100):  # it ends at the first catch
                race_the_cuts(torture)
