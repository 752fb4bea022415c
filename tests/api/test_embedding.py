"""Gapless inside another program, which has its own connections to the same databases."""

import sqlite3
from contextlib import asynccontextmanager, closing

import pytest
from fastapi import FastAPI

import gapless
from support.hosted import Host
from support.site import eventually


def orchard(site):
    site.source.execute(
        "CREATE TABLE trees (id integer PRIMARY KEY, name text)", "INSERT INTO trees VALUES (1, 'pear')"
    )
    site.configure('[tables.trees.watermark]\nwritable = ["name"]')
    return site.key("--type", "raw", "--scope", "trees:write")


def service_with(feeds):
    @asynccontextmanager
    async def lifespan(_):
        async with feeds:
            yield

    service = FastAPI(lifespan=lifespan)
    service.mount("/sync", feeds)
    return service


def names(host):
    return [row["name"] for row in host.http.get("/sync/trees").json()["data"]]


def test_the_app_mounts_under_a_prefix_and_sees_its_hosts_own_writes(site, tmp_path):
    key = orchard(site)
    with closing(Host(service_with(gapless.create_app(site.config)))) as host:
        host.wait_for("/sync/_gapless/health")
        host.http.headers["X-API-Key"] = key
        for n, name in enumerate(["plum", "fig", "lime"], 2):
            site.source.execute(f"INSERT INTO trees VALUES ({n}, '{name}')")
            assert names(host)[-1] == name
        site.source.execute("DELETE FROM trees WHERE id > 2")
        assert host.http.patch("/sync/trees/1", json={"name": "quince"}).status_code == 200
        assert names(host) == ["quince", "plum"]
        assert host.http.get("/sync/openapi.json").json()["servers"] == [{"url": "/sync"}]
        assert host.http.get("/sync/v1/nowhere").json()["instance"] == "/sync/v1/nowhere"
        assert gapless.mirror(f"{host.url}/sync", tmp_path / "copy.db", api_key=key).added == 2


def test_a_mounted_app_starts_with_its_first_request_and_outlives_its_child(sqlite_site):
    key, service, feeds = orchard(sqlite_site), FastAPI(), gapless.create_app(sqlite_site.config)
    service.mount("/sync", feeds)
    with closing(Host(service)) as host:
        host.wait_for("/sync/_gapless/health")
        host.http.headers["X-API-Key"] = key
        with closing(feeds._keeper.pipeline.service) as running:
            running.sequencer.site.source._running[0]._process.kill()
            sqlite_site.source.execute("INSERT INTO trees VALUES (2, 'plum')")

            def recovered():
                assert names(host) == ["pear", "plum"]

            eventually(recovered)


def test_library_calls_leave_the_callers_own_connections_sound(sqlite_site, tmp_path):
    site, key, export = sqlite_site, orchard(sqlite_site), tmp_path / "trees.csv"
    site.start()
    gapless.mirror(site.url, tmp_path / "copy.db", api_key=key)
    with closing(site.source.connect()) as source, closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
        for name in ("plum", "fig"):
            assert copy.execute("SELECT * FROM trees").fetchall() == source.execute("SELECT * FROM trees").fetchall()
            export.write_text(f"id,name\n1,{name}\n")
            assert gapless.load(export, "trees", config=site.config).changed == 1
            assert gapless.mirror(site.url, tmp_path / "copy.db", api_key=key).changed == 1
            assert copy.execute("SELECT name FROM trees").fetchall() == [(name,)]
        with pytest.raises(gapless.GaplessError, match="key"):
            gapless.verify(site.url, tmp_path / "copy.db", api_key="wrong")
