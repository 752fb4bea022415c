import pytest

from gapless.config import read_config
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


# For each table: the columns to publish, and those to leave out. With nothing to publish, the whole table goes.
FRAMEWORKS = {
    "auth_user": ("id username last_login", "password"),
    "django_session": ("", "session_key session_data expire_date"),
    "authtoken_token": ("", "key user_id"),
    "otp_totp_totpdevice": ("", "id key"),
    "oauth2_provider_grant": ("", "id code"),
    "socialaccount_socialapp": ("id client_id", "secret"),
    "wagtailcore_pageviewrestriction": ("id restriction_type", "password"),
    "wagtailadmin_editingsession": ("id last_seen_at", ""),
    "users": (
        "id email reset_password_sent_at otp_required_for_login_at",
        "encrypted_password password_digest reset_password_token remember_token two_factor_recovery_codes",
    ),
    "sessions": ("", "id payload"),
    "admin_sessions": ("", "id user_agent"),
    "personal_access_tokens": ("", "id token"),
    "password_resets": ("", "email token"),
    "cache": ("", "key value"),
    "wp_users": ("ID user_login", "user_pass user_activation_key"),
    "AspNetUsers": ("Id UserName", "PasswordHash SecurityStamp"),
    "Account": ("id token_type", "refreshToken id_token"),
    "invitations": ("", "token email"),
    "training_sessions": ("id secretary prompt_tokens boarding_pass shipping_code sort_key", ""),
}


def test_credentials_and_sessions_are_commented_out_and_named_unless_all_is_asked_for(site):
    for table, (public, secret) in FRAMEWORKS.items():
        columns = [f'"{column}" text' for column in f"{public} {secret}".split()]
        site.source.execute(f'CREATE TABLE "{table}" ({columns[0]} PRIMARY KEY, {", ".join(columns[1:])})')

    def published():
        return {name: table.columns for name, table in read_config(site.config).tables.items()}

    said = site.run("init", site.source.url).stderr.split()
    assert published() == {table: public.split() for table, (public, _) in FRAMEWORKS.items() if public}
    assert {"auth_user.password", "django_session"} <= set(said)
    assert "# [tables.django_session]" in site.config.read_text()

    site.config.unlink()
    assert "credentials" not in site.run("init", site.source.url, "--all").stderr
    assert published() == {table: " ".join(columns).split() for table, columns in FRAMEWORKS.items()}


def test_init_writes_the_kind_of_capture(sqlite_site):
    site = sqlite_site
    site.source.execute("CREATE TABLE birds (id integer PRIMARY KEY)")
    assert "PostgreSQL" in site.run("init", site.source.url, "--capture", "log", code=2).stderr
    site.run("init", site.source.url, "--capture", "poll")
    assert site.run("check").stdout == "The configuration fits the source.\n"  # and lacks no triggers
