"""A mistake in a field is refused at start, with the field's name and the way out."""

import re

import pytest

from gapless.config import read_config
from gapless.config.expressions import columns_in, objection
from gapless.config.spec import Spec
from gapless.errors import ConfigError
from support.rig import only


@pytest.fixture
def refusal(source, rig):
    source.execute(
        "CREATE TABLE cages (id integer PRIMARY KEY, keeper text)",
        "CREATE TABLE birds (id integer PRIMARY KEY, name text, cage_id integer REFERENCES cages, nest integer)",
        "CREATE TABLE eggs (id integer PRIMARY KEY, bird_id integer REFERENCES birds, grams int)",
        "CREATE VIEW heavy AS SELECT * FROM eggs",
    )

    def refusal(settings):
        with pytest.raises(ConfigError) as caught:
            rig.start(settings)
        return str(caught.value)

    return refusal


MISFITS = {
    '"cage_id.keepr"': "has no column 'keepr'. Did you mean 'keeper'?",
    '"cage.keeper"': "has no column 'cage'. Did you mean 'cage_id'?",
    '"nest.size"': "'nest' of 'birds', which is no foreign key",
    '{ children = "egs.bird_id", value = "id" }': "no table 'egs'. Did you mean 'eggs'?",
    '{ children = "birds.cage_id", value = "id" }': "cages', not to 'birds'",
    '{ children = "eggs.bird_id", columns = ["gram"] }': "Did you mean 'grams'?",
    '{ children = "eggs.bird_id", columns = ["id"], order = ["-gram"] }': "Did you mean 'grams'?",
    '{ children = "eggs.bird_id", columns = ["id"], prefixes = { idd = "e_" } }': "Did you mean 'id'?",
    '{ children = "eggs.bird_id", columns = ["id"], fields = { id = "grams" } }': "publish 'id' twice",
    '{ children = "eggs.bird_id", columns = ["id"], deleted_when = "name IS NULL" }': "on table 'eggs'",
    '{ children = "eggs.bird_id", columns = ["id"], deleted_when = "\\"gram\\" > 1" }': "Did you mean 'grams'?",
    '{ children = "eggs.bird_id", sql = "grams + 1" }': "Use an aggregate",
    '{ children = "eggs.bird_id", sql = "sum(gram)" }': "Did you mean 'grams'?",
    '{ sql = "max(id)" }': "cannot be evaluated",
    '{ sql = "upper(\\"nme\\")" }': "nme",
}


def test_each_field_that_does_not_fit_the_database_is_named_with_its_remedy(refusal):
    lines = refusal("[tables.birds.fields]\n" + "".join(f"f{n} = {field}\n" for n, field in enumerate(MISFITS)))

    for n, (line, expected) in enumerate(zip(lines.splitlines(), MISFITS.values(), strict=True)):
        assert line.startswith(f"Field 'f{n}' of table 'birds'")
        assert expected in line


@only("sqlite")
def test_a_tables_condition_takes_double_quotes_for_a_name(refusal):
    assert "no such column: gone" in refusal("""[tables.birds]\ndeleted_when = '"gone" IS NOT NULL'""")
    assert "Text goes in single quotes" in refusal("""[tables.birds]\ndeleted_when = 'name = "dodo"'""")


@only("sqlite")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ('columns = "id"', """'all'. Or write a list, like ["id"]."""),
        ('tombstones = "rows"', "Did you mean 'row'?"),
        ('fields.a = { sql = "id", all_rows = true }', "reads no other table"),
        ('fields.a = { childen = "eggs.bird_id" }', "in [tables.birds.fields.a]. Did you mean 'children'?"),
        ("fields.a.fields.b = 7", "[tables.birds.fields.a.fields.b]"),
        ('fields.a = { sql = "1", type = "int" }', "Did you mean 'integer'?"),
        ('fields.a = { children = "eggs.bird_id" }', "Field 'a' of table 'birds' does not say what to publish"),
        ('fields.a = { children = "eggs", value = "id" }', "Name their foreign key too"),
        ('fields.a = { sql = "1", value = "id" }', "has both `value` and `sql`"),
        ('fields.a = { columns = ["id"] }', "goes only with `parent` or `children`"),
        ('fields.a = { sql = "(SELECT 1)" }', "Field 'a' of table 'birds' has a `sql` that reads another table"),
        ('fields.a = { parent = "cage_id", columns = [], fields = { b = "keepr" } }', "Field 'a.b' of"),
        ('fields.name = "cage_id.keeper"', "Field 'name' of table 'birds' has a name that is also column 'name'"),
        ('fields.deleted = "cage_id.keeper"\nwatermark = {}', "a field that its feed adds"),
        ('fields.a = { children = "eggs.bird_id", value = "id" }\nfilters = ["a"]', "is an object or a list"),
        ('fields.a = "cage_id.keeper"\nwatermark.writable = ["a"]', "only columns can be written"),
        ('fields.a = { parent = "cage_id", columns = ["id"] }\nstrings = ["a"]', "is not one number or text"),
        ('prefixes = { cage = "c_" }', "Did you mean 'cage_id'?"),
        ('deleted_with = "cage_id"', "leads to 'cages', which has no deleted_when"),
        ('deleted_with = "nest"\n[references]\n"birds.nest" = "birds.id"', "such a chain has no end"),
        ('fields.a = "nest.id"\n[references]\n"birds.nest" = "cage.id"', "Did you mean 'cages'?"),
        ('[references]\nbirds.nest = "cages.id"', 'Write it like "birds.nest"'),
        ('fields.a = { children = "heavy.bird_id", value = "id" }\n[references]\n"heavy.bird_id" = "birds.id"', "poll"),
        ("fields.a = " + '{ parent = "nest", columns = [], fields.a = ' * 4 + '"id"' + " }" * 4, "more than 4 deep"),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused(refusal, settings, expected):
    assert expected in refusal(f"[tables.birds]\n{settings}")


