"""One short round on each kind of deployment or, under `make torture`, as many long ones as fit the time."""

import os
from contextlib import closing

import pytest

from torture.checkers import GUARANTEES
from torture.deployment import Deployment
from torture.log_upsets import LOG_UPSETS
from torture.run import Torture
from torture.upsets import UPSETS, kill_a_server, race_the_cuts, race_the_memberships

MINUTES = float(os.environ.get("TORTURE_MINUTES") or 0)
SEED = int(os.environ.get("TORTURE_SEED") or 1)
PACE = float(os.environ.get("TORTURE_PACE") or 0)

# The source's engine, whether two servers share a PostgreSQL store, and the kind of capture.
KINDS = {
    "sqlite": ("sqlite", False, "triggers"),
    "postgres": ("postgres", False, "triggers"),
    "two_servers": ("postgres", True, "triggers"),
    "mariadb": ("mariadb", False, "triggers"),
    "log": ("postgres", False, "log"),
    "polls": ("postgres", False, "poll"),
}
if MINUTES:
    KINDS |= {"log_of_two": ("postgres", True, "log")}
    KINDS |= {"polls_of_two": ("postgres", True, "poll"), "polls_of_a_file": ("sqlite", False, "poll")}


@pytest.mark.timeout(MINUTES * 60 + 600)
@pytest.mark.parametrize("kind", KINDS)
def test_every_guarantee_holds(kind, make_database, request, tmp_path):
    engine, is_shared, capture = KINDS[kind]
    source = make_database(engine)
    cluster = request.getfixturevalue("cluster") if engine == "postgres" else getattr(source, "server", None)
    store_url = make_database("postgres").url if is_shared else None
    upsets = UPSETS
    if capture == "log":  # a short run leaves those that it shares with scans to the run on polls
        upsets = LOG_UPSETS + (UPSETS if MINUTES else (race_the_cuts, race_the_memberships, kill_a_server))

    with closing(Deployment(tmp_path, source, cluster, store_url, capture=capture)) as servers:
        torture = Torture(source, servers, SEED, stretch=70 if MINUTES else 16, pace=PACE, upsets=upsets)
        with closing(torture.app):
            figures = torture.run(MINUTES * 60)

    print(*(f"{name}: {value}" for name, value in figures.items()), sep="\n")
    assert all(figures[f"{guarantee} checks"] for guarantee in GUARANTEES)
    assert "Traceback" not in servers.logs()
