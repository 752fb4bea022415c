"""A server that has Gapless mounted in it stops without waiting for long polls."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import httpx2
import pytest

from support.site import eventually, kill

HOST = """
import gapless
from starlette.applications import Starlette
from starlette.routing import Mount

feeds = gapless.create_app("gapless.toml")
app = Starlette(routes=[Mount("/sync", feeds)], lifespan=lambda _: feeds)
"""


@pytest.mark.parametrize("order", [signal.SIGINT, signal.SIGTERM], ids=lambda order: order.name)
def test_an_open_long_poll_is_answered_when_the_host_is_told_to_stop(sqlite_site, order):
    site = sqlite_site
    site.source.execute("CREATE TABLE t (id integer PRIMARY KEY)")
    key = site.configure("[tables.t.position]").key("--type", "raw")
    (site.folder / "host.py").write_text(HOST)
    command = [sys.executable, "-m", "granian", "--interface", "asgi", "--port", str(site.port), "host:app"]
    http = httpx2.Client(base_url=site.url, headers={"X-API-Key": key}, timeout=70, trust_env=False)

    def sync(wait=0, **table):
        try:
            response = http.post("/sync/_gapless/sync", json={"tables": {"t": table}, "wait": wait})
        except httpx2.TransportError as error:
            raise AssertionError from error
        assert response.status_code == 200
        return response.json()["checkpoints"]["t"]

    with subprocess.Popen(command, cwd=site.folder, start_new_session=True) as host, ThreadPoolExecutor() as pool, http:
        (watchdog := threading.Timer(150, kill, [host])).start()
        try:
            poll = pool.submit(sync, wait=50, checkpoint=eventually(sync, 90))
            assert not wait([poll], timeout=1).done
            host.send_signal(order)
            assert poll.result(30) and host.wait(30) == 0
        finally:
            watchdog.cancel()
            kill(host)