@only("postgres")
def test_postgres_refuses_what_it_could_not_run_or_follow(source, refusal):
    source.execute(
        "CREATE FUNCTION flock() RETURNS bigint STABLE LANGUAGE sql AS 'SELECT count(*) FROM birds'",
        "ALTER TABLE eggs ADD spot point",
    )
    message = refusal("""
        [references]
        "birds.name" = "cages.id"
        [tables.birds.fields]
        a = { sql = "flock()" }
        b = "name.keeper"
        c = { children = "eggs.bird_id", value = "id", order = ["spot"] }
        d = { sql = "generate_series(1, id)" }""")

    expected = ["flock() is not IMMUTABLE", "cannot be joined", "cannot be put in order", "set-returning"]
    assert all(part in line for part, line in zip(expected, message.splitlines(), strict=True)), message


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("due < CURRENT_DATE", "reads the clock"),
        ("due < pg_catalog.NOW ()", "reads the clock"),
        ("julianday('now') - julianday(due)", "reads the clock"),
        ("due < date()", "reads the clock"),
        ("strftime('%s') > 1", "reads the clock"),
        ("age(born)", "reads the clock"),
        ("due = 'today'::date", "reads the clock"),
        ("id IN/**/others", "reads another table"),
        ("EXISTS (TABLE others)", "reads another table"),
        ("random()", "gives another value each time"),
        ("1) FROM others WHERE (1", "is not one expression"),
        ("1; DROP TABLE birds", "is not one expression"),
        (" -- nothing", "is not one expression"),
        ("kind = 'select' AND \"table\" IN (1, 2) -- now()", None),
        ("CASE WHEN plan = 'today' THEN date(due) ELSE 'now' END", None),
        ("plan IN ('today', 'later')", None),
        ("position('a' IN name) + age(born, died)", None),
        ("ARRAY[1, 2] @> tags", None),
    ],
)
def test_what_an_expression_may_not_do_is_seen(sql, reason):
    assert objection(sql) == reason


@pytest.mark.parametrize(
    ("sql", "used"),
    [
        ("A + birds.b -- c", ["a", "b"]),
        ("[c d] || `b` || 'a'", ["b", "c d"]),
        ('"c d" || tags[a]', ["a", "c d"]),
        ("to_jsonb(birds) ->> 'a'", ["a", "b", "c d"]),
    ],
)
def test_the_columns_that_an_expression_reads_are_found(sql, used):
    assert columns_in(sql, "birds", ["a", "b", "c d"]) == used


def test_settings_from_before_there_were_fields_keep_their_digest(sqlite_site):
    settings = "[tables.birds]\nowner_column = 'cage.zoo'\ndeleted_when = 'gone'\nfilters = ['name']\nwatermark = {}"
    settings += "\ncolumns = 'all'\ntombstones = 'row'"

    assert Spec.of(read_config(sqlite_site.configure(settings).config), "birds").digest == "79cb3fa0db33d8cb"


def test_check_names_each_misfit_and_prints_the_indexes_that_are_missing(source, site, refusal):
    eggs = '[tables.birds.fields]\neggs = { children = "eggs.bird_id", value = "id" }\n'
    site.configure(eggs + 'keeper = "cage_id.keepr"\nnest = { sql = "nst" }')
    keeper, nest = site.run("check", code=1).stdout.splitlines()
    assert keeper.startswith("Misfit: Field 'keeper' of table 'birds'")
    assert nest.endswith("Did you mean 'nest'?")

    site.configure(eggs + 'keeper = "cage_id.keeper"')
    statements = re.findall(r"has no index\. Add one: (.*)", site.run("check").stdout)
    unindexed = [] if source.engine == "mysql" else ['"bird_id");', '"cage_id");']  # MySQL indexes each foreign key
    assert [statement.split(" (")[1] for statement in statements] == unindexed

    source.execute(*statements)
    assert "index" not in site.run("check").stdout


def test_check_names_the_table_nearest_to_a_missing_one(site, refusal):
    site.configure('[tables.hens]\nfrom = "brids"\n[tables.zoo]')
    hens, zoo = site.run("check", code=1).stdout.splitlines()
    assert "no table 'brids'. Did you mean 'birds'?" in hens
    assert zoo.endswith("no table 'zoo'. It will be served once it exists.")


@only("sqlite")
def test_a_server_that_starts_warns_of_joins_that_no_index_can_serve(source, rig, caplog):
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY)",
        "CREATE TABLE eggs (id integer PRIMARY KEY, bird text REFERENCES birds)",
    )
    rig.start('[tables.birds.fields]\neggs = { children = "eggs.bird", value = "id" }')

    assert 'Add one: CREATE INDEX "eggs_bird_index"' in caplog.text
    assert "They differ in type or collation" in caplog.text


def test_a_reference_to_part_of_a_key_takes_a_unique_index(source, rig, caplog):
    source.execute(
        "CREATE TABLE cages (door int, zoo int, keeper text, PRIMARY KEY (door, zoo))",
        "CREATE TABLE birds (door int PRIMARY KEY)",
    )
    settings = 'references = { "birds.door" = "cages.door" }\ntables.birds.fields.keeper = "door.keeper"'
    with pytest.raises(ConfigError, match="add a unique index"):
        rig.start(settings)

    source.execute("CREATE UNIQUE INDEX doors ON cages (door)")
    rig.start(settings)
    assert "index" not in caplog.text
