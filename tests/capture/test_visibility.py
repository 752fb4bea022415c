"""A field shows no row that the other table's own feed hides."""

import json

import pytest

from gapless.errors import ConfigError
from support.rig import ids, only

TICKETS = '[tables.tickets]\nowner_column = "org"\ncolumns = ["id"]\ntombstones = "row"\nwatermark = {}\n'
LIST = 'fields.comments = { children = "comments.ticket", value = "id" }\n'
COMMENTS = '[tables.comments]\nowner_column = "org"\ndeleted_when = "gone = 1"\n'
PEOPLE = '[tables.people]\nowner_column = "org"\ndeleted_when = "gone = 1"\n'


@pytest.fixture
def desk(source, rig):
    """Ticket 1 is company 7's. Of each three, the first is its own, the second deleted and the third another's."""
    source.execute(
        "CREATE TABLE people (id integer PRIMARY KEY, org integer, gone integer, name text)",
        "CREATE TABLE tickets (id integer PRIMARY KEY, org integer, author integer REFERENCES people (id))",
        "CREATE TABLE comments (id integer PRIMARY KEY, org varchar(9), gone integer,"
        " ticket integer REFERENCES tickets (id), author integer REFERENCES people (id))",
        "INSERT INTO people VALUES (1, 7, 0, 'Ann'), (2, 7, 1, 'Bob'), (3, 8, 0, 'Cy'), (4, NULL, 0, 'Robot')",
        "INSERT INTO tickets VALUES (1, 7, 1)",
        "INSERT INTO comments VALUES (1, '7', 0, 1, 1), (2, '7', 1, 1, 2), (3, '8', 0, 1, 3)",
    )
    return rig


def ticket(rig, *writes):
    """Ticket 1, after writes that must reach it through the queue."""
    rig.site.source.execute(*writes)
    assert not rig.sync("tickets").rescanned
    return json.loads(rig.listing("tickets"))


def test_children_that_are_deleted_or_another_owners_are_in_no_list_or_sum(desk):
    count = 'fields.count = { children = "comments.ticket", sql = "count(*)" }\n'
    desk.follow(COMMENTS + TICKETS + LIST + count)
    assert ticket(desk) == {"id": 1, "comments": [1], "count": 1}
    assert ticket(desk, "UPDATE comments SET gone = 0")["comments"] == [1, 2]
    assert ticket(desk, "UPDATE comments SET org = NULL WHERE id = 1")["comments"] == [2]
    assert ticket(desk, "UPDATE tickets SET org = 8") == {"id": 1, "comments": [3], "count": 1}


def test_a_fields_own_condition_adds_to_the_tables(desk):
    desk.site.source.execute("INSERT INTO comments VALUES (4, '7', 0, 1, 1)")
    desk.follow(COMMENTS + TICKETS + LIST.replace(" }", ', deleted_when = "id = 1" }'))
    assert ticket(desk)["comments"] == [4]


def test_children_follow_their_deleted_with_and_their_owners_path(desk):
    desk.follow(PEOPLE + '[tables.comments]\nowner_column = "author.org"\ndeleted_with = "author"\n' + TICKETS + LIST)
    assert ticket(desk)["comments"] == [1]
    assert ticket(desk, "UPDATE people SET gone = 1 - gone WHERE id < 3")["comments"] == [2]
    assert ticket(desk, "UPDATE people SET org = 7")["comments"] == [2, 3]


def test_children_that_go_with_the_object_itself_need_no_more_triggers(desk):
    settings = TICKETS + LIST + 'deleted_when = "id < 0"\n'
    desk.follow(settings)
    before = desk.state("tickets").layout
    desk.start(settings + '[tables.comments]\nowner_column = "ticket.org"\ndeleted_with = "ticket"')
    assert not desk.sync("tickets") and desk.state("tickets").layout == before
    assert ticket(desk)["comments"] == [1, 2, 3]


def test_nested_children_keep_to_the_objects_owner(desk):
    desk.site.source.execute("UPDATE comments SET author = 1")
    nested = '{ parent = "author", columns = ["id"], fields.said = { children = "comments.author", value = "id" } }'
    desk.follow(COMMENTS + TICKETS + f"fields.by = {nested}")
    assert ticket(desk)["by"] == {"id": 1, "said": [1]}
    assert ticket(desk, "UPDATE comments SET org = '7'")["by"]["said"] == [1, 3]


def test_lists_within_lists_keep_to_an_owner_that_is_found_through_a_path(desk):
    desk.site.source.execute("UPDATE comments SET author = 1")
    said = '{ parent = "author", columns = ["id"], fields.n = { children = "comments.author", sql = "count(*)" } }'
    field = f'fields.comments = {{ children = "comments.ticket", columns = ["id"], fields.by = {said} }}'
    desk.follow(PEOPLE + COMMENTS + TICKETS.replace('"org"', '"author.org"') + field)
    assert ticket(desk)["comments"] == [{"id": 1, "by": {"id": 1, "n": 1}}]
    assert ticket(desk, "UPDATE people SET org = 8")["comments"] == [{"id": 3, "by": {"id": 1, "n": 1}}]


