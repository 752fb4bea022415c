"""An issue tracker in PostgreSQL, whose users see the issues of the projects that they are members of."""

import time
from datetime import datetime
from operator import itemgetter

import jwt
import psycopg

from bench.flights import WrongRowsError

SECRET = "signs the tokens of a throwaway benchmark"
AUDIENCE = "tracker"

SETTINGS = f"""
[auth.jwt]
secret = "{SECRET}"
audience = "{AUDIENCE}"
owners = {{ user_id = "user" }}
scopes = ["issues:read"]

[[members]]
table = "members"
owner_column = "project_id"
member_column = "user_id"

[tables.issues]
owner_column = "project_id"
[tables.issues.watermark]
"""
LOG = 'capture = "log"\n'

_TABLES = """
CREATE TABLE issues (
    id integer PRIMARY KEY,
    project_id integer NOT NULL,
    title text NOT NULL,
    description text NOT NULL,
    status text NOT NULL,
    priority integer NOT NULL,
    assignee_id integer,
    starred boolean NOT NULL,
    rev integer NOT NULL,
    created_at timestamptz NOT NULL
);
CREATE TABLE members (user_id integer, project_id integer, PRIMARY KEY (user_id, project_id));
"""

# The issues are dealt to the projects in turn, so issue 1 is in project 1, and no project's rows lie together.
_ISSUES = """
INSERT INTO issues
SELECT n, 1 + mod(n - 1, %(projects)s),
       concat('Issue ', n, ' ', substr(md5(n::text), 1, 20)),
       concat_ws(' ', md5(n || 'x'), md5(n || 'y'), md5(n || 'z')),
       ('{open,started,review,done}'::text[])[1 + mod(mod(n, 7), 4)],
       mod(n, 5), nullif(mod(n, 97), 0), mod(n, 11) = 0, 0,
       '2026-01-01T00:00Z'::timestamptz + make_interval(mins => n)
FROM generate_series(1, %(issues)s::integer) AS n
"""

_PLAIN_COLUMNS = ("id", "project_id", "title", "description", "status", "priority", "assignee_id", "starred", "rev")
_VISIBLE = f"""
SELECT {", ".join(_PLAIN_COLUMNS)}, date_part('epoch', created_at) * 1000
FROM issues JOIN members USING (project_id) WHERE user_id = %s
"""


def token(user):
    return jwt.encode({"sub": str(user), "user": user, "aud": AUDIENCE, "exp": int(time.time()) + 3600}, SECRET)


def postmaster(cluster):
    """The id of the process that all the cluster's others descend from."""
    return int((cluster.home / "data/postmaster.pid").read_text().split()[0])


class Tracker:
    """The application's database. `memberships` are pairs of a user and a project."""

    def __init__(self, cluster, issues, projects, memberships):
        self.url = cluster.create_database()
        self._db = db = psycopg.connect(self.url, autocommit=True)
        db.execute(_TABLES)
        db.execute(_ISSUES, {"issues": issues, "projects": projects})
        with db.cursor().copy("COPY members FROM STDIN") as copy:
            for membership in memberships:
                copy.write_row(membership)
        db.execute("CREATE INDEX ON issues (project_id, id); CREATE INDEX ON members (project_id, user_id)")
        db.execute("VACUUM ANALYZE issues, members")

    def commit(self, statement):
        """Returns the moment at which the commit was sent."""
        with self._db.transaction():
            self._db.execute(statement)
            return time.perf_counter()

    def check(self, system, copy):
        """Compare a user's copy with what the user may see, value by value."""
        plain = itemgetter(*_PLAIN_COLUMNS)
        held = {(*plain(row), _milliseconds(row["created_at"])) for row in copy.rows.values()}
        if wrong := held.symmetric_difference(self._db.execute(_VISIBLE, [copy.user], binary=True).fetchall()):
            raise WrongRowsError(f"{system} left user {copy.user} with {len(wrong):,} differences: {wrong.pop()}")

    def close(self):
        self._db.close()


def _milliseconds(moment):
    """Gapless sends a time as text, and Zero as milliseconds."""
    return datetime.fromisoformat(moment).timestamp() * 1000 if isinstance(moment, str) else moment
