"""Descriptions with a token or with none: places, tests, pages, and what a mistake or a bad answer may not do."""

import json
from pathlib import Path

import pytest

import gapless
from gapless import ConfigError, TryAgainError
from gapless.mirroring import transfer
from gapless.mirroring.feeds.described.probe import probe
from gapless.mirroring.feeds.described.reading import read_description
from support.site import eventually
from support.vendor import Answer, exactly

CHANGES = """get = "changes"
    rows = "items"
    token = { param = "at", from = "next" }
    """


def page(*ids, **rest):
    return {"items": [{"id": id_} for id_ in ids], **rest}


def test_with_no_token_every_run_is_whole_and_follows_the_link_header(described):
    described.write('get = "all?limit=2"')
    first = Answer([{"id": 1}, {"id": 2}], headers={"Link": '<all?p=b>; rel="next", <all?p=z>; rel="last"'})
    assert described.mirror(first, Answer([{"id": 3}])) == (3, 0, 0)
    assert [asked.params for asked in described.vendor.asked] == [{"limit": "2"}, {"p": "b"}]

    assert described.mirror(Answer([{"id": 1, "n": 1}, {"id": 3}])) == (0, 1, 1)


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ('get = "all"\npages = { number = "p" }', ["1", "2", "3"]),
        ('get = "all?p=0"\npages = { number = "p" }', ["0", "1", "2"]),
        ('get = "all"\npages = { offset = "p" }', ["0", "2", "3"]),
        ('get = "all"\npages = { param = "p", from = "items.-1.id" }', [None, "8", "9"]),
    ],
)
def test_each_way_to_turn_pages(described, settings, sent):
    described.write(f'{settings}\nrows = "items"')
    pages = dict(zip(sent, [page(7, 8), page(9), page()], strict=True))
    described.vendor._route = lambda asked: pages[asked.params.get("p")]

    assert described.mirror() == (3, 0, 0)


@pytest.mark.parametrize("settings", ['pages = { number = "p" }', 'pages = { number = "p" }\ntotal = "count"', ""])
def test_a_row_that_moves_to_a_page_already_read_is_not_taken_for_deleted(described, settings):
    described.write(f'get = "all"\nrows = "items"\n{settings}')
    ids = list(range(9))

    def answer(asked):
        number = int(asked.params.get("p", 1))
        rest = ids[(number - 1) * 3 :]
        link = f'<?p={number + 1}>; rel="next"' if len(rest) > 3 else None
        return Answer(page(*rest[:3], count=len(ids)), headers={"Link": link})

    described.vendor._route = answer
    described.mirror()
    assert "total" not in settings or len(described.vendor.asked) == 3

    described.mirror(None, lambda asked: ids.remove(0))

    assert set(described.rows()) >= set(ids)


def test_of_two_entries_with_one_key_the_later_wins_and_the_deleted_list_goes_last(described, copy):
    described.copy = copy
    described.write(CHANGES + 'deleted = "gone"\ndeleted_when = { dead = true }\nkey = ["id", "part"]')
    entries = [(1, "old"), (1, "new"), (2, "a"), (2, None), (3, None), (3, "back"), (4, "listed"), (5, "listed")]
    items = [{"id": id_, "part": "p", "name": name, "dead": name is None} for id_, name in entries]

    described.mirror(page(next="a"))
    described.mirror({"items": items, "gone": [[4, "p"], {"id": 5, "part": "p"}], "next": "b"})

    assert described.rows("id, name") == [(1, "new"), (3, "back")]


def test_a_partial_row_that_is_deleted_and_comes_back_has_lost_its_old_fields(described):
    described.write(CHANGES + 'partial = true\ndeleted_when = { has = "@removed" }')
    described.mirror({"items": [{"id": n, "a": 1, "b": 1} for n in (1, 2)], "next": "a"})

    described.mirror({"items": [{"id": 1, "@removed": {}}, {"id": 1, "a": 2}, {"id": 2, "a": None}], "next": "b"})

    assert described.rows("id, a, b") == [(1, 2, None), (2, None, 1)]


def test_rows_within_entries_take_their_key_from_there_and_other_entries_are_skipped(described):
    described.write(
        CHANGES
        + """row = "file"
        key = "fileId"
        deleted_when = [{ removed = true }, { file.trashed = true, kind = ["a", "b"] }]
        skip_when = { kind = "drive" }"""
    )
    files = [{"fileId": n, "kind": "b", "removed": 1, "file": {"trashed": False}} for n in (1, 2, 3)]
    assert described.mirror({"items": [*files, {"kind": "drive"}], "next": "a"}) == (3, 0, 0)

    gone = [{"fileId": 1, "removed": True}, {"fileId": 2, "kind": "b", "file": {"trashed": True}}]
    described.mirror({"items": gone, "next": "b"})

    assert described.rows("fileId") == [3]


