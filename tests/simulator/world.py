"""The application's tables, and the settings that a seed picks for serving them."""

from typing import NamedTuple

DAY = 86400
TEAMS = (1, 2, 3)
STATES = ("open", "done")
MEMBERSHIPS = "memberships"
SECRET = "hush"  # in a column that is never published
# Now and then one table is large. Its other rows have negative ids, never change, and are of a team that nobody reads.
BALLAST_ROWS = 12_000
BALLAST_SECONDS = 4  # that it takes to read them all


class Reader(NamedTuple):
    name: str
    team: int | None = None
    user: int | None = None  # a member of teams. A reader with neither has a raw key.

    def __str__(self):
        return self.name


RAW, TEAM, ANN, BOB = Reader("raw"), Reader("team1", team=1), Reader("ann", user=1), Reader("bob", user=2)
USERS = (ANN.user, BOB.user)


class Table(NamedTuple):
    name: str
    columns: str  # besides those that all have
    settings: str
    truth: str  # SQL for each live row's id, owner, and published JSON with the fields in alphabetical order


# A `note` is never written twice. Gapless needs `spare` and the application does not, so it can be renamed at any time.
COMMON_COLUMNS = f"id INTEGER PRIMARY KEY, note TEXT, secret TEXT DEFAULT '{SECRET}', spare INTEGER DEFAULT 0"

PROJECTS = Table(
    "projects",
    "team_id INTEGER, title TEXT",
    'owner_column = "team_id"\ncolumns = ["id", "note", "spare", "title"]',
    "SELECT id, team_id, json_object('id', id, 'note', note, 'spare', 0, 'title', title) FROM projects",
)
TASKS = Table(
    "tasks",
    "project_id INTEGER REFERENCES projects ON DELETE CASCADE, state TEXT, trashed INTEGER DEFAULT 0",
    """owner_column = "project_id.team_id"
columns = ["id", "note", "spare", "state"]
deleted_when = "trashed = 1"
filters = ["state"]
fields = { project = "project_id.title", labels = { children = "labels.task_id", value = "word" } }""",
    """SELECT tasks.id, team_id, json_object('id', tasks.id,
         'labels', json((SELECT json_group_array(word ORDER BY word) FROM labels WHERE task_id = tasks.id)),
         'note', tasks.note, 'project', title, 'spare', 0, 'state', state)
       FROM tasks JOIN projects ON projects.id = project_id WHERE NOT trashed""",
)
UNSERVED = {
    "labels": "task_id INTEGER REFERENCES tasks ON DELETE CASCADE ON UPDATE CASCADE, word TEXT",
    MEMBERSHIPS: "team_id INTEGER, user_id INTEGER, revoked INTEGER DEFAULT 0",
}
TRUE_MEMBERSHIPS = f"SELECT user_id, team_id FROM {MEMBERSHIPS} WHERE id >= 0 AND NOT revoked"


def _plain(name):
    return Table(
        name,
        "team_id INTEGER",
        'owner_column = "team_id"\ncolumns = ["id", "note", "spare"]',
        f"SELECT id, team_id, json_object('id', id, 'note', note, 'spare', 0) FROM {name} WHERE id >= 0",
    )


class World:
    def __init__(self, rng):
        self.plain = [f"docs{n}" for n in range(rng.choice([1, 1, 1, 1, 2, 2, 3, 6]))]
        self.tables = {table.name: table for table in (PROJECTS, TASKS, *map(_plain, self.plain))}
        self.absent = set()  # the tables that are out of the settings for now
        self.workers = rng.choice([1, 1, 2, 2, 3])
        self.snapshot_ttl = rng.choice([4, 20, 3600, 3600])
        lasting = rng.choice([self.tables, self.tables, [], [rng.choice([*self.tables])]])
        self.retention = {name: 45 * DAY if name in lasting else 15 for name in self.tables}
        self.tombstones = rng.choice(["row", "row", "key"])
        chances = {self.plain[0]: 0.25, "tasks": 0.05, MEMBERSHIPS: 0.1}
        self.polls = {name: rng.choice([2, 5]) for name, chance in chances.items() if rng.random() < chance}
        self.large = rng.choice([self.plain[-1], MEMBERSHIPS]) if rng.random() < 0.02 else None
        self.polls.pop(self.large, None)

    def __str__(self):
        return (
            f"{self.workers} workers, {len(self.tables)} tables, polls {self.polls}, large {self.large},"
            f" snapshot_ttl {self.snapshot_ttl}, retention {[*self.retention.values()]}, tombstones {self.tombstones}"
        )

    def columns(self):
        """Of every table in the source, by its name."""
        own = {name: table.columns for name, table in self.tables.items()} | UNSERVED
        return {name: f"{COMMON_COLUMNS}, {columns}" for name, columns in own.items()}

    def source_name(self, name):
        """For Gapless's name of a table. It has its own for those that hold memberships."""
        return name if name is None or name in self.tables else MEMBERSHIPS

    def settings(self):
        served = (table for table in self.tables.values() if table.name not in self.absent)
        return f"""
source = "app.db"
store = "store"
snapshot_ttl = "{self.snapshot_ttl}s"

[[members]]
table = "{MEMBERSHIPS}"
owner_column = "team_id"
member_column = "user_id"
deleted_when = "revoked + spare > 0"
{self._poll(MEMBERSHIPS)}
{"".join(map(self._section, served))}"""

    def _section(self, table):
        return f"""
[tables.{table.name}]
category = "operations"
retention = "{self.retention[table.name]}s"
tombstones = "{self.tombstones}"
{table.settings}
{self._poll(table.name)}
[tables.{table.name}.watermark]
[tables.{table.name}.position]
"""

    def _poll(self, name):
        return f'poll = "{self.polls[name]}s"' if name in self.polls else ""
