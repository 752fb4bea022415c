"""The application's tables, and the settings that a seed picks for serving them."""

from typing import NamedTuple

from simulator.rules import (
    GRANTS,
    MEMBERSHIPS,
    RULED_COLUMNS,
    TEAMS_HAVE_REPOS,
    TEAMS_IN_TEAMS,
    USERS_IN_TEAMS,
    Rule,
    random_rules,
)

DAY = 86400
TEAMS = (1, 2, 3)
STATES = ("open", "done")
SECRET = "hush!"  # in a column that is never published. No cursor can spell it by chance.
# Now and then one table is large. Its other rows have negative ids, never change, and are of a team that nobody reads.
BALLAST_ROWS = 12_000
BALLAST_SECONDS = 4  # that it takes to read them all


class Reader(NamedTuple):
    name: str
    team: int | None = None
    user: int | None = None  # a member of teams. A reader with neither has a raw key.

    def __str__(self):
        return self.name

    @property
    def kind(self):
        return "user_id" if self.user else "team_id" if self.team else None

    @property
    def owner(self):
        """The one that its key names."""
        return f"{self.kind}={self.user or self.team}"


RAW, TEAM, ANN, BOB = Reader("raw"), Reader("team1", team=1), Reader("ann", user=1), Reader("bob", user=2)
USERS = (ANN.user, BOB.user)


class Table(NamedTuple):
    name: str
    source: str
    columns: str  # besides those that all have
    settings: str
    rules: tuple
    content: str  # SQL for the published JSON of a row `t`, with the fields in alphabetical order
    live: str = "id >= 0"

    def truth(self):
        """SQL for each live row's id and content, and then the owner that each rule lets in."""
        owners = ", ".join(rule.truth() for rule in self.rules)
        return f"SELECT id, {self.content}, {owners} FROM {self.source} AS t WHERE {self.live}"

    def readers(self):
        first, *others = self.rules
        if others or first.when:
            return f"visible_to = [{', '.join(map(str, self.rules))}]"
        return f'owner_column = "{first.column}"'


# A `note` is never written twice. Gapless needs `spare` and the application does not, so it can be renamed at any time.
COMMON_COLUMNS = f"id INTEGER PRIMARY KEY, note TEXT, secret TEXT DEFAULT '{SECRET}', spare INTEGER DEFAULT 0"

PROJECTS = Table(
    "projects",
    "projects",
    "team_id INTEGER, title TEXT",
    'columns = ["id", "note", "spare", "title"]',
    (Rule("team_id", "team_id"),),
    "json_object('id', id, 'note', note, 'spare', 0, 'title', title)",
)
TASKS = Table(
    "tasks",
    "tasks",
    "project_id INTEGER REFERENCES projects ON DELETE CASCADE, state TEXT, trashed INTEGER DEFAULT 0",
    """columns = ["id", "note", "spare", "state"]
deleted_when = "trashed = 1"
filters = ["state"]
fields = { project = "project_id.title", labels = { children = "labels.task_id", value = "word" } }""",
    (Rule("team_id", "project_id.team_id"),),
    """json_object('id', id,
         'labels', json((SELECT json_group_array(word ORDER BY word) FROM labels WHERE task_id = t.id)), 'note', note,
         'project', (SELECT title FROM projects WHERE id = t.project_id), 'spare', 0, 'state', state)""",
    "NOT trashed",
)
LABELS = "task_id INTEGER REFERENCES tasks ON DELETE CASCADE ON UPDATE CASCADE, word TEXT"


def _plain(name):
    settings, content = 'columns = ["id", "note", "spare"]', "json_object('id', id, 'note', note, 'spare', 0)"
    return Table(name, name, "team_id INTEGER", settings, (Rule("team_id", "team_id"),), content)


