"""Mail with several readers: its box's members unless it is secret, its sender and recipient, and perhaps everyone."""

from support.post_office import GRANTS, MEMBERS

RULES = """[
  { owner_column = "box", when = "secret = 0" },
  { owner_column = "sender", owner = "user_id" },
  { owner_column = "recipient", owner = "user_id" },
  { everyone = true, when = "box.is_public = 1 AND secret = 0" },
]"""


def settings(rules=RULES, more="", position=""):
    return f"""
        [references]
        "mail.box" = "boxes.id"
        {MEMBERS if '"box"' in rules else ""}
        [tables.mail]
        category = "post"
        columns = ["id", "folder", "body"]
        visible_to = {rules}
        filters = ["folder"]
        watermark = {{ writable = ["body"] }}
        position = {{ {position} }}
        {more}
    """


def create(source):
    """User 5 has box 1, and box 3 is public. She sees 10, 11 (which she also sent), 21 (sent to her) and 30."""
    source.execute(
        "CREATE TABLE shares (id integer PRIMARY KEY, box integer, user_id integer, revoked integer DEFAULT 0)",
        "INSERT INTO shares (id, box, user_id) VALUES (1, 1, 5), (2, 2, 6)",
        "CREATE TABLE boxes (id integer PRIMARY KEY, is_public integer)",
        "INSERT INTO boxes VALUES (1, 0), (2, 0), (3, 1), (4, 0), (5, NULL)",
        "CREATE TABLE mail (id integer PRIMARY KEY, box integer, sender integer, recipient integer,"
        " secret integer DEFAULT 0, folder varchar(9) DEFAULT 'in', body text)",
        "INSERT INTO mail (id, box, sender, recipient, secret, body) VALUES (10, 1, 6, NULL, 0, 'a'),"
        " (11, 1, 5, 5, 0, 'b'), (12, 1, 6, 7, 1, 'c'), (20, 2, 6, 1, 0, 'd'), (21, 2, 6, 5, 0, 'e'),"
        " (30, 3, 6, NULL, 0, 'f'), (50, 5, 6, NULL, 0, 'g')",
    )


def open_mail(api, **options):
    """Returns user 5's key."""
    create(api.source)
    return api.serve(settings(**options)).key(owners={"user_id": "5"}, **GRANTS)


def seen_by(user):
    """The same rules, as a plain condition."""
    boxes = f"SELECT box FROM shares WHERE user_id = {user} AND revoked = 0"
    boxes += " UNION SELECT id FROM boxes WHERE is_public = 1"
    return f"(sender = {user} OR recipient = {user} OR (secret = 0 AND box IN ({boxes})))"
