"""URLs, privileges, `install --sql`, and what MySQL cannot be used for."""

import subprocess
from contextlib import closing

import pytest

from gapless.errors import ConfigError, GaplessError
from gapless.source import open_source
from support.rig import ids, only

CAGED = (
    "CREATE TABLE cages (id integer PRIMARY KEY)",
    "CREATE TABLE birds (id integer PRIMARY KEY, cage integer REFERENCES cages ON DELETE CASCADE)",
    "INSERT INTO cages VALUES (1); INSERT INTO birds VALUES (1, 1)",
)


def reach(url):
    with closing(open_source(url)) as opened:
        return opened.relations()


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("mysql://me:hunter2@127.0.0.1", "malformed"),
        ("mysql://me:hunter2#x@127.0.0.1/db", "malformed"),
        ("mysql://me:1/hunter2@127.0.0.1/db", "malformed"),
        ("mysql://me:x@hunter2@127.0.0.1/db", "malformed"),
        ("mysql://me@127.0.0.1/db?password=hunter2", "not known. Choose from: socket, ssl-mode"),
        ("mysql://me:hunter2@127.0.0.1/db?ssl-mode=yes", "Choose from: DISABLED"),
        ("mysql://me:hunter2@127.0.0.1/db?ssl-mode=PREFERRED&ssl-ca=ca.pem", "would not use"),
        ("mysql://me:hunter2@127.0.0.1/db?ssl-ca=/no/such.pem", "Cannot read a certificate"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, said):
    with pytest.raises(ConfigError, match=said) as refusal:
        reach(url)
    assert "hunter2" not in str(refusal.value)


def test_init_keeps_the_password_out_of_its_file_and_of_every_message(source, site, user):
    source.execute(*CAGED, "CREATE TABLE notes (id integer PRIMARY KEY) ENGINE = MyISAM")
    url = user("ALL ON *", login="IDENTIFIED BY 'hunter2 @é'").url

    refused = site.run("init", url.replace("@", ":hunter2@"), code=2)
    written = site.run("init", url.replace("@", ":hunter2%20%40%C3%A9@"))
    assert "hunter2" not in refused.stderr + written.stderr + site.config.read_text()
    assert "MYSQL_PWD" in written.stderr
    assert site.config.read_text().count('\npoll = "5m"') == 1

    site.env["MYSQL_PWD"] = "hunter2 @é"
    assert "fits" in site.run("check").stdout


@only("mysql")
def test_tls_is_used_and_verified_as_the_url_says(source, user, tmp_path):
    url, data = user("SELECT ON *", login="REQUIRE SSL").url, source.server.home / "data"
    other_ca = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=other", "-keyout", "key", "-out", "ca"]
    subprocess.run(["openssl", *other_ca], cwd=tmp_path, check=True, capture_output=True)

    for options in ("", "ssl-mode=REQUIRED", f"ssl-ca={data}/ca.pem"):
        assert reach(f"{url}?{options}") == {}
    for options in ("ssl-mode=DISABLED", f"ssl-ca={tmp_path}/ca", f"ssl-mode=VERIFY_IDENTITY&ssl-ca={data}/ca.pem"):
        with pytest.raises(ConfigError, match="Cannot connect"):
            reach(f"{url}?{options}")

    certified = user("SELECT ON *", login="REQUIRE X509").url
    assert reach(f"{certified}?ssl-cert={data}/client-cert.pem&ssl-key={data}/client-key.pem") == {}


@only("mariadb")
def test_a_server_without_tls_is_refused_if_the_url_requires_it(source):
    assert reach(source.server.url("mysql", "root") + f"?socket={source.server.home}/socket")
    with pytest.raises(ConfigError, match="ssl-mode"):
        reach(f"{source.url}?ssl-mode=REQUIRED")


