import pytest

from support.database import Database


def test_what_init_writes_starts_as_it_is_and_mirrors_every_table(site, tmp_path):
    site.source.execute(
        "CREATE TABLE posts (id integer PRIMARY KEY, updated_at text, deleted integer, changed_at text)",
        "INSERT INTO posts VALUES (1, 'then', 0, 'now')",
        'CREATE TABLE "odd/{name} ""x""" ("a b" text, "é%s" integer, PRIMARY KEY ("a b", "é%s"))',
        """INSERT INTO "odd/{name} ""x\"\"" VALUES ('k', 2)""",
        "CREATE TABLE v1 (id integer PRIMARY KEY)",
        'CREATE TABLE tables ("price in ${EUR}" text)',
        "CREATE VIEW recent AS SELECT id FROM posts",
    )
    catalog = "sqlite_master" if site.source.engine == "sqlite" else "pg_class"
    objects = site.source.query(f"SELECT count(*) FROM {catalog}")
    site.run("init", site.source.url)
    assert site.source.query(f"SELECT count(*) FROM {catalog}") == objects
    assert "exists already" in site.run("init", site.source.url, code=2).stderr

    site.run("mirror", site.start().url, "copy.db", key=site.key("--type", "raw"))
    copy = Database(tmp_path / "copy.db")
    assert copy.query("SELECT id, updated_at, is_deleted, changed_at FROM posts") == [(1, "then", 0, "now")]
    assert copy.query('SELECT * FROM "odd/{name} ""x"""') == [("k", 2)]
    assert [copy.query(f"SELECT * FROM {table}") for table in ("recent", "v1", "tables")] == [[(1,)], [], []]


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_no_password_reaches_the_file_or_a_message(site):
    url = site.source.url.replace("app@", "app:hunter2@")
    assert "PGPASSWORD" in site.run("init", f"{url}?password=hunter2&sslmode=disable").stderr
    assert f'source = "{site.source.url}?sslmode=disable"' in site.config.read_text()
    assert "hunter2" not in site.config.read_text()
    for password in ("hun#ter", "hun?ter", "hun[ter"):
        site.config.unlink()
        assert "PGPASSWORD" in site.run("init", url.replace("hunter2", password)).stderr
        assert f'source = "{site.source.url}"' in site.config.read_text()
    for bad in (f"{url}x", url.replace("app:", "nobody:"), url.replace("hunter2", "hunter2%zz")):
        assert "hunter2" not in site.run("init", bad, "--config", "other.toml", code=2).stderr


def test_a_wrong_path_is_named_and_creates_nothing(sqlite_site, tmp_path):
    assert "no SQLite database" in sqlite_site.run("init", "typo.db", code=2).stderr
    (tmp_path / "notes.txt").write_text("not a database, but long enough to be looked at " * 10)
    assert "not a database" in sqlite_site.run("init", "notes.txt", code=3).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
