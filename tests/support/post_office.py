"""Mailboxes that users share, and a client in each style that applies every page as it comes."""

MEMBERS = """
[[members]]
table = "shares"
owner_column = "box"
member_column = "user_id"
deleted_when = "revoked = 1"
"""
MAIL = """
[tables.mail]
category = "post"
owner_column = "box"
filters = ["folder"]
[tables.mail.watermark]
writable = ["body"]
[tables.mail.position]
"""
GRANTS = {"scopes": ["*:read", "mail:write"], "categories": ["post"]}


def post_office(api, settings=MEMBERS + MAIL):
    """User 5 has box 1, and user 6 has box 2. Returns user 5's key."""
    api.source.execute(
        "CREATE TABLE shares (id integer PRIMARY KEY, box integer, user_id integer, revoked integer DEFAULT 0)",
        "INSERT INTO shares (id, box, user_id) VALUES (1, 1, 5), (2, 2, 6)",
        "CREATE TABLE mail (id integer PRIMARY KEY, box integer, folder text DEFAULT 'in', body text)",
        "INSERT INTO mail (id, box, body) VALUES (10, 1, 'a'), (20, 2, 'b'), (21, 2, 'c'), (22, 2, 'd'), (30, 3, 'e')",
    )
    return api.serve(settings).key(owners={"user_id": "5"}, **GRANTS)


def join(box, user=5):
    return f"INSERT INTO shares (id, box, user_id) SELECT max(id) + 1, {box}, {user} FROM shares"


def leave(box, user=5):
    return f"UPDATE shares SET revoked = 1 WHERE box = {box} AND user_id = {user}"


class Follower:
    """`rows` is its copy, as each id's body. `heard` has each id and body that it was sent: None for a deletion."""

    def __init__(self, api, key, limit=2, **filters):
        self.api, self.key, self.limit, self.filters = api, key, limit, filters
        self.rows, self.heard = {}, []
        self.checkpoint = self.cursor = None

    def sync(self):
        """End the run that is under way, or make a whole one. Returns the ids that it brought, negated if deleted."""
        self.news = []
        while self.step():
            pass
        return self.news

    news = ()

    def apply(self, rows=(), deleted=()):
        for row in rows:
            self.heard.append((row["id"], row.get("body")))
            self.news = [*self.news, -row["id"] if row.get("deleted") else row["id"]]
            self.rows[row["id"]] = row.get("body")
            if row.get("deleted"):
                del self.rows[row["id"]]
        if deleted:
            self.apply({"id": id_, "deleted": True} for id_ in deleted)


class WatermarkFollower(Follower):
    exact = True

    def step(self):
        """Read one page, and return whether more follows."""
        cursor = {"starting_after": self.cursor} if self.cursor else {}
        since = self.checkpoint or {"updated_after": 0}
        page = self.api.read("/mail", self.key, limit=self.limit, **since, **cursor, **self.filters)
        self.apply(page["data"])
        self.cursor = page["next_cursor"]
        if not page["has_more"]:
            self.checkpoint = {"updated_after": page["watermark"]}
            self.checkpoint |= {"checkpoint": page["checkpoint"]} if self.exact else {}
        return page["has_more"]


class PlainWatermarkFollower(WatermarkFollower):
    exact = False


class PositionFollower(Follower):
    """It loads the list, and then follows the changes."""

    listed = False

    def step(self):
        if not self.listed:
            cursor = {"cursor": self.cursor} if self.cursor else {}
            page = self.api.read("/v1/me/mail/items", self.key, limit=self.limit, **cursor)
            self.apply(page["data"])
            self.cursor, self.checkpoint, self.listed = page["next_cursor"], page["next_since"], not page["has_more"]
            return True
        page = self.api.read("/v1/me/mail/changes", self.key, since=self.checkpoint, limit=self.limit)["data"]
        assert not {row["id"] for row in page["updated"]} & set(page["deleted"])
        self.apply(page["updated"], page["deleted"])
        self.checkpoint = page["next_since"]
        return page["has_more"]


class SyncFollower(Follower):
    def step(self):
        body = {"tables": {"mail": {"checkpoint": self.checkpoint, "filters": self.filters}}, "limit": self.limit}
        response = self.api.http.post(
            "/_gapless/sync", json={**body, "cursor": self.cursor}, headers={"X-API-Key": self.key}
        )
        assert response.status_code == 200, response.text
        page = response.json()
        assert bool(page["reset"]) == (self.checkpoint is None)
        changes = page["changes"].get("mail", {"rows": [], "deleted": []})
        self.apply(changes["rows"], changes["deleted"])
        self.cursor = page["next_cursor"]
        self.checkpoint = self.checkpoint if page["has_more"] else page["checkpoints"]["mail"]
        return page["has_more"]


class TablesFollower(Follower):
    """It reads the table again only when /v1/changes says to."""

    def step(self):
        if not self.cursor:
            listed = self.api.read("/v1/changes", self.key, since=self.checkpoint or self.api.ago(days=1))
            if not listed:
                return False
            self.announced, self.rows = listed[0]["last_sync_at"] + "Z", {}
        cursor = {"cursor": self.cursor} if self.cursor else {}
        response = self.api.get("/v1/post/mail", self.key, limit=self.limit, **cursor)
        if response.status_code == 409:
            self.cursor = None
            return True
        assert response.status_code == 200, response.text
        page = response.json()
        self.total = self.total if self.cursor else page["total"]
        self.apply(page["data"])
        self.cursor = page["next_cursor"]
        if not self.cursor:
            assert self.total == len(self.rows)
            self.checkpoint = self.announced
        return bool(self.cursor)


EXACT_FEEDS = (WatermarkFollower, PositionFollower, SyncFollower)
ALL_STYLES = (*EXACT_FEEDS, PlainWatermarkFollower, TablesFollower)


def listed(api, key):
    return [row["id"] for row in api.read("/mail", key)["data"]]


def following(api, key, at_first=None):
    """Gives a function that commits statements, and returns what every feed then brings. Deleted ids are negated."""
    clients = [style(api, key) for style in EXACT_FEEDS]

    def news_after(*statements):
        api.source.execute("BEGIN", *statements, "COMMIT")
        first, *others = [sorted(client.sync()) for client in clients]
        assert others == [first] * len(others)
        return first

    brought = news_after()
    assert at_first is None or brought == at_first
    return news_after
