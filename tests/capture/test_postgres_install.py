"""The manual's advice for production: a migration installs capture, and the server's role may only read."""

import re
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from support.rig import ids, only
from support.site import eventually, kill

pytestmark = only("postgres")

MANUAL = (Path(__file__).parents[2] / "docs/migrations.md").read_text()

# The key's name has what Django and SQLAlchemy would take for a parameter.
TABLES = """
    CREATE TABLE cages (id int PRIMARY KEY, zoo text, code text);
    CREATE TABLE birds ("ring :no %s" int PRIMARY KEY, name text, cage int REFERENCES cages, pin text);
    CREATE TABLE users (password text);
    INSERT INTO cages VALUES (1, 'north', 'secret'); INSERT INTO birds VALUES (1, 'wren', 1, 'secret')
"""
SETTINGS = """
[tables.birds]
columns = ["ring :no %s", "name"]
owner_column = "cage.zoo"
[tables.birds.watermark]
writable = ["name"]
"""

DJANGO = """
import sys
from urllib.parse import urlsplit
import django
from django.conf import settings
from django.core.management import call_command

url = urlsplit(sys.argv[1])
database = {"NAME": url.path[1:], "USER": url.username, "HOST": url.hostname, "PORT": url.port}
database["ENGINE"] = "django.db.backends.postgresql"
settings.configure(DATABASES={"default": database}, INSTALLED_APPS=["shop"])
django.setup()
call_command("migrate", "shop", {"up": "0002", "down": "0001"}[sys.argv[2]], verbosity=0)
"""
ALEMBIC = """
import sys
from alembic import command
from alembic.config import Config

config = Config(attributes={"url": sys.argv[1].replace("postgresql:", "postgresql+psycopg:")})
config.set_main_option("script_location", "alembic")
command.upgrade(config, "head") if sys.argv[2] == "up" else command.downgrade(config, "0001")
"""
ALEMBIC_ENV = """
import sqlalchemy
from alembic import context

with sqlalchemy.create_engine(context.config.attributes["url"]).connect() as db:
    context.configure(connection=db)
    with context.begin_transaction():
        context.run_migrations()
"""
PROJECT = {
    "shop/migrations/__init__.py": "",
    "shop/migrations/0001_initial.py": "from django.db.migrations import Migration",
    "alembic/env.py": ALEMBIC_ENV,
    "alembic/versions/0001_initial.py": "revision, down_revision = '0001', None\ndef upgrade(): pass",
}


@pytest.fixture
def feeds(source, role):
    """The source as the server's role sees it. It has been granted nothing."""
    source.execute(TABLES)
    made = role()
    made.role = made.query("SELECT current_user")[0][0]
    return made


