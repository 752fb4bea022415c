"""Who may see what. Each rule and link is written twice: as a setting, and as plain SQL for the history."""

from typing import NamedTuple

MEMBERSHIPS, NESTING, GRANTS = "memberships", "nesting", "grants"
EVERYONE = "everyone"
# Which rules read, and which are never published. Teams, repositories and users have the same numbers on purpose.
RULED_COLUMNS = {"repo_id": (1, 2, 3), "author_id": (1, 2, 3), "reviewer_id": (1, 2, 3, None), "level": (0, 1, 2, None)}


class Link(NamedTuple):
    """A `[[members]]` section."""

    table: str
    owner_column: str
    owner: str
    member: str
    inherit: bool

    def settings(self):
        return f"""[[members]]
table = "{self.table}"
owner_column = "{self.owner_column}"
owner = "{self.owner}"
member_column = "{self.member}"
inherit = {str(self.inherit).lower()}
deleted_when = "revoked + spare > 0"
"""

    def columns(self):
        return f"{self.owner_column} INTEGER, {self.member} INTEGER, revoked INTEGER DEFAULT 0"

    def truth(self):
        ends = f"'{self.member}=' || {self.member} AS member, '{self.owner}=' || {self.owner_column} AS owner"
        return f"SELECT {ends}, {self.inherit} AS inherit FROM {self.table} WHERE id >= 0 AND NOT revoked"


USERS_IN_TEAMS = Link(MEMBERSHIPS, "team_id", "team_id", "user_id", inherit=False)
TEAMS_IN_TEAMS = Link(NESTING, "parent_id", "team_id", "team_id", inherit=True)
TEAMS_HAVE_REPOS = Link(GRANTS, "repo_id", "repo_id", "team_id", inherit=True)


def routes(links):
    """SQL for each caller, with every link that counts for it."""
    return f"""
        WITH RECURSIVE links AS ({" UNION ALL ".join(link.truth() for link in links)}),
          routes (caller, member, owner) AS (
            SELECT member, member, owner FROM links
            UNION SELECT caller, links.member, links.owner FROM routes JOIN links ON links.member = routes.owner
              WHERE inherit)
        SELECT * FROM routes"""


def _plain_sql(expression):
    """With no path. The row is called `t`."""
    for column in ("team_id", "level"):
        expression = expression.replace(
            f"project_id.{column}", f"(SELECT {column} FROM projects WHERE id = t.project_id)"
        )
    return expression


class Rule(NamedTuple):
    owner: str  # its name, or EVERYONE
    column: str = ""
    when: str = ""

    def __str__(self):
        who = f'owner_column = "{self.column}", owner = "{self.owner}"' if self.column else "everyone = true"
        return f'{{ {who}, when = "{self.when}" }}' if self.when else f"{{ {who} }}"

    def truth(self):
        """SQL for the owner that it lets in, or null."""
        who = f"'{self.owner}=' || {self.column}" if self.column else f"'{EVERYONE}'"
        return _plain_sql(f"CASE WHEN {self.when or 'true'} THEN {who} END")


def random_rules(rng, team_column, links):
    """For one table. Some rule could match each kind of caller, so that none gets 403."""
    others = [
        *[Rule("repo_id", "repo_id")] * 2,
        Rule("team_id", team_column),
        Rule("team_id", "project_id.team_id"),
        Rule("user_id", "author_id"),
        Rule("user_id", "reviewer_id"),
        *[Rule(EVERYONE)] * 2,
    ]
    first = rng.choice([Rule("team_id", team_column), *[Rule("repo_id", "repo_id")] * (TEAMS_HAVE_REPOS in links)])
    rules = []
    for rule in dict.fromkeys([first, *rng.sample(others, rng.choice([0, 1, 2, 2, 4]))]):
        if rule.column:
            conditions = ["", "", "level < 2", "NOT level = 0", "project_id.level > 0"]
        else:
            conditions = ["level = 2", "project_id.level = 2", "project_id.level > 0 AND level > 0"]
        rules.append(rule._replace(when=rng.choice(conditions)))
    return tuple(rules)