class World:
    def __init__(self, rng):
        self.plain = [f"docs{n}" for n in range(rng.choice([1, 1, 1, 1, 2, 2, 3, 6]))]
        self.tables = {table.name: table for table in (PROJECTS, TASKS, *map(_plain, self.plain))}
        self.sources = [*self.tables]  # that those are served from
        self.links = {MEMBERSHIPS: USERS_IN_TEAMS}
        self.has_rules = False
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
        self.poll = 0  # the top-level one

    def poll_together(self, rng):
        self.poll, self.polls, self.large = rng.choice([0.5, 2, 5]), {}, None

    def add_rules(self, rng):
        """Chains of members, rows with several readers, and perhaps a second shape of one table."""
        self.has_rules, self.large = True, None
        links = [*[TEAMS_IN_TEAMS] * (rng.random() < 0.6), TEAMS_HAVE_REPOS._replace(inherit=rng.random() < 0.9)]
        for name in self.plain[2:]:  # so that a seed costs about the same
            del self.tables[name], self.retention[name]
        self.plain, self.sources = self.plain[:2], [*self.tables]
        if rng.random() < 0.3:
            first = self.tables[self.plain[0]]
            settings = f'from = "{first.name}"\ndeleted_when = "project_id.level = 0"\n{first.settings}'
            live = "(SELECT level FROM projects WHERE id = t.project_id) IS NOT 0"
            self.tables["shape"] = first._replace(name="shape", settings=settings, live=live)
            self.retention["shape"] = self.retention[first.name]
        for name, table in self.tables.items():
            if name != "projects" and (name != "tasks" or rng.random() < 0.6):
                self.tables[name] = table._replace(rules=random_rules(rng, table.rules[0].column, links))
        self.links |= {link.table: link for link in links}
        self.links = {name: self.links[name] for name in self._leading_to(self.tables)}
        # With two polled links, one could end and begin again between its polls, which nothing could notice.
        if MEMBERSHIPS not in self.polls and rng.random() < 0.15:
            self.polls[rng.choice([*self.links])] = rng.choice([2, 5])

    def _leading_to(self, tables):
        owners = {rule.owner for table in tables for rule in self.tables[table].rules}
        if "repo_id" in owners and self.links[GRANTS].inherit:
            owners.add("team_id")
        return [name for name, link in self.links.items() if link.owner in owners]

    def links_for(self, reader, table):
        """The tables of memberships that a reader's answers depend on. There are none if it is no member there."""
        links = self._leading_to([table])
        return links if any(self.links[name].member == reader.kind for name in links) else []

    def served_from(self, sources):
        """These tables of the source, and their other shapes."""
        return [*dict.fromkeys([*sources, *(name for name, one in self.tables.items() if one.source in sources)])]

    def made_from(self, source):
        """The same for one table, with those that are joined to it."""
        joined = ["tasks"] if source in ("projects", "labels") else []
        if source == "projects":
            joined += [name for name, one in self.tables.items() if "project_id." in one.settings + one.readers()]
        return [*self.served_from([source]), *joined]

    def __str__(self):
        return (
            f"{self.workers} workers, {len(self.tables)} tables, polls {self.poll or self.polls}, large {self.large},"
            f" snapshot_ttl {self.snapshot_ttl}, retention {[*self.retention.values()]}, tombstones {self.tombstones}"
            + "".join(f"\n  {one.name}: {one.readers()}" for one in self.tables.values() if self.has_rules)
            + "".join(f"\n  {link}" for link in self.links.values() if self.has_rules)
        )

    def columns(self):
        """Of every table in the source, by its name."""
        own = {name: self.tables[name].columns for name in self.sources}
        if self.has_rules:
            for name in own:
                more = [*RULED_COLUMNS, *["project_id"] * (name in self.plain)]
                own[name] += "".join(f", {column} INTEGER" for column in more)
        own |= {"labels": LABELS} | {name: link.columns() for name, link in self.links.items()}
        return {name: f"{COMMON_COLUMNS}, {columns}" for name, columns in own.items()}

    def source_name(self, name):
        """For Gapless's name of a table. It has its own for those that hold memberships, and for their ledgers."""
        if name is None or name in self.tables:
            return name and self.tables[name].source
        if not name.startswith("[["):  # a deploy has added it, and no upset picks it
            return name
        return next((link for link in self.links if f" {link}(" in name), MEMBERSHIPS)

    def settings(self):
        served = [table for table in self.tables if table not in self.absent]
        links = (f"{self.links[name].settings()}{self._poll(name)}\n" for name in self._leading_to(served))
        references = (f'"{name}.project_id" = "projects.id"\n' for name in self.plain if self.has_rules)
        return f"""
source = "app.db"
store = "store"
snapshot_ttl = "{self.snapshot_ttl}s"
{f'poll = "{self.poll}s"' if self.poll else ""}

[references]
{"".join(references)}
{"".join(links)}
{"".join(self._section(self.tables[name]) for name in served)}"""

    def _section(self, table):
        return f"""
[tables.{table.name}]
category = "operations"
retention = "{self.retention[table.name]}s"
tombstones = "{self.tombstones}"
{table.readers()}
{table.settings}
{self._poll(table.name)}
[tables.{table.name}.watermark]
[tables.{table.name}.position]
"""

    def _poll(self, name):
        return f'poll = "{self.polls[name]}s"' if name in self.polls else ""
