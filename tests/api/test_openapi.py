"""The description that customers get, and the tools that they use with it."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import duckdb
import jsonschema_rs
import pytest

from gapless.clock import SECOND
from support.site import GAPLESS

SETTINGS = """
[api]
title = "Acme API"
description = "Your bills, as they change."
public_url = "https://api.example.com/sync/"
[tables.bills]
owner_column = "org"
hidden = ["margin"]
[tables.bills.watermark]
writable = ["note"]
[tables."Bills!"]
category = "money"
shared = true
[tables."Bills!".position]
[tables.staff.watermark]
"""
DLT_RECIPE = Path(__file__).parents[2] / "examples/clients/with_dlt.py"


def acme(api):
    api.source.execute(
        "CREATE TABLE bills (id integer PRIMARY KEY, org integer, note text, margin integer)",
        "INSERT INTO bills VALUES (1, 7, 'a', 0), (2, 7, 'b', 0), (3, 8, 'c', 0), (4, 7, 'd', 0)",
        'CREATE TABLE "Bills!" (id integer PRIMARY KEY)',
        "CREATE TABLE staff (id integer PRIMARY KEY, salary integer)",
    )
    return api.serve(SETTINGS).key(owners={"org": "7"}, scopes=["*:read"], categories=["money"])


def published(api, *flags):
    return subprocess.run([*GAPLESS, "openapi", "--config", api.file, *flags], capture_output=True, text=True)


def test_the_published_description_is_the_one_that_a_customer_gets(api):
    key = acme(api)
    api.source.execute("ALTER TABLE bills ADD COLUMN later integer")
    served, done = api.get("/openapi.json", key).json(), published(api)

    assert json.loads(done.stdout) == served
    assert "'staff' is left out" in done.stderr and "salary" not in done.stdout and "margin" not in done.stdout
    assert (served["info"]["title"], served["servers"]) == ("Acme API", [{"url": "https://api.example.com/sync"}])
    assert list(served["webhooks"]) == ["tables.changed"]
    assert "Gapless-Stale-Since" in served["paths"]["/bills"]["get"]["responses"]["200"]["headers"]
    ids = [operation["operationId"] for path in served["paths"].values() for operation in path.values()]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("api", ["sqlite", "postgres", "mariadb"], indirect=True)
def test_what_it_promises_of_nulls_and_fields_holds_through_migrations_and_for_tombstones(api):
    api.source.execute(
        "CREATE TABLE payers (id integer PRIMARY KEY, name text NOT NULL)",
        "CREATE TABLE bills (id int PRIMARY KEY, rate float NOT NULL, note text, payer int REFERENCES payers (id))",
        "INSERT INTO bills VALUES (1, 0.5, NULL, NULL), (2, 1, NULL, NULL)",
    )
    key = api.serve('[tables.bills]\ntombstones = "row"\nfields.name = "payer.name"\nwatermark = {}').key(raw=True)

    def nullable_fields():
        """It also checks the feed against the description."""
        described, page = api.get("/openapi.json", key).json(), api.get("/bills", key, updated_after=0).json()
        schema = described["paths"]["/bills"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema_rs.validate({**schema, "components": described["components"]}, page)
        live = described["components"]["schemas"]["BillsRecord"]
        assert live["required"] == list(live["properties"])
        return [name for name, field in live["properties"].items() if "null" in str(field)]

    assert nullable_fields() == ["note", "payer", "name"]
    api.source.execute("DELETE FROM bills WHERE id = 2")
    nullable_fields()
    api.source.execute("ALTER TABLE bills ADD COLUMN kind int NOT NULL DEFAULT 0")  # which the tombstone lacks
    assert api.read("/bills/1", key)["kind"] == 0
    assert nullable_fields() == ["note", "payer", "name"]
    if api.source.engine == "postgres":
        changes = api.site.state("bills").changes
        api.source.execute("ALTER TABLE bills ALTER kind DROP NOT NULL", "UPDATE bills SET kind = NULL, rate = 'NaN'")
        assert nullable_fields() == ["note", "payer", "kind", "name"]
        assert api.site.state("bills").changes == changes + 1


def test_each_kind_of_key_is_shown_only_its_own_routes(sqlite_api):
    api = sqlite_api
    acme(api)
    customer = json.loads(published(api, "--scope", "bills:read").stdout)["paths"]
    admin = api.get("/openapi.json", api.key(admin=True)).json()["paths"]

    assert {"/bills", "/bills/{id}"} <= customer.keys() and list(customer["/bills/{id}"]) == ["get"]
    assert not [path for path in customer if any(word in path for word in ("/v1/", "console", "keys", "health"))]
    assert {path.removeprefix("/_gapless/keys") for path in admin} == {
        *("", "/{name}", "/{name}/rotate", "/{name}/webhook", "/openapi.json")
    }
    mistyped = published(api, "--scope", "bill:read")
    assert mistyped.returncode == 2 and "Did you mean 'bills:read'" in mistyped.stderr


def test_a_client_generated_from_the_description_keeps_an_exact_copy(sqlite_api, tmp_path, monkeypatch):
    api, key = sqlite_api, acme(sqlite_api)
    (tmp_path / "openapi.json").write_text(published(api).stdout)
    (tmp_path / "generator.json").write_text('{"post_hooks": []}')
    command = [sys.executable, "-m", "openapi_python_client", "generate", "--path", "openapi.json", "--meta", "none"]
    command += ["--config", "generator.json", "--fail-on-warning"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    monkeypatch.syspath_prepend(tmp_path)
    list_bills = importlib.import_module("acme_api_client.api.bills.list_bills")
    client = importlib.import_module("acme_api_client").AuthenticatedClient(
        api.url, key, httpx_args={"trust_env": False}
    )
    copy = {}

    def sync(**run):
        cursor = {}
        while True:
            page = list_bills.sync(client=client, limit=2, **run, **cursor)
            for row in page.data:
                copy.pop(row.id, None)
                copy.update({} if row.deleted else {row.id: row.note})
            if not page.has_more:
                return {"updated_after": page.watermark, "checkpoint": page.checkpoint}
            cursor = {"starting_after": page.next_cursor}

    def sync_tables(tables):
        """Through /_gapless/sync, whose rows the client types too."""
        request = importlib.import_module("acme_api_client.models").SyncRequest.from_dict({"tables": tables})
        return importlib.import_module("acme_api_client.api.sync.sync_tables").sync(client=client, body=request)

    with client:
        first = sync_tables({"bills": {}})
        next_run = sync(updated_after=0)
        assert copy == {1: "a", 2: "b", 4: "d"}
        api.source.execute("DELETE FROM bills WHERE id = 1", "UPDATE bills SET org = 7, note = 'e' WHERE id > 2")
        sync(**next_run)
        changes = sync_tables({"bills": {"checkpoint": first.checkpoints["bills"]}}).changes.bills
    assert ({row.id: row.note for row in changes.rows}, changes.deleted) == ({3: "e", 4: "e"}, [1])
    assert copy == {2: "b", 3: "e", 4: "e"}


def test_the_dlt_recipe_gets_deletions_and_a_second_change_within_one_second(sqlite_api, tmp_path):
    api = sqlite_api
    second = api.now() // SECOND * SECOND
    api.now = lambda: second  # so that every change falls in one second, however slow dlt is
    env = {"GAPLESS_API_KEY": acme(api), "DLT_DATA_DIR": str(tmp_path / "dlt"), "RUNTIME__DLTHUB_TELEMETRY": "false"}

    def copied():
        command = [sys.executable, DLT_RECIPE, api.url, "bills"]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        with duckdb.connect(tmp_path / "copy.duckdb") as copy:
            return dict(copy.execute("SELECT id, note FROM shop.bills").fetchall())

    assert copied() == {1: "a", 2: "b", 4: "d"}
    api.source.execute("UPDATE bills SET note = 'again' WHERE id = 4", "DELETE FROM bills WHERE id = 1")
    assert copied() == {2: "b", 4: "again"}
    assert len({row["updated_at"] for row in api.read("/bills", env["GAPLESS_API_KEY"], updated_after=0)["data"]}) == 1
