import os
import re
import shlex
import signal
import socket
import subprocess

import httpx2
import pytest

from gapless.demo import shop
from gapless.demo.poller import Poller
from gapless.demo.score import Wrong, compare, read
from support.database import Database
from support.site import GAPLESS, eventually, kill


@pytest.fixture
def start_demo(tmp_path):
    """Starts `gapless demo`, with its temporary folder inside the test's."""
    started = []

    def start(*flags):
        env = {**os.environ, "TMPDIR": str(tmp_path), "NO_COLOR": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([*GAPLESS, "demo", *flags], env=env, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for demo in started:
        kill(demo)
        demo.communicate()


def read_until(stream, words):
    text = ""
    while words not in text:
        line = stream.readline()
        assert line, f"no {words!r} in: {text}"
        text += line
    return text


def assert_closed(port):
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", int(port)))


def test_demo_ends_exact_offers_requests_that_work_and_leaves_nothing(start_demo, tmp_path):
    demo = start_demo("--keep")
    printed = read_until(demo.stdout, "Ctrl-C")

    assert re.findall(r"^([a-z]+) +[\d,]+ +(\d+) ", printed, re.MULTILINE) == [(table, "0") for table in shop.TABLES]
    assert re.search(r"Lines with no order.*: \d+ in the poller's copy, 0 in Gapless's", printed)
    assert "Gapless: 0 rows wrong" in printed
    assert re.search(r"updated_at poller: [1-9]\d* rows wrong", printed)
    requests = [shlex.split(line) for line in printed.splitlines() if line.startswith("  curl ")]
    assert len(requests) == 3
    for _, _, header, url in requests:
        response = httpx2.get(url, headers=[header.split(": ")], trust_env=False)
        assert response.status_code == 200, response.text
        assert ('"lines":[' in response.text) == ("/orders" in url)

    [(console, key)] = re.findall(r"at (\S+) with the key (\S+)", printed)
    assert "<title>Gapless" in httpx2.get(console, trust_env=False).text
    shown = httpx2.get(console.replace("console", "status"), headers={"X-API-Key": key}, trust_env=False).json()
    assert {key["name"]: key["lag_seconds"] for key in shown["keys"]["rows"]}["initech"] > 10

    demo.send_signal(signal.SIGINT)
    assert demo.wait(30) == 0
    assert "Traceback" not in demo.stderr.read()
    assert_closed(response.url.port)
    assert list(tmp_path.iterdir()) == []


def test_killed_demo_takes_its_server_with_it(start_demo, tmp_path):
    demo = start_demo()
    read_until(demo.stderr, "commits,")
    [log] = tmp_path.glob("*/server.log")
    [port] = re.findall(r"Serving on http://127.0.0.1:(\d+)", log.read_text())

    demo.kill()

    eventually(lambda: assert_closed(port))


def test_poller_is_wrong_only_about_commits_later_than_its_overlap_and_hard_deletes(tmp_path):
    path = tmp_path / "shop.db"
    shop.create(path)
    source, poller = Database(path), Poller(path, "orders")

    def wrong_after(*statements):
        source.execute(*statements)
        poller.poll()
        return compare(read(path, "SELECT * FROM orders WHERE deleted_at IS NULL"), poller.rows)

    [(now,)] = source.query("SELECT max(updated_at) + 60000000 FROM orders")
    ties = f"UPDATE orders SET cents = 1, updated_at = {now} WHERE id <= 2500"
    late = "UPDATE orders SET cents = 2, updated_at = {} WHERE id = {}".format
    soft = f"UPDATE orders SET deleted_at = {now}, updated_at = {now} WHERE id = 4000"

    assert wrong_after(ties) == Wrong(0, 0, 0)
    assert wrong_after(late(now - 1_900_000, 3000), soft) == Wrong(0, 0, 0)
    assert wrong_after(late(now - 2_100_000, 3001), "DELETE FROM orders WHERE id = 1") == Wrong(0, 1, 1)
