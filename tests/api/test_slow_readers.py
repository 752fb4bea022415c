"""Clients that ask for large pages and stop reading. The sizes are scaled down, but stay above a socket's buffers."""

import http.client
import socket
from contextlib import ExitStack, closing

import pytest

from gapless.api.request import sending
from support.site import eventually

MIB = 2**20
PATHS = ["/v1/raw/scans", "/scans", "/scans?updated_after=0", "/v1/me/scans/items?limit=100"]


@pytest.fixture
def stall(sqlite_api, monkeypatch):
    """Makes a request, and reads only the headers of its answer."""
    monkeypatch.setattr(sending, "BUDGET", 32 * MIB)
    monkeypatch.setattr(sending, "SMALL_PAGE", 8 * MIB)
    sqlite_api.source.execute(
        "CREATE TABLE scans (id integer PRIMARY KEY, image text)",
        *(f"INSERT INTO scans VALUES ({n}, hex(zeroblob({MIB // 2})))" for n in range(24)),
    )
    sqlite_api.serve("[tables.scans.watermark]\n[tables.scans.position]")

    def stall(path, key):
        connection = stack.enter_context(closing(http.client.HTTPConnection(sqlite_api.url[7:], timeout=60)))
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.request("GET", path, headers={"X-API-Key": key})
        return stack.enter_context(connection.getresponse())

    with ExitStack() as stack:
        yield stall
    eventually(nothing_is_held)


def nothing_is_held():
    assert (sending.in_flight.bytes, sending.in_flight.answers) == (0, {})


def test_unread_answers_stay_within_a_budget_and_other_keys_still_get_every_row(sqlite_api, stall):
    careless, careful = sqlite_api.key(raw=True), sqlite_api.key(raw=True)
    answers = [stall(path, careless) for path in PATHS * 3]
    assert [answer.status for answer in answers] == [200] * 4 + [429] * 8
    assert sum(int(answer.headers["Content-Length"]) for answer in answers) < sending.BUDGET + sending.SMALL_PAGE
    assert sqlite_api.get("/scans", careless, limit=1, starting_after=23).status_code == 200  # a small answer

    pages = [sqlite_api.read("/scans", careful)]
    while pages[-1]["has_more"]:
        pages.append(sqlite_api.read("/scans", careful, starting_after=pages[-1]["next_cursor"]))
    assert len(pages) > 1 and [row["id"] for page in pages for row in page["data"]] == list(range(24))


def test_an_answer_that_nobody_reads_is_dropped_and_cannot_pass_for_a_whole_one(sqlite_api, stall, monkeypatch):
    monkeypatch.setattr(sending, "SEND_TIMEOUT", 0.5)
    answer = stall("/scans", sqlite_api.key(raw=True))
    eventually(nothing_is_held)
    with pytest.raises(http.client.IncompleteRead):
        answer.read()
