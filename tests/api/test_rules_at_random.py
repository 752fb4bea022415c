"""Random histories of rows with several readers, against plain SELECTs."""

import random
import re
from itertools import count

import pytest

from support.open_mail import open_mail, seen_by
from support.post_office import ALL_STYLES, EXACT_FEEDS, GRANTS, SyncFollower, TablesFollower, join, leave

USERS, BOXES = [5, 5, 6, 7, "NULL"], [1, 2, 3, 4, 5, "NULL"]


def random_write(dice, bodies):
    """Ids are used again and again. No two writes give the same body."""
    one = f"id = {dice.randrange(10, 30)}"
    some, box, user = dice.choice([one, one, f"id % 7 = {dice.randrange(7)}"]), dice.choice(BOXES), dice.choice(USERS)
    row = f"{one[5:]}, {box}, {user}, {dice.choice(USERS)}, 0, 'in', 'b{next(bodies)}'"
    return dice.choice(
        [
            f"DELETE FROM mail WHERE {one}",
            f"INSERT INTO mail VALUES ({row}) ON CONFLICT DO NOTHING",
            f"UPDATE mail SET box = {box} WHERE {some}",
            f"UPDATE mail SET {dice.choice(['sender', 'recipient'])} = {user} WHERE {some}",
            f"UPDATE mail SET sender = {user}, body = 'b{next(bodies)}' WHERE {some}",
            f"UPDATE mail SET secret = {dice.choice([0, 0, 1, 'NULL'])} WHERE {some}",
            f"UPDATE mail SET folder = '{dice.choice(['in', 'out'])}', body = 'b{next(bodies)}' WHERE {some}",
            f"UPDATE boxes SET is_public = {dice.choice([0, 0, 1])} WHERE id = {dice.randrange(1, 6)}",
            join(dice.randrange(1, 6)),
            leave(dice.randrange(1, 6)),
        ]
    )


def walk(api, path, key, cursor, **params):
    ids, page = [], {"has_more": True, "next_cursor": None}
    while page["has_more"]:
        page = api.read(path, key, limit=7, **params, **({cursor: page["next_cursor"]} if ids else {}))
        ids += [row["id"] for row in page["data"]]
    return ids


@pytest.mark.parametrize("engine", ["sqlite", "postgres", "mariadb", "mysql"])
def test_every_client_ends_exact_hears_of_each_row_once_and_hears_nothing_else(make_api, engine):
    api, dice, bodies = make_api(engine), random.Random(engine), count()
    user = open_mail(api, position='list_order = "-folder"')
    first = (f"({n}, {dice.choice(BOXES)}, {dice.choice(USERS)}, 6, 0, 'in', 'first{n}')" for n in range(60, 85))
    api.source.execute(f"INSERT INTO mail VALUES {', '.join(first)}")  # enough to be compressed
    boxes, raw = api.key(owners={"box": ["1", "2"], "user_id": "7"}, **GRANTS), api.key(raw=True)
    visible = {user: seen_by(5), boxes: f"({seen_by(7)} OR (secret = 0 AND box <= 2))", raw: "true"}
    clients = [style(api, user, limit=dice.choice([3, 9])) for style in ALL_STYLES]
    clients += [SyncFollower(api, user, limit=5, folder="in"), SyncFollower(api, boxes, limit=5)]
    clients += [SyncFollower(api, raw, limit=20), TablesFollower(api, raw, limit=50)]
    allowed = {key: set() for key in visible}

    def source_rows(key, condition="true"):
        return dict(api.source.query(f"SELECT id, body FROM mail WHERE {visible[key]} AND {condition}"))

    for turn in range(1, 25):
        for key in visible:
            allowed[key] |= {(id_, said) for id_, body in source_rows(key).items() for said in (body, None)}
        for client in dice.sample(clients, 4):
            client.step()  # so that most runs are under way when the next write comes
        if turn % 8 == 0:
            for client in clients:
                client.sync()
                news = client.sync()
                assert len(news) == len(set(news)), type(client)
                assert client.rows == source_rows(client.key, "folder = 'in'" if client.filters else "true"), type(
                    client
                )
                assert set(client.heard) <= allowed[client.key], type(client)
            for key in visible:
                inbox, rest = (sorted(source_rows(key, f"folder {sign} 'in'")) for sign in ("=", "<>"))
                assert walk(api, "/mail", key, "starting_after") == sorted(inbox + rest)
                assert sorted(walk(api, "/v1/me/mail/items", key, "cursor", folder="in")) == inbox
                assert api.read("/v1/post/mail", key, folder="in", limit=1)["total"] == len(inbox)
        api.source.execute("BEGIN", *(random_write(dice, bodies) for _ in range(dice.randrange(1, 7))), "COMMIT")
        api.travel(seconds=dice.choice([0, 0, 1]))


def test_whoever_else_comes_to_read_a_row_or_stops_nothing_that_a_caller_reads_changes(api):
    key, dice, since = open_mail(api), random.Random(api.source.engine), api.ago(days=1)
    earlier = [style(api, key, limit=100) for style in EXACT_FEEDS]
    for client in earlier:
        client.sync()
    watermark, position, sync = (client.checkpoint for client in earlier)
    requests = [
        ("/mail", {}),
        ("/mail", {"updated_after": 0, "limit": 3}),
        ("/mail", watermark),
        ("/v1/post/mail", {"limit": 2}),
        ("/v1/changes", {"since": since}),
        ("/v1/me/mail/changes", {"since": position}),
        ("/v1/me/mail/items", {}),
        *((f"/mail/{n}", {}) for n in (10, 12, 21, 30)),
    ]

    def everything():
        """With the time of day, and all of a token but its length, left out."""
        responses = [api.get(path, key, **params) for path, params in requests]
        body = {"tables": {"mail": {"checkpoint": sync}}}
        responses.append(api.http.post("/_gapless/sync", json=body, headers={"X-API-Key": key}))
        texts = (re.sub(r'"watermark":\d+|"req_\w+"', "", response.text) for response in responses)
        return [re.sub(r"[\w-]{40,}", lambda token: str(len(token[0])), text) for text in texts]

    before = everything()
    for turn in range(6):
        stranger = dice.choice([1, 6, 7, "NULL"])  # user 1 is not box 1
        api.source.execute(
            f"UPDATE mail SET sender = {stranger} WHERE id <> 11",
            f"UPDATE mail SET recipient = {dice.choice([1, 6, 'NULL'])} WHERE id <> 21",
            f"UPDATE mail SET box = {dice.choice([2, 4, 'NULL'])}, secret = {turn % 2} WHERE id IN (20, 21)",
            f"UPDATE mail SET body = 'b{turn}' WHERE id IN (12, 20, 50)",
        )
        api.travel(seconds=dice.choice([2, 5000]))
        assert everything() == before
        api.prune("mail")
