"""What all styles share: rate limits, size limits, compression, CORS and the OpenAPI description."""

import subprocess
import sys

import pytest

SETTINGS = """
cors_origins = ["https://app.example.com"]
[tables.trees]
category = "garden"
filters = ["name"]
[tables.trees.watermark]
date_column = "planted"
writable = ["name", "height", "native"]
[tables.trees.position]
"""


def garden(api):
    api.source.execute(
        "CREATE TABLE trees (id integer PRIMARY KEY, name text, height float8, native boolean, planted date)",
        "INSERT INTO trees VALUES " + ", ".join(f"({n}, 'tree {n}', {n}.5, true, '2020-01-01')" for n in range(100)),
    )
    return api.serve(SETTINGS).key(raw=True, scopes=["trees:write"])


def test_every_request_with_a_good_key_counts_until_its_hour_is_over(api):
    garden(api)
    key = api.key(scopes=["trees:read"], rate_limit=4)
    responses = [api.get(path, key) for path in ("/trees", "/trees?limit=0", "/v1/garden/trees", "/nowhere", "/trees")]
    assert [response.status_code for response in responses] == [200, 400, 403, 404, 429]
    assert [response.headers["X-RateLimit-Remaining"] for response in responses] == ["3", "2", "1", "0", "0"]
    assert len({response.headers["X-RateLimit-Reset"] for response in responses}) == 1

    api.travel(seconds=3000)
    refused = api.get("/v1/me/trees/items", key)
    assert refused.json()["error"]["code"] == "rate_limited" and 500 < int(refused.headers["Retry-After"]) <= 600
    api.travel(seconds=600)
    assert api.get("/trees", key).headers["X-RateLimit-Remaining"] == "3"


def test_keys_and_rate_counts_do_not_wait_for_a_pass(api):
    garden(api)
    with api.site.store.write("trees", wait=10):
        assert api.get("/v1/catalog", api.key(rate_limit=9)).headers["X-RateLimit-Remaining"] == "8"


def test_odd_requests_are_refused_in_their_routes_style(sqlite_api):
    api, key = sqlite_api, garden(sqlite_api)
    assert api.get("/trees", key, name="x" * 16000).status_code == 200
    too_long = api.get("/trees", key, name="x" * 17000)
    assert (too_long.status_code, too_long.json()["error"]["code"]) == (414, "invalid_request")
    posted = api.http.post("/v1/catalog", headers={"X-API-Key": key})
    assert (posted.json()["status"], posted.headers["Allow"]) == (405, "GET, HEAD")
    assert api.read("/trees/", key, limit=1)["next_cursor"] == "0"
    assert api.http.head("/trees", headers={"X-API-Key": key}).status_code == 200
    assert api.get("/nowhere", None).headers["Content-Type"] == "application/problem+json"
    assert [api.get(f"/v1/garden/{table}", None).status_code for table in ("trees", "weeds")] == [401, 401]


def test_large_bodies_are_compressed_as_the_client_accepts(sqlite_api):
    api, key = sqlite_api, garden(sqlite_api)
    plain = api.read("/trees", key)
    for accepted, expected in [("gzip, zstd", "zstd"), ("GZIP, zstd; q=0", "gzip"), ("*", "gzip"), ("br", None)]:
        response = api.get("/trees", key, {"Accept-Encoding": accepted})
        assert (response.headers.get("Content-Encoding"), response.json()) == (expected, plain)
        assert "Accept-Encoding" in response.headers["Vary"]
    assert "Content-Encoding" not in api.get("/trees/1", key).headers


def test_a_page_ends_early_at_64_mib(api):
    repeat = "hex(zeroblob(12 << 20))" if api.source.engine == "sqlite" else "repeat('0', 24 << 20)"
    api.source.execute(
        "CREATE TABLE scans (id integer PRIMARY KEY, image text)",
        f"INSERT INTO scans VALUES (1, {repeat}), (2, {repeat}), (3, {repeat})",
    )
    key = api.serve("[tables.scans.watermark]").key(raw=True)
    page = api.read("/scans", key)
    assert (len(page["data"]), page["has_more"], page["next_cursor"]) == (2, True, "2")


def test_browsers_on_the_listed_origins_can_read_the_etag_and_the_rate(sqlite_api):
    api, key = sqlite_api, garden(sqlite_api)
    origin = {"Origin": "https://app.example.com"}
    asking = {"Access-Control-Request-Method": "PATCH", "Access-Control-Request-Headers": "x-api-key,content-type"}
    assert api.http.options("/trees/1", headers={**origin, **asking}).status_code == 200
    exposed = api.get("/trees", None, origin).headers["Access-Control-Expose-Headers"].split(", ")
    assert {"ETag", "Retry-After", "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"} <= set(exposed)
    assert "Access-Control-Allow-Origin" not in api.get("/trees", key, {"Origin": "https://other.example"}).headers


@pytest.mark.parametrize("api", ["postgres"], indirect=True)
def test_the_server_keeps_to_its_openapi_description(api, tmp_path):
    key = garden(api)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.url}/openapi.json", "--seed", "1"]
    command += ["--max-examples", "15", "--phases", "fuzzing", "--header", f"X-API-Key: {key}"]
    # No schema can say which strings are cursors that this server has issued.
    command += ["--exclude-checks", "positive_data_acceptance", "--generation-database", "none"]
    api.app._release_waiting()
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "Tested: 16" in done.stdout, done.stdout + done.stderr
