import pytest

from gapless import ConfigError
from gapless.config import read_config
from gapless.config.reading import parse_config
from gapless.config.shared import Shared, adopt


@pytest.fixture
def read(tmp_path):
    def read_(text, encoding="utf-8"):
        (tmp_path / "gapless.toml").write_bytes(f'source = "app.db"\n{text}'.encode(encoding))
        return read_config(tmp_path / "gapless.toml")

    return read_


def test_defaults_follow_the_api_name_and_paths_follow_the_file(read, tmp_path, monkeypatch):
    monkeypatch.setenv("SHELF", "books")
    config = read('[tables.a]\r\napi_name = "${SHELF}"\r\n[tables.a.watermark]\r\n[tables.a.position]', "utf-8-sig")
    table = config.tables["a"]
    assert (config.source, config.store) == (str(tmp_path / "app.db"), str(tmp_path / "gapless-store"))
    assert (table.watermark.path, table.position.path, table.position.object) == ("/books", "/v1/me/books", "books")
    assert (config.snapshot_ttl, table.retention) == (3600, 45 * 86400)


@pytest.mark.parametrize(
    ("written", "title"),
    [
        ("${GIVEN:-other}", "a ${B}"),
        ("${UNSET:-Shop: v1} ${EMPTY:-2}${UNSET:-}", "Shop: v1 2"),
        ("${UNSET:-${EMPTY:-<}${GIVEN}>}", "<a ${B}>"),
        ("$${GIVEN:-x} $5 ${", "${GIVEN:-x} $5 ${"),
        ("${UNSET:-007}", "007"),
    ],
)
def test_a_default_stands_in_for_a_variable_that_is_unset_or_empty(read, monkeypatch, written, title):
    monkeypatch.setenv("GIVEN", "a ${B}")
    monkeypatch.setenv("EMPTY", "")
    assert read(f'[api]\ntitle = "{written}"').api.title == title


def test_variables_give_numbers_booleans_and_the_file_itself(read, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "False")
    read('max_connections = "${UNSET:-12}"\nwebhooks.allow_private = "${PRIVATE}"\ntables.a.shared = "${UNSET:-true}"')
    monkeypatch.setenv("GAPLESS_CONFIG", str(tmp_path / "gapless.toml"))
    config = read_config()
    assert (config.max_connections, config.webhooks.allow_private, config.tables["a"].shared) == (12, False, True)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('store = "${UNSET-hunter2}"', "${NAME:-default}"),
        ('store = "${UNSET:-hunter2"', "${NAME:-default}"),
        ('store = "' + "${A:-" * 50_000 + '"', "${NAME:-default}"),
        ('max_connections = "${UNSET:-hunter2}"', "whole number"),
        ('[tables.a]\ncomplete_since = "2026-01-01T00:00:00Z"', "no watermark or position feed"),
        ('[tables.a]\ncomplete_since = "2026-01-01T00:00:00"', "Write a time and its zone"),
        ("[tables.a]\ncomplete_since = 2026-01-01", "Write a time and its zone"),
        ('key_prefix = "a.b."', "key_prefix"),
        ('max_connections = "${UNSET:-0}"', ">= 1"),
        ('[tables.a]\nshared = "${UNSET:-no}"', "true or false"),
        ('snapshot_tll = "1h"', "Did you mean 'snapshot_ttl'"),
        ("[tables.a.watermark]\nWritable = []", "Did you mean 'writable'"),
        ("[tables.billing.invoices]", '[tables."billing.invoices"]'),
        ("snapshot_ttl = 60", "duration"),
        ('[tables.a]\npoll = "0s"', "[tables.a]"),
        ('[tables.a]\nfilters = "x"', "`filters`"),
        ('store = "${NOT_SET_ANYWHERE}"', "Export NOT_SET_ANYWHERE"),
        ('store = "mysql://me:hunter2@db"', "but not the store"),
        ("[tables\n", "line 2"),
        ("x = " + "[" * 5000, "Cannot read"),
        ('cors_origins = ["https://a.example/"]', "not an origin"),
        ('[auth.jwt]\nsecret = "hunter2"', "audience"),
        ('[auth.jwt]\nsecret = "hunter2"\naudience = "a"', "32 bytes"),
        ('[auth.jwt]\naudience = "a"', "either `secret` or `jwks_url`"),
        ('[auth.jwt]\naudience = "a"\njwks_url = "https://[login"', "not an https:// URL"),
        ('[auth.jwt]\naudience = "a"\njwks_url = "https://a.example/?token=hunter2 x"', "not an https:// URL"),
        ('[auth.jwt]\naudience = "a"\njwks_url = "https://me:hunter2@a.example"', "a user or a password"),
        ('[auth.jwt]\naudience = "a"\nsecret = "thirty-two bytes or more of secret"\nscopes = ["mail"]', "NAME:read"),
        ('store = "~no-such-user/store"', "home folder"),
        ('[tables.a]\ncategory = "raw"', "reserved"),
        ('[tables.a]\ncolumns = ["x"]\nhidden = ["y"]', "both `columns` and `hidden`"),
        ('[tables.a]\nshared = true\nowner_column = "x"', "`shared`"),
        ('[tables.a]\nhidden = ["x"]\nfilters = ["x"]', "does not publish"),
        ('[tables.a]\nfilters = ["limit"]', "rename"),
        ('[tables.a]\nowner_column = "x.y"\n[tables.a.watermark]\nwritable = ["x"]', "cannot be writable"),
        ('[tables.a]\n[tables.b]\napi_name = "a"', "both have the api_name"),
        ('[tables.a.watermark]\n[tables.b.position]\nname = "a"', "both have the name"),
        ('[tables.a.watermark]\npath = "a"', "malformed"),
        ('[tables.a.watermark]\npath = "/v1/changes"', "claimed by both"),
        ('[tables.a.watermark]\npath = "/_gapless/a"', "is below"),
        ('[tables.a.watermark]\n[tables.b.watermark]\npath = "/a/b"', "is below"),
        ('[tables.a.position]\nlist_name = "changes"', "claimed by both"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_setting_is_refused_with_the_way_out(read, text, said):
    with pytest.raises(ConfigError) as refusal:
        read(text)
    assert said in str(refusal.value) and "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("query", "is_shared"), [("", True), ("?token=hunter2", False)])
def test_a_query_in_jwks_url_stays_with_the_server_that_was_given_it(tmp_path, query, is_shared):
    def config(url):
        jwt = {"audience": "a", "issuer": "b", "jwks_url": url}
        return parse_config({"source": "app.db", "auth": {"jwt": jwt}}, tmp_path / "gapless.toml")

    url = f"https://a.example/keys{query}"
    shared = Shared.of(config(url))
    assert "hunter2" not in str(shared.document)
    same, other = (adopt(config(own), shared, shared.digest) for own in (url, "https://b.example/keys?token=x"))
    assert (same.config.auth.jwt.jwks_url, same.lacks_secret) == (url, False)
    assert (other.config.auth.jwt.jwks_url == url, other.lacks_secret) == (is_shared, not is_shared)
