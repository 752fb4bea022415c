"""A SQLite application may have modules, collations and functions that Gapless lacks."""

from contextlib import closing

import apsw
import pytest

from gapless.errors import ConfigError, GaplessError
from gapless.source.sqlite.capture import queue_name
from support.rig import ids, only

pytestmark = only("sqlite")


class Vectors:
    """A module that keeps its data in a table of its own, as sqlite-vec does."""

    def Create(self, db, module, schema, name):
        db.execute(f"CREATE TABLE {name}_chunks (id integer PRIMARY KEY, vectors blob)")
        return self.Connect()

    def Connect(self, *args):
        return "CREATE TABLE x (embedding)", self

    def ShadowName(self, suffix):
        return suffix == "chunks"

    def Disconnect(self):
        pass


def application(source):
    """A connection with all that the application registers, in defensive mode, as Node's drivers make them."""
    db = source.connect()
    db.create_module("vectors", Vectors(), iVersion=3)
    db.create_collation("backwards", lambda a, b: (a.lower() < b.lower()) - (a.lower() > b.lower()))
    db.create_scalar_function("shout", str.upper, 1, deterministic=True)
    db.config(apsw.SQLITE_DBCONFIG_DEFENSIVE, 1)
    return closing(db)


def run(source, sql):
    with application(source) as db:
        return db.execute(sql).fetchall()


def test_shadow_tables_are_neither_listed_nor_watched(source, rig):
    run(source, "CREATE VIRTUAL TABLE Docs USING vectors; CREATE VIRTUAL TABLE notes USING fts5 (body)")
    run(source, "CREATE TABLE notes_tags (id integer PRIMARY KEY); CREATE TABLE docsify (id integer PRIMARY KEY)")

    rig.follow("[tables.notes_tags.watermark]")
    assert list(rig.sequencer.site.source.relations()) == ["docsify", "notes", "notes_tags"]
    for shadow in ("docs_chunks", "notes_data"):
        with pytest.raises(ConfigError, match=r"the virtual table '(Docs|notes)'.*poll"):
            rig.start(f"[tables.{shadow}]")
    rig.follow('[tables.docs_chunks]\npoll = "5m"')

    assert run(source, "SELECT count(*) FROM docsify") == [(0,)]


def test_a_trigger_that_is_already_on_a_shadow_table_is_removed_at_the_start(source, rig):
    source.execute("CREATE TABLE docs_chunks (id integer PRIMARY KEY)")
    rig.follow("[tables.docs_chunks]").stop()
    source.execute(
        "PRAGMA writable_schema = ON",
        "INSERT INTO sqlite_schema VALUES ('table', 'docs', 'docs', 0, 'CREATE VIRTUAL TABLE docs USING vectors')",
    )
    triggers = f"SELECT count(*) FROM sqlite_schema WHERE name GLOB '{queue_name('docs_chunks')}_0_*'"
    assert source.query(triggers) == [(3,)]

    rig.start("[tables.docs_chunks]")

    assert run(source, triggers) == [(0,)]


@pytest.mark.parametrize(
    "schema",
    [
        "(id text PRIMARY KEY, name text COLLATE backwards UNIQUE, gone)",
        "(id text COLLATE backwards PRIMARY KEY, name text, gone)",
        "(id text COLLATE backwards PRIMARY KEY, name text, gone) WITHOUT ROWID",
        "(id text COLLATE backwards, name text, gone, PRIMARY KEY (name, id))",
        "(id text, name text, gone, PRIMARY KEY (id COLLATE backwards))",
    ],
)
def test_a_table_with_the_applications_own_collation_is_served(source, rig, schema):
    run(source, f"CREATE TABLE birds {schema}")
    run(source, "INSERT INTO birds VALUES ('a', 'wren', 0), ('b', 'rook', 0), ('c', 'kite', 0), ('d', 'tern', 0)")
    rig.follow('[tables.birds]\ndeleted_when = "gone = 1"\n[tables.birds.watermark]')

    run(source, "UPDATE birds SET gone = 2 WHERE id = 'a'; DELETE FROM birds WHERE id = 'd'")
    changes = rig.sync()

    assert (ids(changes.put), ids(changes.deleted), changes.rescanned) == (["a"], ["d"], False)


def test_a_write_to_an_index_in_that_collation_is_refused_and_leaves_it_sound(source, rig):
    run(source, "CREATE TABLE birds (id integer PRIMARY KEY, name text COLLATE backwards UNIQUE, note text)")
    run(source, "INSERT INTO birds (name) VALUES ('wren'), ('rook'), ('kite')")
    update, spec = rig.follow().sequencer.site.source.update, rig.state().spec

    update(spec, [1], None, {"note": "small"})
    with pytest.raises(GaplessError, match="collation 'backwards'"):
        update(spec, [1], None, {"name": "auk"})

    assert run(source, "SELECT * FROM birds WHERE id = 1; PRAGMA integrity_check") == [(1, "wren", "small"), ("ok",)]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("deleted_when = \"name = 'wren'\"", "collation 'backwards', which only the application has"),
        ("", r"shout\(\)\. Only the application has that"),
    ],
)
def test_what_cannot_be_read_without_the_applications_code_names_it(source, rig, settings, cause):
    run(source, "CREATE TABLE birds (id integer PRIMARY KEY, name text COLLATE backwards)")
    run(source, "INSERT INTO birds VALUES (1, 'rook')")
    if not settings:
        run(source, "ALTER TABLE birds ADD COLUMN loud AS (shout(name))")

    with pytest.raises(GaplessError, match=cause):
        rig.follow(f"[tables.birds]\n{settings}")
