import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from gapless import ConfigError
from gapless.api.auth import key_set
from gapless.api.request import long_poll
from gapless.config import checks, read_config
from support.site import eventually

SECRET = "thirty-two bytes or more of shared secret"
SETTINGS = """
[auth.jwt]
{method}
audience = "mail"
issuer = "login"
owners = {{ user_id = "uid" }}
scopes = ["mail:read", "plans:read"]
[tables.mail]
owner_column = "user_id"
[tables.mail.watermark]
[tables.plans.watermark]
"""


def post_office(api, method):
    api.source.execute(
        "CREATE TABLE mail (id integer PRIMARY KEY, user_id integer)",
        "INSERT INTO mail VALUES (1, 7), (2, 8), (3, 7)",
        "CREATE TABLE plans (id integer PRIMARY KEY)",
    )
    api.serve(SETTINGS.format(method=method))


def bearer(key=SECRET, algorithm="HS256", kid=None, **claims):
    claims = {"sub": "s", "uid": 7, "aud": "mail", "iss": "login", "exp": time.time() + 600, **claims}
    present = {name: value for name, value in claims.items() if value is not None}
    return {"Authorization": f"Bearer {jwt.encode(present, key, algorithm, {'kid': kid} if kid else None)}"}


@pytest.fixture
def key_server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            server.answering.wait(60)
            public = {
                kid: jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), True) for kid, key in server.keys.items()
            }
            self.send_response(200 if public else 502)
            self.end_headers()
            keys = [{**jwk, "kid": kid} if kid else jwk for kid, jwk in public.items()]
            self.wfile.write(json.dumps({"keys": keys}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.requests, server.answering = {}, 0, threading.Event()
        server.answering.set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_token_reads_its_owners_rows_and_is_counted_by_its_subject(sqlite_api):
    api = sqlite_api
    post_office(api, f'secret = "{SECRET}"')
    first = api.get("/mail", None, bearer(), updated_after=0, limit=1)
    renewed = api.get("/mail", None, bearer(jti="2"), updated_after=0, starting_after=first.json()["next_cursor"])
    other = api.get("/mail", None, bearer(sub="t", uid="8"))
    assert [[row["id"] for row in r.json()["data"]] for r in (first, renewed, other)] == [[1], [3], [2]]
    assert [r.headers["X-RateLimit-Remaining"] for r in (first, renewed, other)] == ["2499", "2498", "2499"]


def test_a_token_fails_closed(sqlite_api):
    api = sqlite_api
    post_office(api, f'secret = "{SECRET}"')
    for claims in ({"exp": None}, {"exp": 1}, {"exp": "x"}, {"sub": None}, {"aud": None}, {"iss": "x"}, {"nbf": 2e10}):
        assert api.get("/mail", None, bearer(**claims)).status_code == 401, claims
    assert api.get("/mail", "a.b.c").status_code == 401
    for claim in (None, [], [7, None], True, "\ud800"):
        assert [api.get(path, None, bearer(uid=claim)).status_code for path in ("/mail", "/plans")] == [403, 403]


def test_signing_keys_are_cached_and_follow_a_rotation(sqlite_api, key_server):
    api = sqlite_api
    post_office(api, f'jwks_url = "http://127.0.0.1:{key_server.server_port}/jwks.json"')
    old, new = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def status(key, kid, algorithm="ES256"):
        return api.get("/mail", None, bearer(key, algorithm, kid, jti=str(time.time()))).status_code

    assert status(old, "old") == 503
    key_server.keys, key_server.requests = {"old": old}, 0
    time.sleep(1)  # the pause after a failure
    assert [status(old, "old"), status(old, "old"), status(old, None)] == [200] * 3 and key_server.requests == 1
    assert [status(new, "old"), status(SECRET, "old", "HS256"), status(new, "new")] == [401] * 3

    key_server.keys = {"new": new}

    def rotated():
        assert status(new, "new") == 200

    eventually(rotated)
    assert status(old, "old") == 401


def test_a_wait_ends_when_its_token_expires_or_its_signing_key_is_withdrawn(sqlite_api, key_server, monkeypatch):
    monkeypatch.setattr(long_poll, "PATROL", 0.05)
    monkeypatch.setattr(key_set, "_PAUSE", 0)
    api, (old, new) = sqlite_api, (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    key_server.keys = {"old": old}
    post_office(api, f'jwks_url = "http://127.0.0.1:{key_server.server_port}/jwks.json"')
    lasting = bearer(old, "ES256", "old")
    page = api.get("/mail", None, lasting, updated_after=0).json()
    idle = {"updated_after": page["watermark"], "checkpoint": page["checkpoint"], "wait": 60}

    with ThreadPoolExecutor(2) as clients:
        brief = bearer(old, "ES256", "old", exp=time.time() + 2)
        expiring, withdrawn = (clients.submit(api.get, "/mail", None, token, **idle) for token in (brief, lasting))
        assert expiring.result(30).status_code == 401 and not withdrawn.done()
        key_server.keys = {"new": new}
        monkeypatch.setattr(key_set, "_KEPT_FOR", 0)
        assert withdrawn.result(30).status_code == 401


def test_a_key_server_that_hangs_delays_neither_keys_nor_tokens_whose_key_is_cached(
    sqlite_api, key_server, monkeypatch
):
    client = jwt.PyJWKClient
    monkeypatch.setattr(jwt, "PyJWKClient", lambda url, **options: client(url, **options | {"timeout": 60}))
    monkeypatch.setattr(key_set, "_PAUSE", 0)
    api, signer = sqlite_api, ec.generate_private_key(ec.SECP256R1())
    key_server.keys = {"known": signer}
    post_office(api, f'jwks_url = "http://127.0.0.1:{key_server.server_port}/jwks.json"')
    key = api.key(raw=True)

    def status(kid):
        return api.get("/mail", None, bearer(signer, "ES256", kid)).status_code

    def fetching():
        assert key_server.requests == 2

    assert status("known") == 200
    monkeypatch.setattr(key_set, "_PAUSE", 60)  # after the next fetch
    key_server.answering.clear()
    with ThreadPoolExecutor(12) as clients:
        stuck = [clients.submit(status, "unknown")]
        eventually(fetching)
        assert status("known") == 200 and not stuck[0].done()
        stuck += [clients.submit(status, "unknown") for _ in range(11)]
        time.sleep(0.3)
        assert api.get("/mail", key).status_code == 200 and not stuck[0].done()
        key_server.keys = {}
        key_server.answering.set()
        assert [request.result() for request in stuck] == [503] * 12
    assert key_server.requests == 2


def test_a_key_set_needs_no_kid_and_follows_a_rotation_without_one(sqlite_api, key_server):
    api = sqlite_api
    old, new = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    key_server.keys = {None: old}
    post_office(api, f'jwks_url = "http://127.0.0.1:{key_server.server_port}/jwks.json"')

    def status(key, kid=None):
        return api.get("/mail", None, bearer(key, "ES256", kid)).status_code

    assert [status(old), status(old, "named only by the token"), status(new)] == [200, 200, 401]
    key_server.keys = {"other": old, None: new}

    def rotated():
        assert status(new) == 200

    eventually(rotated)


def test_a_token_from_an_issuer_whose_clock_is_ahead_works_but_never_outlives_its_expiry(sqlite_api):
    post_office(sqlite_api, f'secret = "{SECRET}"')
    now = time.time()
    tokens = [bearer(nbf=now + 20, iat=now + 20), bearer(nbf=now + 300), bearer(exp=now - 2)]
    assert [sqlite_api.get("/mail", None, token).status_code for token in tokens] == [200, 401, 401]


@pytest.mark.parametrize(
    ("url", "warned"),
    [
        ("http://login.example.com/jwks", True),
        ("https://login.example.com/jwks", False),
        ("http://localhost:9/jwks", False),
        ("http://[::1]/jwks", False),
    ],
)
def test_a_key_set_that_travels_unencrypted_is_warned_of(tmp_path, url, warned):
    (tmp_path / "gapless.toml").write_text(
        f'source = "app.db"\n[auth.jwt]\naudience = "a"\nissuer = "b"\njwks_url = "{url}"'
    )
    assert bool(list(checks.warnings(read_config(tmp_path / "gapless.toml")))) == warned


def test_a_token_gets_the_scopes_that_both_it_and_the_settings_name_and_their_rate_limit(sqlite_api):
    api = sqlite_api
    post_office(api, f'secret = "{SECRET}"\nscope_claim = "access.scope"\nrate_limit = 77')

    def status(scope):
        return api.get("/mail", None, bearer(access={"scope": scope})).status_code

    assert [status("profile mail:read"), status(["mail:read"])] == [200, 200]
    assert [status(scope) for scope in ("plans:read", "*:read", None, 7, [["mail:read"]])] == [403] * 5
    assert api.get("/mail", None, bearer()).headers["X-RateLimit-Limit"] == "77"


def test_a_claim_with_dots_in_its_name_wins_over_a_path(sqlite_api):
    api = sqlite_api
    post_office(api, f'secret = "{SECRET}"')
    api.serve(SETTINGS.format(method=f'secret = "{SECRET}"').replace('"uid"', '"app.uid"'))

    def ids(**claims):
        return [row["id"] for row in api.get("/mail", None, bearer(**claims)).json()["data"]]

    assert ids(app={"uid": 7}) == [1, 3]
    assert ids(app={"uid": 7}, **{"app.uid": 8}) == [2]
    assert api.get("/mail", None, bearer(app="uid")).status_code == 403


def test_a_key_set_needs_an_issuer(tmp_path):
    (tmp_path / "gapless.toml").write_text(
        'source = "a.db"\n[auth.jwt]\naudience = "a"\njwks_url = "https://a.example"'
    )
    with pytest.raises(ConfigError, match="Set it to the `iss`"):
        read_config(tmp_path / "gapless.toml")


def test_the_application_stands_in_for_a_missing_audience_and_the_log_says_why_a_token_was_refused(sqlite_api, caplog):
    api = sqlite_api
    post_office(api, f'secret = "{SECRET}"')
    for claims in ({"aud": ["other", "mail"]}, {"aud": None, "client_id": "mail"}, {"aud": None, "azp": "mail"}):
        assert api.get("/mail", None, bearer(**claims)).status_code == 200

    caplog.set_level("INFO", "gapless")
    for token, reason in [
        (bearer(aud="other", azp="mail"), "is ['other'], and the audience"),
        (bearer(aud=None, client_id="email"), "is ['email'], and the audience"),
        (bearer(iss="two\nlines"), "Its iss is 'two"),
        (bearer(exp=time.time() - 1), "expired"),
        (bearer(sub=None), "missing the"),
        (bearer(SECRET[::-1]), "not signed with the secret"),
    ]:
        response = api.get("/mail", None, token)
        [line] = [line for line in caplog.messages if response.headers["X-Request-Id"] in line]
        assert response.json()["error"]["message"] == "This token is invalid or has expired."
        assert reason in line and "\n" not in line and token["Authorization"][-20:] not in line


def test_the_last_keys_serve_for_a_while_when_the_key_server_is_down(sqlite_api, key_server, monkeypatch):
    monkeypatch.setattr(key_set, "_KEPT_FOR", 0)
    monkeypatch.setattr(key_set, "_PAUSE", 0)
    api, signer = sqlite_api, ec.generate_private_key(ec.SECP256R1())
    key_server.keys = {"known": signer}
    post_office(api, f'jwks_url = "http://127.0.0.1:{key_server.server_port}/jwks.json"')

    def status(kid):
        return api.get("/mail", None, bearer(signer, "ES256", kid)).status_code

    assert status("known") == 200
    key_server.keys, key_server.requests = {}, 0
    assert ([status("known") for _ in range(3)], key_server.requests) == ([200] * 3, 1)
    assert status("unknown") == 503
    monkeypatch.setattr(key_set, "_KEPT_IN_OUTAGE", 0)
    assert status("known") == 503


def test_a_token_reads_a_table_with_no_owner_only_if_that_is_shared(sqlite_api, caplog):
    api = sqlite_api
    api.source.execute("CREATE TABLE plans (id integer PRIMARY KEY)")
    settings = f'[auth.jwt]\nsecret = "{SECRET}"\naudience = "mail"\nscopes = ["plans:read"]\n'
    settings += "[tables.plans]\nwatermark = {}\n"
    refusal = api.serve(settings).get("/plans", None, bearer())
    assert refusal.status_code == 403 and "shared = true" in refusal.text and "tokens get 403" in caplog.text
    assert api.http.post("/_gapless/sync", json={"tables": {"plans": {}}}, headers=bearer()).status_code == 403
    assert api.serve(settings + "shared = true").get("/plans", None, bearer()).status_code == 200