def test_ignore_reaches_nested_fields_and_keeps_every_digit_of_the_rest(described):
    described.write('get = "all"\nignore = ["seen", "*_url", "labels.count"]')

    def row(noise):
        user = {"avatar_url": noise, "seen": exactly("1.10000000000000000001")}
        return Answer([{"id": 1, "seen": noise, "user": user, "labels": [{"count": noise, "name": "bug"}]}])

    described.mirror(row(1))

    assert described.mirror(row(2)) == (0, 0, 0)
    assert described.copy.columns("items") == ["id", "user", "labels"]
    assert described.rows("user, labels") == [('{"seen":1.10000000000000000001}', '[{"name":"bug"}]')]


def test_an_empty_page_is_not_the_last_and_an_empty_list_may_be_left_out(described):
    described.write(CHANGES + 'pages = { param = "p", from = "page" }')

    assert described.mirror({"page": "x"}, page(page="y"), page(1, page="z"), {"next": "a"}) == (1, 0, 0)
    assert described.mirror({"page": "x", "reminders": [{"minutes": 5}]}, {"next": "b"}) == (0, 0, 0)
    assert [asked.params for asked in described.vendor.asked] == [{"at": "a"}, {"at": "a", "p": "x"}]


@pytest.mark.parametrize("token", ["0", "1.10000000000000000001", '{"z":[1,"a"],"a":null}', '"007"', str(2**70)])
def test_a_token_keeps_its_type_and_its_digits(described, token):
    described.write(
        'post = "q"\njson = { variables = { n = 5 } }\nrows = "items"\n'
        'token = { param = "variables.at", from = "meta.next", first = "*" }'
    )
    described.mirror(page(1, meta={"next": exactly(token)}))
    assert described.vendor.asked[0].body == b'{"variables":{"n":5,"at":"*"}}'

    described.mirror(page(meta={"next": ""}))
    described.mirror(page(meta={"next": None}))

    assert described.vendor.asked[0].body.decode() == f'{{"variables":{{"n":5,"at":{token}}}}}'


def test_a_token_and_its_flag_may_come_in_headers(described):
    described.write('get = "log"\ntoken = { param = "at", from = "header:Offset" }\ndone = "header:Up-To-Date"')
    last = Answer([], headers={"Offset": "7", "Up-To-Date": "true"})

    described.mirror(Answer([{"id": 1}], headers={"Offset": "5"}), last)

    assert described.sent("at") == [None, "5"]


def test_each_token_is_kept_unless_the_server_may_ask_for_a_restart(described):
    for settings, goes_on_from in (("", "b"), ('restart_when = { code = "MOVED" }', "a")):
        described.write(f'{CHANGES}more = "more"\n{settings}')
        described.mirror(page(1, next="a", more=0), replace=True)
        described.refusal(page(2, next="b", more=3), Answer({}, 400))

        described.mirror(page(next="c", more=False))

        assert described.sent("at") == [goes_on_from]
        described.copy.execute("DROP TABLE items")


def test_a_first_copy_goes_on_from_its_last_page(described, monkeypatch):
    monkeypatch.setattr(transfer, "_WORK_PER_SAVE", 0)
    described.write(CHANGES + 'pages = { param = "p", from = "page" }\ntotal = "count"')
    described.refusal(page(1, page="x", count=3), page(2, page="y", count=3), Answer({}, 400))

    assert described.mirror(page(3, next="a", count=3), page(next="a", count=0)) == (3, 0, 0)
    assert [asked.params for asked in described.vendor.asked] == [{"p": "y"}, {"at": "a"}]


def test_an_expiry_may_come_inside_a_200(described):
    described.write(CHANGES + 'expired_when = { status = "reset", error."a.b" = 1 }')
    described.mirror(page(1, 2, next="a"))

    assert described.mirror({"status": "reset", "error": {"a.b": 1}}, page(2, next="b")) == (0, 0, 1)


def test_another_identity_or_description_means_a_whole_read(described):
    settings = CHANGES + 'identity = { get = "info", from = "born" }\n'
    described.write(settings)
    described.mirror({"born": 1}, page(1, 2, next="a"))
    described.write(settings + 'reread = "30d"')
    assert described.mirror({"born": 1}, page(next="a")) == (0, 0, 0)

    assert described.mirror({"born": 2}, {"born": 2}, page(2, next="a")) == (0, 0, 1)
    described.write(settings.replace("changes", "changes?all=1"))
    assert described.mirror({"born": 2}, page(2, 3, next="a")) == (1, 0, 0)
    assert described.sent("at") == [None, None]


