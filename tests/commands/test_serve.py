import itertools
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from gapless.cli.serve import serve
from support.ports import free_port
from support.site import eventually, kill


def one_table(site, settings="[tables.t.watermark]"):
    site.source.execute("CREATE TABLE t (id integer PRIMARY KEY, deleted text)", "CREATE TABLE keyless (a text)")
    return site.configure(settings.replace("[tables.t.w", '[tables.t]\nhidden = ["deleted"]\n[tables.t.w'))


def until_port_is_free(site):
    def check():
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", site.port))

    eventually(check)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_answers_the_long_polls_and_exits_cleanly(sqlite_site, stop):
    site = one_table(sqlite_site).start("--workers", 2)
    key, probes = site.key("--type", "raw", limit=10_000), itertools.count(1)

    def the_long_poll_is_counted():
        assert int(site.get("/v1/catalog", key).headers["X-RateLimit-Remaining"]) == 10_000 - next(probes) - 1

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(site.get, "/t", key, updated_after=0, wait=60)
        eventually(the_long_poll_is_counted)
        (os.killpg if stop == signal.SIGINT else os.kill)(site.server.pid, stop)  # a terminal tells the whole group
        assert waiting.result(30).json()["data"] == []
    assert site.server.wait(30) == 0
    assert "ERROR" not in site.log.read_text() and "Traceback" not in site.log.read_text()


def test_a_stop_during_start_up_is_clean(sqlite_site):
    site = one_table(sqlite_site)
    server = site.spawn("serve", "--port", site.port, "--workers", 2, stderr=subprocess.PIPE)
    try:
        assert any("Serving on" in line for line in server.stderr)
        server.terminate()
        assert "Traceback" not in server.communicate(timeout=30)[1] and server.returncode == 0
    finally:
        kill(server)


def test_workers_do_not_outlive_their_parent(sqlite_site):
    site = one_table(sqlite_site).start("--workers", 2)
    site.server.kill()
    until_port_is_free(site)


def test_a_port_in_use_is_refused_even_if_another_gapless_has_it(sqlite_site):
    site = one_table(sqlite_site).start()
    assert "already in use" in site.run("serve", "--port", site.port, code=2).stderr


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ('[tables.t]\nfilters = ["Id"]', "Did you mean 'id'"),
        ("[tables.keyless.position]", "no primary key"),
        ('[tables.t]\nhidden = ["id"]', "key column"),
        ('[tables.t]\nrename = { deleted = "id" }', "also column 'id'"),
        ("[tables.t]\nwatermark = {}", "rename = {"),
        ('[tables.t.watermark]\nwritable = ["id"]', "cannot be writable"),
        ('[tables.t]\ndeleted_when = "gone"', "deleted_when"),
        ('[tables.t]\nowner_column = "deleted.x"', "no foreign key"),
    ],
)
def test_settings_that_do_not_fit_the_source_are_refused_at_start(sqlite_site, settings, said):
    refused = one_table(sqlite_site, settings).run("serve", "--port", sqlite_site.port, code=2)
    assert said in refused.stderr and len(refused.stderr.splitlines()) == 1


def test_a_source_that_cannot_be_reached_is_named(sqlite_site):
    site = sqlite_site
    assert "gapless init" in site.run("serve", code=2).stderr
    assert "no SQLite database" in site.configure("[tables.t]").run("serve", "--port", site.port, code=2).stderr
    site.config.write_text(f'source = "postgresql://app:hunter2@127.0.0.1:{free_port()}/shop"\n[tables.t]')
    refused = site.run("serve", "--port", site.port, code=75).stderr
    assert "Connection refused" in refused and "hunter2" not in refused


def test_a_table_that_is_polled_from_now_on_loses_its_triggers(site):
    triggers = "sqlite_master WHERE type = 'trigger'" if site.source.engine == "sqlite" else "pg_trigger"
    one_table(site, "[tables.t]").start().kill()
    assert site.source.query(f"SELECT count(*) FROM {triggers}") != [(0,)]
    site.configure('[tables.t]\npoll = "1h"').start()
    assert site.source.query(f"SELECT count(*) FROM {triggers}") == [(0,)]


def test_a_closed_pipe_is_a_failure_and_not_a_verdict(sqlite_site):
    reader, writer = os.pipe()
    os.close(reader)
    command = one_table(sqlite_site).spawn(
        "key", "create", "me", "--type", "raw", stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)

    assert "Error" not in command.communicate(timeout=30)[1] and command.returncode == 3


def test_the_environment_gives_the_file_and_the_address_but_a_kubernetes_link_is_no_port(sqlite_site, monkeypatch):
    site = one_table(sqlite_site)
    site.env = {"GAPLESS_CONFIG": str(site.config.rename(site.folder / "other.toml")), "GAPLESS_HOST": "localhost"}
    with socket.create_server(("127.0.0.1", site.port)):
        site.env["GAPLESS_PORT"] = str(site.port)
        assert f"Cannot listen on localhost:{site.port}" in site.run("serve", code=2).stderr
    monkeypatch.setenv("GAPLESS_PORT", "tcp://10.0.0.1:80")
    assert serve.make_context("serve", []).params["port"] == 8000
