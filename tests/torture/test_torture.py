"""One short round on each kind of deployment or, under `make torture`, as many long ones as fit the time."""

import os
from contextlib import closing

import pytest

from torture.checkers import GUARANTEES
from torture.deployment import Deployment
from torture.run import Torture

MINUTES = float(os.environ.get("TORTURE_MINUTES") or 0)
SEED = int(os.environ.get("TORTURE_SEED") or 1)
PACE = float(os.environ.get("TORTURE_PACE") or 0)


@pytest.mark.timeout(MINUTES * 60 + 600)
@pytest.mark.parametrize("kind", ["sqlite", "postgres", "two_servers", "mariadb"])
def test_every_guarantee_holds(kind, make_database, request, tmp_path):
    source = make_database("postgres" if kind == "two_servers" else kind)
    cluster = request.getfixturevalue("cluster") if source.engine == "postgres" else getattr(source, "server", None)
    store_url = make_database("postgres").url if kind == "two_servers" else None

    with closing(Deployment(tmp_path, source, cluster, store_url)) as servers:
        torture = Torture(source, servers, SEED, stretch=70 if MINUTES else 16, pace=PACE)
        with closing(torture.app):
            figures = torture.run(MINUTES * 60)

    print(*(f"{name}: {value}" for name, value in figures.items()), sep="\n")
    assert all(figures[f"{guarantee} checks"] for guarantee in GUARANTEES)
    assert "Traceback" not in servers.logs()
