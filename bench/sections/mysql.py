"""From MySQL and MariaDB: an exact copy, reading in against PostgreSQL, and what the triggers cost."""

import random
from functools import partial

from bench.measuring import peak_memory, seconds, take_turns
from bench.sections import capture, triggers

SERVERS = {"MySQL": "mysql", "MariaDB": "mariadb"}
_COMMITS = 500  # in one turn


def run(lab, report):
    for name, engine in SERVERS.items():
        with report.unless_unavailable(name), lab.mysql(engine) as server:
            with report.unless_unavailable(f"{name} against PostgreSQL"):
                _compare_reading_in(lab, report, name, server)
            capture.from_source(lab, report, name, lab.fill(server))
            sources = [lab.fill(server) for _ in range(3)]
            commits = partial(_commits, lab, server)
            triggers.compare_commits(lab, report, f"One-row commits on {name}", commits, sources, repeats=5)
            triggers.compare_bulk(lab, report, name, server, "CREATE TABLE bulk LIKE flights", goals={}, repeats=3)


def _compare_reading_in(lab, report, name, server):
    memory = []

    def read_in(source):
        with lab.site(source) as site:
            took = seconds(site.start)
            if source == ours:
                memory.append(peak_memory(site.server.pid))
            site.kill()
            site.run("uninstall")  # so that the next turn's store can claim it
        return took

    with lab.postgres() as theirs:
        ours = lab.fill(server)
        turns = take_turns({source: (3, partial(read_in, source)) for source in (ours, theirs)})
    report.compare(f"Reading in from {name}", "from PostgreSQL", turns[ours], turns[theirs], 0.5)
    report.figure(f"Memory while reading in from {name}", memory, "MB")


def _commits(lab, server, url):
    """Through the server's own client, since a driver in Python would hide some of the cost."""
    ids = (random.randint(1, lab.rows) for _ in range(_COMMITS))
    script = "".join(f"UPDATE flights SET minute = minute + 1 WHERE id = {id_};\n" for id_ in ids)
    return _COMMITS / seconds(partial(server.client, "mysql", url, script=script))
