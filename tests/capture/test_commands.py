"""`rescan`, `expire`, `uninstall` and `serve --take-over`."""

import shutil
import subprocess

import pytest

from gapless.errors import ConfigError
from support.rig import ids, only


@pytest.fixture
def schema(source, request):
    def dump():
        if source.engine == "sqlite":
            return source.query("SELECT type, name, sql FROM sqlite_schema ORDER BY name")
        if source.engine == "mysql":
            return source.server.client("mysqldump", source.url, "--no-data", "--skip-comments", user="root")
        command = [request.getfixturevalue("cluster").tools / "pg_dump", "--schema-only", source.url]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
        return [line for line in lines if not line.startswith("\\")]  # psql's \restrict has a random key

    return dump


def test_uninstall_leaves_the_schema_as_it_was_found(source, site, rig, schema):
    source.execute(
        "CREATE TABLE cages (id integer PRIMARY KEY, zoo int)",
        "CREATE TABLE birds (id integer PRIMARY KEY, cage int REFERENCES cages)",
    )
    found = schema()
    settings = '[tables.birds]\nowner_column = "cage.zoo"\n[tables.birds.watermark]'
    rig.follow(settings).stop()
    assert schema() != found

    site.run("uninstall")
    assert schema() == found

    source.execute("INSERT INTO birds VALUES (1, NULL)")
    changes = rig.start(settings).sync()
    assert (ids(changes.put), changes.expired) == ([1], False)


def test_a_table_that_is_no_longer_watched_loses_its_triggers(source, rig, schema):
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", "CREATE TABLE cages (id integer PRIMARY KEY)")
    found = schema()
    rig.follow("[tables.birds]")
    one = schema()

    rig.follow("[tables.birds]\n[tables.cages]").follow("[tables.birds]")
    assert schema() == one
    rig.follow('[tables.birds]\npoll = "1h"')
    assert schema() == found


@only("sqlite")
def test_rescan_mends_each_table_that_it_can_and_names_the_others(source, site, birds):
    birds.start("[tables.absent]\n[tables.birds.watermark]")
    source.execute("DELETE FROM birds WHERE id = 1")
    result = site.run("rescan", code=3)

    assert result.stdout == "birds: 2 rows, 1 changes\n"
    assert "no table 'absent'" in result.stderr
    assert "Did you mean 'birds'?" in site.run("rescan", "bird", code=2).stderr


@only("sqlite")
def test_expire_after_restoring_the_store_makes_clients_start_again(source, site, birds, tmp_path):
    birds.stop()
    shutil.copytree(tmp_path / "gapless-store", tmp_path / "backup")
    source.execute("INSERT INTO birds VALUES (4, 'swift')")
    birds.follow().stop()
    source.execute("DELETE FROM birds WHERE id = 4")
    shutil.copytree(tmp_path / "backup", tmp_path / "gapless-store", dirs_exist_ok=True)

    assert site.run("expire").stdout == "birds: expired\n"
    changes = birds.start().sync()
    assert (changes.expired, ids(changes.put)) == (True, [1, 2, 3])


@only("postgres")
def test_a_second_store_is_refused_unless_it_takes_over_and_then_the_first_stops(source, site, birds):
    site.store = "second-store"
    site.configure("[tables.birds.watermark]")
    assert "--take-over" in site.run("serve", "--port", site.port, code=2).stderr

    site.start("--take-over", lifetime=60).kill()
    source.execute("DELETE FROM birds WHERE id = 1")
    with pytest.raises(ConfigError, match="Another Gapless store"):
        birds.sync()

    site.store = "gapless-store"
    changes = birds.start(take_over=True).sync()
    assert (ids(changes.deleted), changes.expired) == ([1], False)