def test_a_link_to_another_origin_is_not_followed(described):
    described.write('get = "all"\nrows = "items"\npages = { from = "next" }')
    elsewhere = described.vendor.url.replace("127.0.0.1", "localhost")

    assert "is not on" in described.refusal(page(1, next=f"{elsewhere}/api/all"))
    assert len(described.vendor.asked) == 1


def test_secrets_in_a_query_or_a_body_reach_no_error_and_no_bookkeeping(described, monkeypatch):
    described.write('post = "all?key=${KEY}"\njson = { s = "${BODY}" }\nrows = "items"\ntoken = { from = "delta" }')
    monkeypatch.setenv("KEY", "hunter2&+/")
    monkeypatch.setenv("BODY", "swordfish")
    described.mirror(page(1, delta="?at=1&key=hunter2%26%2B%2F&other=${HOME}"))
    assert described.sent("key") == ["hunter2&+/"]

    said = described.refusal(Answer({"message": "Bad hunter2&+/ or swordfish"}, 400))

    assert "Bad … or …" in said
    stored = b"".join(file.read_bytes() for file in Path(described.copy.url).parent.glob("copy.db*"))
    assert b"hunter2" not in stored
    assert b"swordfish" not in stored
    monkeypatch.setenv("KEY", "a-new-one")
    described.mirror(page(delta="?at=2"))
    assert described.vendor.asked[0].params == {"at": "1", "key": "a-new-one", "other": "${HOME}"}


def test_a_secret_that_is_written_out_is_kept_from_errors_too(described):
    described.write('post = "all?api_key=hunter2"\njson = { auth.access_token = "swordfish" }')

    assert "Bad … or …" in described.refusal(Answer({"message": "Bad hunter2 or swordfish"}, 400))


def test_json_may_be_spread_over_lines(described):
    described.write('get = "all"\nrows = "a.items"\nrow = "doc"\nignore = "user.seen"')
    body = {"a": {"items": [{"doc": {"id": 1, "user": {"seen": 1, "name": "x"}}}]}}

    described.mirror(Answer(f" \n{json.dumps(body, indent=2)}\n".encode()))

    assert described.rows("id, user") == [(1, '{"name":"x"}')]


GOOD = CHANGES + 'more = "more"\ndeleted = "removed"\npages = { param = "p", from = "links.page" }\ntotal = "count"\n'
WHOLE = page(1, 2, next="a", more=False, removed=[], links={"page": None}, count=2)


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ('"items"', '"itmes"', "has no 'itmes', which `rows` names. It has 'items', 'next', 'more'"),
        ('"items"', '"data"', "has no list at 'data', which `rows` names. It has 'items'"),
        ('"items"', '"links"', "has no list of objects at 'links'"),
        ('rows = "items"', "", "is not a list of objects. Name their place in `rows`. It has 'items'"),
        ('"next"', '"cursor"', "has no 'cursor', which `token.from` names"),
        ('"more"', '"has_more"', "has no 'has_more', which `more` names"),
        ('"more"', '"next"', "neither true, false nor a number at 'next'"),
        ('"removed"', '"removd"', "Did you mean 'removed'?"),
        ("links.page", "links.paeg", "Did you mean 'links.page'?"),
        ('"count"', '"next"', "has no count at 'next'"),
        ("total", 'key = "uid"\ntotal', "no field 'uid', which `key` names. It has 'id'"),
        ("total", 'row = "doc"\ntotal', "no object at 'doc', which `row` names. It has 'id'"),
    ],
)
def test_a_place_that_is_not_in_the_answer_is_named_beside_those_that_are(described, right, wrong, said):
    described.write(GOOD)
    described.mirror(WHOLE)
    described.write(GOOD.replace(right, wrong))

    assert said in described.refusal(WHOLE)
    assert described.rows() == [1, 2]


@pytest.mark.parametrize(
    "answer",
    [
        *(Answer(body) for body in ({}, [], None, b"", b"<html>", {"items": None}, {"error": "busy"}, {"items": [3]})),
        Answer(page(count=2)),
        Answer(page(), 404),
    ],
    ids=repr,
)
def test_no_bad_answer_empties_a_table(described, answer):
    described.write('get = "all"\nrows = "items"' + '\ntotal = "count"' * ("count" in str(answer.body)))
    described.mirror(page(1, 2, count=2))

    described.refusal(answer)

    assert described.rows() == [1, 2]


