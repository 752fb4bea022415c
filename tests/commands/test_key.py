import hashlib
import json
import re
import time
from subprocess import PIPE

import pytest

import gapless


def test_a_key_from_creation_to_deletion(sqlite_site, tmp_path):
    site = sqlite_site
    site.source.execute("CREATE TABLE t (id integer PRIMARY KEY)")
    site.configure("[tables.t.watermark]").start()
    created = site.run("key", "create", "acme\x1b[2J", "--expires", "2999-01-31")
    secret, name = created.stdout.removesuffix("\n"), "acme\x1b[2J"
    assert re.fullmatch(r"gl_[\w-]{43}", secret) and "can read nothing" in created.stderr
    assert not any(secret.encode() in file.read_bytes() for file in (tmp_path / "gapless-store").iterdir())

    def answers(status):
        time.sleep(0.6)  # until no worker trusts what it read before
        assert site.get("/t", secret).status_code == status

    answers(403)
    [logged] = site.run("key", "update", name, "--scope", "t:read", "--rate-limit", "999").stderr.splitlines()
    assert "rate_limit=999" in logged and "by the system user" in logged
    answers(200)
    site.run("key", "disable", name)
    answers(401)
    listed = site.run("key", "list").stdout.splitlines()[1].split()
    assert listed == ["acme\\x1b[2J", "transformed", "disabled", "-", "t:read", "999", "2999-01-31T00:00:00Z"]
    site.run("key", "enable", name)
    answers(200)
    site.run("key", "delete", name)
    answers(401)


def test_bad_arguments_make_no_key(sqlite_site):
    site = sqlite_site.configure("[tables.orders]")
    site.key(name="acme")
    for args, said in [
        (("create", "acme"), "already"),
        (("create", "b", "--table", "order"), "Did you mean 'orders'"),
        (("create", "b", "--scope", "orders"), "NAME:read"),
        (("create", "b", "--owner", "7"), "COLUMN=VALUE"),
        (("create", "b", "--type", "raw", "--owner", "a=7"), "raw key"),
        (("create", "b", "--expires", "soon"), "--expires"),
        (("create", "b", "--rate-limit", "0"), "--rate-limit"),
        (("create", "caf\udce9"), "not UTF-8"),
        (("create", "b", "--type", "admin", "--scope", "orders:read"), "admin key"),
        (("rotate", "acme", "--grace", "soon"), "--grace"),
        (("webhook", "acme"), "--remove"),
        (("webhook", "acme", "http://127.0.0.1/hook"), "allow_private"),
        (("disable", "acmee"), "Did you mean 'acme'"),
    ]:
        assert said in site.run("key", *args, code=2).stderr
    assert len(site.run("key", "list").stdout.splitlines()) == 2


def test_a_grant_that_opens_nothing_and_an_expiry_in_the_past_are_warned_of(sqlite_site):
    site = sqlite_site.configure('[tables.orders]\ncategory = "sales"\n[tables.orders.watermark]')
    warned = site.run("key", "create", "a", "--scope", "orders:read", "--scope", "order:write", "--category", "sale")
    assert "Did you mean 'orders:write'" in warned.stderr and "Did you mean 'sales'" in warned.stderr
    assert "has expired" in site.run("key", "create", "b", "--type", "raw", "--expires", "2020-01-01").stderr


def test_rotate_and_webhook_print_only_their_secret_and_the_list_has_neither(sqlite_site):
    site = sqlite_site.configure("[webhooks]\nallow_private = true")
    site.key("--owner", "org=7", "--owner", "org=8", name="acme")
    site.key("--type", "admin", name="dashboard")

    secret = site.run("key", "rotate", "acme", "--grace", "1h").stdout
    signing = site.run("key", "webhook", "acme", site.url).stdout
    listed = site.run("key", "list", "--json", "--owner", "org=8").stdout

    assert re.fullmatch(r"gl_\S+\n", secret) and re.fullmatch(r"whsec_\S+\n", signing)
    assert secret.strip() not in listed and signing.strip() not in listed
    [acme] = json.loads(listed)
    assert (acme["owners"], acme["webhook"]) == ({"org": ["7", "8"]}, site.url)
    assert site.run("key", "webhook", "acme", "--remove").stdout == ""


def test_another_apis_keys_are_imported_and_new_ones_take_the_prefix(sqlite_site):
    site = sqlite_site
    site.source.execute("CREATE TABLE t (id integer PRIMARY KEY)")
    jwt = 'auth.jwt = { secret = "a secret that is long enough for HS256", audience = "app" }'
    keys = gapless.Keys(site.configure(f'key_prefix = "acme_"\n{jwt}\n[tables.t.watermark]').start().config)
    piped, hashed, short = "looks.like.a-token-0123456789", "acme_live_0123456789", "acme_0123"

    def sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    command = ["key", "create", "piped", "--type", "raw", "--secret-stdin"]
    assert site.spawn(*command, stdin=PIPE, stdout=PIPE).communicate(f"{piped}\r\n", timeout=60)[0] == ""
    assert site.key("--type", "raw", "--sha256", sha256(hashed).upper(), name="hashed") == ""
    keys.create("short", type="raw", sha256=sha256(short))
    made = [keys.create("new", type="raw"), keys.rotate("hashed", grace="1h")]

    assert all(secret.startswith("acme_") for secret in made)
    assert [site.get("/t", secret).status_code for secret in (piped, hashed, *made, short)] == [200] * 4 + [401]
    for given, said in [
        ({"secret": piped}, "of the key 'piped' already"),
        ({"secret": hashed}, "of the key 'hashed' already"),
        ({"secret": short}, "20 to"),
        ({"secret": f"{hashed}\n{hashed}"}, "one line"),
        ({"sha256": hashed}, "64 hexadecimal"),
        ({"sha256": sha256("")}, "empty"),
        ({"secret": hashed, "sha256": sha256(hashed)}, "not both"),
    ]:
        with pytest.raises(gapless.ConfigError, match=said) as refusal:
            keys.create("other", **given)
        assert "0123" not in str(refusal.value)