def write_project(folder, migration, script):
    """A project whose second migration is the one that the manual shows under this name."""
    [shown] = re.findall(rf"```python\n(# {migration}\n.*?)```", MANUAL, re.DOTALL)
    for name, text in {**PROJECT, migration: shown, migration.replace(".py", ".sql"): script}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("tool", "migration"),
    [(DJANGO, "shop/migrations/0002_gapless.py"), (ALEMBIC, "alembic/versions/0002_gapless.py")],
    ids=["django", "alembic"],
)
def test_a_migration_installs_capture_for_a_role_that_reads_only_what_is_published(
    source, site, rig, feeds, tool, migration
):
    def migrate(direction):
        subprocess.run([sys.executable, "-c", tool, source.url, direction], cwd=site.folder, check=True, timeout=100)

    script = site.configure(SETTINGS).run("install", "--sql", "--role", feeds.role).stdout
    write_project(site.folder, migration, script)
    assert not source.query("SELECT FROM pg_namespace WHERE nspname = 'gapless'")
    migrate("up")

    site.source = feeds
    assert rig.follow(SETTINGS).rows(owner=b"north") == [(1, "wren")]
    source.execute("UPDATE cages SET zoo = 'south'", "INSERT INTO birds VALUES (2, 'rook', 1)")
    assert not rig.sync().rescanned
    assert rig.rows(owner=b"south") == [(1, "wren"), (2, "rook")]
    assert rig.with_work() == set()
    for forbidden in ("SELECT pin FROM birds", "SELECT code FROM cages", "TABLE users", "DELETE FROM birds"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            feeds.execute(forbidden)

    migrate("down")
    assert not source.query("SELECT FROM pg_trigger WHERE NOT tgisinternal")


def test_a_role_is_granted_what_fields_read_and_no_more(source, site, rig, feeds):
    settings = """
        [tables.cages]
        columns = ["id"]
        fields.names = { children = "birds.cage", value = "name" }
        fields.letters = { children = "birds.cage", sql = "sum(length(name))" }"""
    site.configure(settings).run("install", "--role", feeds.role)
    site.source = feeds
    rig.follow(settings)
    source.execute("INSERT INTO birds VALUES (2, 'rook', 1)")

    assert rig.sync("cages").put == [{"id": 1, "names": ["rook", "wren"], "letters": 8}]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        feeds.execute("SELECT pin FROM birds")


def test_a_role_that_may_not_install_is_told_the_remedy_and_goes_on_after_it(source, site, feeds):
    def install():
        site.run("install", "--role", feeds.role, "--config", owners_config)

    def page():
        return site.get("/birds", key).json().get("data")

    owners_config = site.configure(SETTINGS).config.rename(site.folder / "owner.toml")
    install()
    site.source = feeds
    key = site.configure(SETTINGS).start().key("--type", "raw", "--scope", "birds:write", "--scope", "birds:read")
    assert site.http.patch("/birds/1", json={"name": "rook"}, headers={"X-API-Key": key}).status_code == 200
    assert [row["name"] for row in page()] == ["rook"]

    source.execute("ALTER TABLE birds DISABLE TRIGGER USER; DELETE FROM birds")
    assert "triggers on 'birds' are missing or out of date" in site.run("check").stdout
    assert "fits" not in site.run("check", "--strict", code=1).stdout

    def told():
        page()
        assert "gapless install" in site.log.read_text()

    def caught_up():
        assert page() == []

    eventually(told)
    install()
    eventually(caught_up)


def test_no_install_changes_no_schema_though_its_role_could(source, site, birds):
    birds.stop()
    source.execute("CREATE TABLE cages (id int PRIMARY KEY)")
    triggers = source.query("SELECT oid FROM pg_trigger ORDER BY oid")
    with site.log.open("w") as log:
        site.configure("[tables.cages]")
        server = site.spawn("serve", "--no-install", "--port", site.port, stdout=log, stderr=log)

    def told():
        assert "gapless install" in site.log.read_text()

    try:
        eventually(told)
    finally:
        kill(server)
    assert source.query("SELECT oid FROM pg_trigger ORDER BY oid") == triggers


def test_check_lists_every_misfit_and_makes_neither_a_store_nor_a_queue(source, site):
    source.execute(TABLES, "CREATE VIEW seen AS TABLE cages")
    site.configure('[tables.birds]\ncolumns = ["colour"]\n[tables.gone]\n[tables.seen]\n[tables.cages]')
    misfits = [line for line in site.run("check", code=1).stdout.splitlines() if line.startswith("Misfit")]

    assert [word in line for word, line in zip(("colour", "gone", "view"), misfits, strict=True)] == [True] * 3
    assert not source.query("SELECT FROM pg_namespace WHERE nspname = 'gapless'")
    assert not (site.folder / site.store).exists()


def test_installing_again_rescans_nothing_and_unpublishes_the_queue(source, birds, as_superuser):
    birds.site.run("install")
    assert birds.with_work() == set()

    as_superuser("CREATE PUBLICATION everything FOR ALL TABLES")
    birds.site.run("install")
    source.execute("DELETE FROM birds WHERE id = 1")
    assert source.query("SELECT tablename FROM pg_publication_tables") == [("birds",)]
    assert ids(birds.sync().deleted) == [1]


@pytest.mark.parametrize("how", ["command", "script"])
def test_a_table_that_is_no_longer_published_stops_filling_the_queue(source, birds, how):
    source.execute("CREATE TABLE cages (id int PRIMARY KEY)")
    birds.follow("[tables.birds.watermark]\n[tables.cages]").stop()
    source.execute("INSERT INTO cages VALUES (1)", "DELETE FROM birds WHERE id = 1")
    site = birds.site.configure("[tables.birds.watermark]")
    if how == "script":
        source.execute(*[site.run("install", "--sql").stdout] * 2)
    else:
        site.run("install")
    source.execute("INSERT INTO cages VALUES (2)")

    assert source.query("SELECT name FROM gapless.queue_entries") == [("birds",)]
    changes = birds.start().sync()
    assert (changes.put, ids(changes.deleted), changes.expired) == ([], [1], False)