def test_a_script_installs_capture_for_a_user_who_may_do_little_else(source, site, rig, user):
    source.execute(*CAGED)
    script = site.configure("[tables.birds.watermark]").run("install", "--sql").stdout
    assert not source.query("SHOW TRIGGERS")

    administrator = user("ALL ON *.*")
    source.server.admin(f"GRANT GRANT OPTION ON *.* TO {administrator.name}@'127.0.0.1'")
    source.server.client("mysql", source.url, user=administrator.name, script=script)
    with closing(administrator.connect()) as db:  # again, as a migration would
        for statement in script.split("//\n")[1:-1]:
            db.driver.query(statement)
    source.server.admin(f"DROP USER {administrator.name}@'127.0.0.1'")
    locked = "SHOW CREATE USER gapless_triggers@localhost"
    assert "ACCOUNT LOCK" in source.server.admin(locked)[0][0]
    ours = [name for (name,) in source.query("SHOW TABLES LIKE '_gapless%'")]
    site.source = user(
        *(f"SELECT, TRIGGER ON {table}" for table in ("birds", "cages")),
        *(f"SELECT, INSERT, UPDATE, DELETE ON {table}" for table in ours),
    )
    rig.follow()
    source.execute("DELETE FROM cages")

    changes = rig.sync()
    assert (ids(changes.deleted), changes.rescanned) == ([1], False)
    source.execute("RENAME TABLE cages TO pens", "INSERT INTO pens VALUES (2)", "DELETE FROM pens")


def test_a_user_who_can_only_read_is_told_the_ways_out_and_can_poll(source, site, rig, user):
    source.execute(*CAGED, "CREATE VIEW caged AS SELECT * FROM birds")
    site.source = user("SELECT ON *")
    with pytest.raises(GaplessError, match=r"may not make them.*install --sql.*poll"):
        rig.follow()

    rig.follow('[tables.birds]\npoll = "1h"\n[tables.caged]\npoll = "1h"')
    assert rig.rows() == rig.rows("caged") == [(1, 1)]


@only("mysql")
def test_with_the_binary_log_on_a_plain_owner_is_told_the_setting(source, rig):
    source.execute(*CAGED)
    source.server.admin("SET GLOBAL log_bin_trust_function_creators = 0")
    try:
        with pytest.raises(GaplessError, match=r"log_bin_trust_function_creators.*install --sql.*poll"):
            rig.follow()
    finally:
        source.server.admin("SET GLOBAL log_bin_trust_function_creators = 1")


def test_a_table_that_is_not_innodb_needs_poll(source, rig):
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY) ENGINE = MyISAM", "INSERT INTO birds VALUES (1)")
    with pytest.raises(ConfigError, match=r"its engine is MyISAM.*poll"):
        rig.start()

    assert rig.follow('[tables.birds]\npoll = "1h"').rows() == [(1,)]


def test_an_expression_that_could_change_with_no_write_is_refused(source, rig):
    source.execute(*CAGED, "CREATE FUNCTION flock() RETURNS int READS SQL DATA RETURN (SELECT count(*) FROM birds)")
    unsteady = ["rand()", "utc_date", "unix_timestamp()", "flock()"]
    with pytest.raises(ConfigError) as refusal:
        rig.start("[tables.birds.fields]\n" + "".join(f"f{n}.sql = '{sql}'\n" for n, sql in enumerate(unsteady)))

    assert len(str(refusal.value).splitlines()) == len(unsteady)


@only("mariadb")
def test_mysql_takes_no_files_and_is_no_destination(site):
    (site.folder / "birds.csv").write_text("id\n1\n")
    site.configure("[tables.birds]")

    assert "only into a SQLite or PostgreSQL source" in site.run("load", "birds.csv", "birds", code=2).stderr
    assert "cannot be a destination" in site.run("mirror", site.url, site.source.url, key="key", code=2).stderr


def test_the_script_takes_odd_names_whatever_the_clients_character_set(source, rig):
    source.execute("""CREATE TABLE birds ("clé""; */ `x' //%s" integer PRIMARY KEY)""")
    script = rig.follow().sequencer.site.source.install_script([rig.state().spec], None)
    source.server.client("mysql", source.url, "--default-character-set=latin1", user="root", script=script)
    rig.sync()
    source.execute("INSERT INTO birds VALUES (1)")

    assert not rig.sync().rescanned
    assert rig.rows() == [(1,)]


@only("mariadb")
def test_the_store_can_be_in_postgres_and_the_connections_capped(source, site, rig, make_database):
    source.execute(*CAGED)
    site.store = make_database("postgres").url
    rig.follow("max_connections = 9\n[tables.birds.watermark]")
    source.execute("DELETE FROM cages")

    assert ids(rig.sync().deleted) == [1]