def test_a_parent_that_is_deleted_or_another_owners_is_null_and_in_no_list(desk):
    desk.site.source.execute("INSERT INTO comments VALUES (4, '7', 0, 1, 4), (5, '7', 0, 1, NULL)")
    desk.follow(f"""{PEOPLE}{TICKETS}
        fields.name = "author.name"
        fields.by = {{ parent = "author", columns = ["name"] }}
        fields.names = {{ children = "comments.ticket", value = "author.name", order = ["id"] }}""")
    assert ticket(desk)["names"] == ["Ann", "Robot", None]
    for author, name in enumerate(["Ann", None, None, "Robot"], 1):
        found = ticket(desk, f"UPDATE tickets SET author = {author}")
        assert (found["name"], found["by"]) == (name, name and {"name": name})
    assert ticket(desk, "UPDATE people SET gone = 0, org = 7")["names"] == ["Ann", "Bob", "Cy", "Robot", None]


@only("sqlite")
def test_a_parent_of_another_kind_of_owner_is_shown(desk):
    desk.follow('[tables.people]\nowner_column = "id"\nowner = "person"\n' + TICKETS + 'fields.name = "author.name"')
    assert ticket(desk)["name"] == "Ann"


@only("sqlite")
@pytest.mark.parametrize("reader", ['owner_column = "org"', "shared = true", ""])
def test_children_with_another_kind_of_reader_take_all_rows(desk, reader):
    settings = f'[tables.comments]\nowner_column = "author"\n[tables.tickets]\n{reader}\n'
    with pytest.raises(ConfigError, match=r"have the owner 'author'.*all_rows = true"):
        desk.start(settings + LIST)
    desk.follow(settings + LIST.replace(" }", ", all_rows = true }"))
    assert ticket(desk)["comments"] == [1, 2, 3]


@only("sqlite")
def test_what_all_rows_showed_stays_in_no_tombstone_once_it_is_removed(source, desk):
    source.execute("UPDATE comments SET id = 333 WHERE id = 3")
    desk.follow(COMMENTS + TICKETS + LIST.replace(" }", ", all_rows = true }"))
    source.execute("DELETE FROM comments", "DELETE FROM tickets")
    assert desk.sync("tickets").deleted == [{"id": 1, "comments": [1, 2, 333]}]
    desk.follow(COMMENTS + TICKETS + LIST)
    assert "333" not in str(desk.history("tickets"))


@pytest.mark.parametrize("condition", ["current_date > '2000-01-01'", "id IN (SELECT author FROM tickets)"])
def test_a_condition_that_no_write_announces_takes_a_poll_wherever_it_applies(desk, condition):
    people = f'[tables.people]\ndeleted_when = "{condition}"\n'
    with pytest.raises(ConfigError, match="poll"):
        desk.start(people)
    people += 'poll = "1h"\n'
    for use in ('deleted_with = "author"\n', 'fields.name = "author.name"\n'):
        with pytest.raises(ConfigError, match=r"no trigger would tell.*poll"):
            desk.start(people + TICKETS + use)
        desk.follow(people + TICKETS + use + 'poll = "1h"')
        assert b"Ann" not in desk.listing("tickets")


def test_so_does_a_function_that_only_the_engine_knows_to_be_unsteady(source, desk):
    condition = {"sqlite": "unixepoch('subsec') > 0", "postgres": "is_banned(id)"}.get(source.engine, "curdate() > 0")
    if source.engine == "postgres":
        source.execute("CREATE FUNCTION is_banned(int) RETURNS bool STABLE RETURN EXISTS (SELECT FROM tickets)")
    with pytest.raises(ConfigError, match="poll"):
        desk.start(f'[tables.people]\ndeleted_when = "{condition}"')
    assert not ids(desk.start(f'[tables.people]\ndeleted_when = "{condition}"\npoll = "1h"').sync("people").put)


@only("postgres")
def test_an_expression_on_a_whole_row_would_publish_later_columns(desk):
    settings = '[tables.tickets]\nshared = true\nfields.by = { parent = "author", sql = "to_jsonb(people.*)" }\n'
    with pytest.raises(ConfigError, match="reads a whole row"):
        desk.start(settings)
    assert ticket(desk.follow(settings + 'columns = "all"'))["by"]["name"] == "Ann"


@pytest.mark.parametrize(
    "use",
    [
        '[tables.orders]\nfields.lines = { children = "lines.order_id", value = "id" }\n',
        '[tables.lines]\nowner_column = "order_id.tenant"\n[tables.orders]\n',
    ],
)
def test_a_reference_to_a_column_that_is_not_unique_is_refused_unless_it_is_the_pk(source, rig, use):
    source.execute(
        "CREATE TABLE orders (tenant integer, id integer, PRIMARY KEY (tenant, id))",
        'CREATE TABLE "lines" (id integer PRIMARY KEY, order_id integer)',
        "INSERT INTO orders VALUES (7, 1)",
    )
    settings = '[references]\n"lines.order_id" = "orders.id"\n' + use
    with pytest.raises(ConfigError, match=r"not known to be unique.*pk = \[\"id\"\]"):
        rig.start(settings)
    assert rig.follow(settings + 'pk = ["id"]').state("orders").rows == 1
