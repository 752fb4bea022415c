"""For the section `rules`: a large team gains a repository, and a user has very many routes."""

import time
from contextlib import closing, contextmanager
from functools import partial

from bench import flights
from bench.client import PAGE, Client
from support.site import eventually

_TEAM_SIZE = 100_000
_GAINS = 10
_TEAMS, _REPOS = 50, 2000  # each of which has each

_SETTINGS = """
[[members]]
table = "seats"
owner_column = "team"
member_column = "user_id"

[[members]]
table = "grants"
owner_column = "repo"
member_column = "team"
inherit = true

[tables.issues]
owner_column = "repo"
watermark = {}
"""


def _numbers(count):
    return f"(WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count}) SELECT i FROM n)"


@contextmanager
def _forge(lab, links):
    """Each repository has one issue, with the same id. Gives the server and a connection to its source."""
    with lab.folder() as folder, flights.connect(source := folder / "forge.db") as db:
        db.execute(f"""
            CREATE TABLE seats (team integer, user_id integer, PRIMARY KEY (team, user_id));
            CREATE TABLE grants (repo integer, team integer, PRIMARY KEY (repo, team));
            CREATE TABLE issues (id integer PRIMARY KEY, repo integer);
            INSERT INTO issues SELECT i, i FROM {_numbers(_REPOS + _GAINS)};
            {links}
        """)
        with lab.gapless(source, _SETTINGS) as server:
            yield server, db


def _user(server, number):
    key = server.key("--owner", f"user_id={number}", "--scope", "*:read")
    return closing(Client(server.port, {"X-API-Key": key}))


def _require_answer(member):
    """A member gets 503 until the first memberships have been recorded."""
    try:
        member.get("/issues/1")
    except RuntimeError as error:
        raise AssertionError from error


def _wait_for(member, repo, checkpoint):
    """Sync until the repository's issue has come. Returns the next checkpoint."""
    for _ in range(100):
        page = member.post(
            "/_gapless/sync", {"tables": {"issues": {"checkpoint": checkpoint}}, "limit": PAGE, "wait": 1}
        )
        checkpoint = page["checkpoints"]["issues"]
        if any(row["id"] == repo for changes in page["changes"].values() for row in changes["rows"]):
            return checkpoint
    raise flights.WrongRowsError("A member never got its team's repository.")


def _gains(db, member, repos):
    """Team 1 gains each repository in turn. Gives the seconds until the member has it."""
    eventually(partial(_require_answer, member))
    checkpoint = _wait_for(member, 1, None)
    for repo in repos:
        began = time.perf_counter()
        db.execute(f"INSERT INTO grants VALUES ({repo}, 1)")
        checkpoint = _wait_for(member, repo, checkpoint)
        yield time.perf_counter() - began


def _large_team(lab, report, size):
    links = f"INSERT INTO seats SELECT 1, i FROM {_numbers(size)}; INSERT INTO grants VALUES (1, 1)"
    with _forge(lab, links) as (server, db), _user(server, size) as member:
        waits = list(_gains(db, member, range(2, 2 + _GAINS)))
    report.figure(f"Until a member sees the repository that its team of {size:,} gains", waits, "s")


def _many_routes(lab, report, repos):
    links = f"""INSERT INTO seats SELECT i, 1 FROM {_numbers(_TEAMS)};
                INSERT INTO grants SELECT repos.i, teams.i FROM {_numbers(repos)} repos, {_numbers(_TEAMS)} teams"""
    with _forge(lab, links) as (server, db), _user(server, 1) as member:
        waits = list(_gains(db, member, range(repos + 1, repos + 6)))
    report.figure(f"The same for a user in {_TEAMS} teams that share {repos:,} repositories", waits, "s")


def run(lab, report):
    _large_team(lab, report, lab.scaled(_TEAM_SIZE))
    _many_routes(lab, report, lab.scaled(_REPOS))
