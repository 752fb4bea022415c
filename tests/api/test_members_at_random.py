"""Random histories of rows and memberships: each client ends exact, and hears only what its user could see."""

import random
import re
from itertools import count

import pytest

from support.post_office import ALL_STYLES, GRANTS, SyncFollower, WatermarkFollower, join, leave, post_office

BOXES = range(1, 13)


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def api(request, make_api):
    return make_api(request.param)


def dice_for(api):
    """Each engine gets another history."""
    return random.Random(api.source.engine)


def random_write(dice, boxes, ids, bodies):
    """Ids are used again and again. No two writes give the same body."""
    id_, box, folder = dice.choice(ids), dice.choice(boxes), dice.choice(["in", "out"])
    mine = f"box IN ({', '.join(map(str, boxes))})"
    return dice.choice(
        [
            f"DELETE FROM mail WHERE id = {id_} AND {mine}",
            f"UPDATE mail SET box = {box}, body = 'b{next(bodies)}' WHERE id = {id_} AND {mine}",
            f"UPDATE mail SET folder = '{folder}', body = 'b{next(bodies)}' WHERE box = {box}",
            *[f"INSERT INTO mail VALUES ({id_}, {box}, '{folder}', 'b{next(bodies)}') ON CONFLICT DO NOTHING"] * 2,
        ]
    )


def test_whenever_members_come_and_go_every_client_ends_exact_and_hears_nothing_else(api):
    member, dice, bodies = post_office(api), dice_for(api), count()
    first = ", ".join(f"({n}, {n % 12 + 1}, 'in', 'first{n}')" for n in range(31, 66))  # enough to be compressed
    api.source.execute(f"INSERT INTO mail VALUES {first}")
    api.source.execute(*map(join, range(4, 13)))
    several = api.key(owners={"box": ["1", "2", "3", "4"]}, **GRANTS)
    visible = {member: "box IN (SELECT box FROM shares WHERE user_id = 5 AND revoked = 0)", several: "box <= 4"}
    clients = [style(api, member, limit=dice.choice([2, 7])) for style in ALL_STYLES]
    clients += [SyncFollower(api, member, folder="in"), WatermarkFollower(api, several), SyncFollower(api, several)]
    allowed = {key: set() for key in visible}

    def source_rows(key, condition="true"):
        return dict(api.source.query(f"SELECT id, body FROM mail WHERE {visible[key]} AND {condition}"))

    for turn in range(1, 41):
        for key in visible:
            allowed[key] |= {(id_, said) for id_, body in source_rows(key).items() for said in (body, None)}
        for client in dice.sample(clients, 4):
            client.step()  # so that most runs are under way when the next write comes
        for client in clients if turn % 10 == 0 else ():
            client.sync()
            client.sync()
            assert client.rows == source_rows(client.key, "folder = 'in'" if client.filters else "true"), type(client)
            assert set(client.heard) <= allowed[client.key], type(client)
        writes = [random_write(dice, BOXES, range(10, 70), bodies) for _ in range(dice.randrange(4))]
        writes += [dice.choice([join, leave])(dice.choice(BOXES[:6])) for _ in range(dice.randrange(3))]
        api.source.execute("BEGIN", *dice.sample(writes, len(writes)), "COMMIT")
        api.travel(seconds=dice.choice([0, 0, 1]))


def test_whatever_happens_in_an_owner_while_the_caller_is_no_member_nothing_that_it_reads_changes(api):
    key, dice, bodies, since = post_office(api), dice_for(api), count(), api.ago(days=1)
    api.source.execute("INSERT INTO mail (id, box) VALUES (11, 1), (12, 1), (23, 2), (24, 2)", join(2))
    earlier = [style(api, key, limit=100) for style in ALL_STYLES[:3]]
    for client in earlier:
        client.sync()
    watermark, position, sync = (client.checkpoint for client in earlier)
    run = api.read("/mail", key, updated_after=0, limit=2)["next_cursor"]
    api.source.execute("DELETE FROM mail WHERE id = 24")
    api.read("/mail", key)
    api.source.execute(leave(2))  # so box 2 has been left, and boxes 3 and 4 were never joined
    leaving = api.read("/mail", key, **watermark, limit=2)["next_cursor"]
    requests = [
        ("/mail", {}),
        ("/mail", {"folder": "out"}),
        ("/mail", {"updated_after": 0}),
        ("/mail", {"updated_after": 0, "folder": "out", "limit": 2}),
        ("/mail", {"updated_after": 0, "starting_after": run}),
        ("/mail", {**watermark, "limit": 2}),
        ("/mail", {**watermark, "starting_after": leaving}),
        ("/v1/post/mail", {"limit": 2}),
        ("/v1/post/mail", {"cursor": api.read("/v1/post/mail", key, limit=2)["next_cursor"]}),
        ("/v1/changes", {"since": since}),
        ("/v1/me/mail/changes", {"since": since, "limit": 2}),
        ("/v1/me/mail/changes", {"since": position}),
        ("/v1/me/mail/items", {"limit": 2}),
        ("/_gapless/feeds", {}),
        *((f"/mail/{n}", {}) for n in (10, 20, 25)),
        *(("/mail", {"starting_after": n}) for n in (20, 24, 25)),
    ]
    syncs = [{"tables": {"mail": table}, "limit": 3} for table in ({}, {"checkpoint": sync})]

    def everything():
        """With the time of day, and all of a token but its length, left out."""
        responses = [api.get(path, key, **params) for path, params in requests]
        responses += [api.http.post("/_gapless/sync", json=body, headers={"X-API-Key": key}) for body in syncs]
        texts = (re.sub(r'"watermark":\d+|"req_\w+"', "", response.text) for response in responses)
        masked = [re.sub(r"[\w-]{40,}", lambda token: str(len(token[0])), text) for text in texts]
        return masked, [(response.status_code, response.headers.get("ETag")) for response in responses]

    before = everything()
    for _ in range(8):
        others = dice.choice([join, leave])(dice.choice([1, 2, 3]), user=dice.choice([6, 7]))
        api.source.execute(others, *(random_write(dice, [2, 3, 4], range(20, 32), bodies) for _ in range(5)))
        api.travel(seconds=dice.choice([0, 5000]))
        assert everything() == before
        api.prune("mail")