def test_a_changed_description_that_finds_no_rows_empties_not_even_a_small_table(described):
    described.write('get = "all?state=open"\nrows = "items"')
    described.mirror(page(1, 2))
    described.write('get = "all?state=opne"\nrows = "items"')

    assert "would remove 2 of the 2" in described.refusal(page())
    assert described.mirror(page(), replace=True) == (0, 0, 2)


def test_an_answer_that_is_not_json_is_asked_for_again(described):
    described.write('get = "all"\nrows = "items"')

    assert described.mirror(Answer(b"<html>"), Answer(b'{"items": ['), page(1)) == (1, 0, 0)


def test_a_list_that_ends_short_of_its_total_changes_nothing(described):
    described.write('get = "all"\nrows = "items"\ntotal = "count"')
    described.mirror(page(1, 2, count=2))

    assert "after 1 of the 2 rows" in described.refusal(page(1, count=2), error=TryAgainError)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (CHANGES + 'more = "more"', "would never end"),
        ('get = "all"\nrows = "items"\npages = { param = "p", from = "next" }', "would never end"),
        ('get = "all"\nrows = "items"\npages = { number = "p" }', "is the same for two values of 'p'"),
        ('get = "all"\nrows = "items"\nmore = "more"', "names no next page"),
    ],
)
def test_a_server_that_ignores_its_paging_is_noticed(described, settings, said):
    described.write(settings)
    described.vendor._route = lambda asked: page(1, next="a", more=True)

    assert said in described.refusal()


@pytest.mark.parametrize(
    ("table", "top", "said"),
    [
        ('get = "a"\nrwos = "b"', "", "Unknown setting 'rwos' in [tables.items]. Did you mean 'rows'?"),
        ('get = "a"\ntoken = { form = "b" }', "", "'form' in [tables.items.token]. Did you mean 'from'?"),
        ('get = "a"', "header = {}", "Unknown setting 'header'. Did you mean 'headers'?"),
        ('get = "a"\nsince = { param = "a", field = "b", format = "second" }', "", "Did you mean 'seconds'?"),
        ('get = "a"\nsince = { param = "a" }', "", "it needs the setting `field`"),
        ('get = "a"\nreread = "daily"', "", "'daily' is not a duration"),
        ('get = "a"\npartial = "yes"', "", "at `partial`"),
        ('rows = "a"', "", "[tables.items] needs either `get` or `post`"),
        ('get = "a"\njson = { a = 1 }', "", "only `post` sends"),
        ('get = "a"\npages = { param = "p" }', "", "`pages` of no known kind"),
        ('get = "a"\ndeleted_when = {}', "", "a test in `deleted_when` that names no place"),
        ('get = "a"\nignore = "i*"', "", "would `ignore` the field 'id'"),
        (CHANGES + 'since = { param = "a", field = "b" }', "", "both `token` and `since`"),
        ('get = "a?key=${NOT_SET}"', "", "Export NOT_SET."),
        ("get = \u201ca\u201d", "", "left double quotation mark"),
    ],
)
def test_a_mistake_in_the_file_is_refused_before_any_request(described, table, top, said):
    described.write(table, top)

    assert said in described.refusal(error=ConfigError)
    assert not described.vendor.asked


def test_the_probe_notices_a_token_that_is_ignored(described):
    described.write(CHANGES)
    described.vendor._route = lambda asked: page(1, next="a")

    faults = [str(finding) for _, finding in probe(read_description(described.file)) if finding.is_fault]

    assert faults == ["token (at) is ignored: the same rows come with it as without"]


def test_the_commands_follow_log_and_verify_a_description(described, sqlite_site):
    described.write(CHANGES + 'deleted = "gone"\n[tables.others]\nget = "others"')
    described.file.write_text("\ufeff" + described.file.read_text(), encoding="utf-8", newline="\r\n")
    answers = {None: page(1, 2, next="a"), "a": page(3, gone=[1], next="b"), "b": page(next="b")}
    described.vendor._route = lambda asked: answers[asked.params.get("at")]
    command = "mirror", described.file, "copy.db", "--table", "items", "--changelog"
    assert json.loads(sqlite_site.run(*command, "--json").stdout)["added"] == 2

    follower = sqlite_site.spawn(*command, "--follow")

    def has_caught_up():
        assert described.rows() == [2, 3]

    eventually(has_caught_up)
    follower.terminate()
    follower.wait()
    assert described.copy.query("SELECT count(*) FROM _gapless_changes") == [(4,)]
    answers[None] = page(2, 3, 4, next="b")
    assert "id=4" in sqlite_site.run("verify", described.file, "copy.db", code=1).stdout
    assert gapless.verify(described.file, described.copy.url, repair=True).tables["items"].status == "repaired"
