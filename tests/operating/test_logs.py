import logging
import re
import time
from contextlib import closing, suppress

import httpx2
import pytest

import gapless
from support.hosted import Host
from support.site import eventually


@pytest.fixture
def site(sqlite_site):
    sqlite_site.source.execute("CREATE TABLE birds (id int PRIMARY KEY, name text)", "INSERT INTO birds VALUES (1, '')")
    return sqlite_site.configure('[tables.birds.watermark]\nwritable = ["name"]')


def test_refusals_and_writes_get_one_line_each_with_their_id_and_no_secret(site):
    key = site.key("--scope", "birds:read", "--scope", "birds:write", name="a\nb")
    site.start()

    poll = site.get("/birds", key, updated_after=0)
    logged = [
        site.http.patch("/birds/1", json={"name": "wren"}, headers={"X-API-Key": key}),
        site.get(f"/birds/{key}", key),
        site.get("/birds", None, api_key=key),
        site.get("/birds", key + "x"),
    ]

    log = site.log.read_text()
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ (INFO|WARNING|ERROR) ", line) for line in log.splitlines())
    assert [re.findall(response.headers["X-Request-Id"] + r" (.*) \d+ms(.*)", log) for response in logged] == [
        [("PATCH /birds/ 200", r" key='a\nb'")],
        [("GET /birds/ 404 resource_missing", r" key='a\nb'")],
        [("GET /birds 401 unauthorized", "")],
        [("GET /birds 401 unauthorized", "")],
    ]
    assert poll.headers["X-Request-Id"] not in log
    assert key[3:] not in log


def test_flood_of_refusals_is_counted_instead_of_logged(site):
    site.start()

    for _ in range(200):
        site.get("/birds", None)
    time.sleep(1)
    site.get("/birds", None)

    log = site.log.read_text()
    left_out = sum(map(int, re.findall(r"after (\d+) refusals not logged", log)))
    assert left_out > 0
    assert log.count(" 401 ") + left_out == 201


def test_the_access_log_has_every_request_with_its_sane_ids_and_no_secret(site):
    key = site.configure("[tables.birds.position]").key("--scope", "birds:read", name="acme")
    site.start("--access-log")
    trace = f"00-{'ab' * 16}-{'cd' * 8}-01"

    followed = site.get("/v1/me/birds/items", key, {"X-Request-Id": "Root=1-5f;a", "traceparent": f"{trace}-{key}"})
    unfit = [site.get("/v1/catalog", key, {"X-Request-Id": given}) for given in ("a key='b'", "x" * 201, f"id-{key}")]
    for _ in range(50):
        site.get("/v1/catalog", None, api_key=key)

    log, ours = site.log.read_text(), followed.json()["meta"]["request_id"]
    assert followed.headers["X-Request-Id"] == "Root=1-5f;a" and ours.startswith("req_")
    line = rf"{ours} \(Root=1-5f;a\) GET /v1/me/birds/items 200 \d+ms key='acme' traceparent={trace}\n"
    assert re.search(line, log)
    assert all(f"Z INFO {response.headers['X-Request-Id']} GET /v1/catalog 200" in log for response in unfit)
    assert log.count(" 401 ") == 50 and key[3:] not in log


def test_a_server_that_cannot_start_still_keeps_and_logs_the_id(site, caplog):
    caplog.set_level(logging.DEBUG, "gapless.access")
    site.configure("[tables.birds]\nhidden = ['misspelled']")
    with closing(Host(gapless.create_app(site.config))) as host:

        def refused():
            with suppress(httpx2.TransportError):
                return host.http.get("/v1/catalog", headers={"X-Request-Id": "abc-123"})
            raise AssertionError

        response = eventually(refused)

    assert (response.status_code, response.headers["X-Request-Id"]) == (503, "abc-123")
    assert "(abc-123) GET /v1/catalog 503" in caplog.text
