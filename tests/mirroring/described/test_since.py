"""`since`: a list by time of change, on a simulated server that is written to between any two requests."""

import math
import random
import tracemalloc
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest

import gapless
from gapless.mirroring import transfer
from gapless.mirroring.feeds.described import feed
from support.vendor import Answer

SETTLE = 5


@dataclass
class TimedList:
    """Its clock is the vendor's, which the mirror knows only by the Date header."""

    vendor: object
    paging: str = "number"  # or offset, link or cursor
    order: str = "newest id"  # or oldest id, oldest change or newest change
    has_until: bool = True
    has_total: bool = True
    includes_ends: bool = True
    has_fractions: bool = False
    format: str = "iso"
    size: int = 4

    def __post_init__(self):
        self.rows, self.uncommitted, self.last_id = {}, [], 0
        self.between_requests = lambda: None
        self.chance = random.Random(0)
        self.vendor._route = self.answer

    @property
    def settings(self):
        until = ', until = "before"' if self.has_until else ""
        pages = {"number": '{ number = "page" }', "offset": '{ offset = "skip" }', "link": "{}"}
        return f"""get = "items"
            since = {{ param = "since", field = "at", format = "{self.format}", settle = "{SETTLE}s"{until} }}
            pages = {pages.get(self.paging, '{ param = "after", from = "header:Next" }')}
            {'total = "header:Total"' * self.has_total}
            """

    def put(self, id_=None, ago=0, delay=0):
        """The change bears the time at which it was made, and shows `delay` seconds later."""
        self.last_id += id_ is None
        at = self.vendor.now - ago + self.has_fractions * self.chance.randrange(4) / 4
        self.uncommitted.append((self.vendor.now + delay, id_ or self.last_id, at, self.chance.randrange(10**6)))
        self.pass_time(0)

    def pass_time(self, seconds):
        self.vendor.now += seconds
        self.rows |= {id_: (at, n) for due, id_, at, n in self.uncommitted if due <= self.vendor.now}
        self.uncommitted = [change for change in self.uncommitted if change[0] > self.vendor.now]

    def write_at_random(self):
        chance = self.chance
        for _ in range(chance.choice([0, 0, 1, 1, 2, 6])):
            unlocked = sorted(self.rows.keys() - {id_ for _, id_, _, _ in self.uncommitted})
            kind, delay = chance.random(), chance.choice([0, 0, 0, SETTLE])
            if kind < 0.3 or len(unlocked) < 12:
                self.put(delay=delay)
            elif kind < 0.7:
                self.put(chance.choice(unlocked), delay=delay)
            else:
                del self.rows[chance.choice(unlocked)]
        self.pass_time(chance.choice([0, 0, 0, 1, 1, 3]))

    def answer(self, asked):
        self.between_requests()
        params = asked.params
        low = self._read(params["since"]) if "since" in params else -math.inf
        high = self._read(params["before"]) if "before" in params else math.inf
        found = [
            (self._rank(id_, at), {"id": id_, "at": self._written(at), "n": n})
            for id_, (at, n) in self.rows.items()
            if low < at < high or (self.includes_ends and at in (low, high))
        ]
        found.sort(key=lambda each: each[0])
        headers = {"Total": len(found)} if self.has_total else {}
        if "after" in params:
            found = [each for each in found if each[0] > int(params["after"])]
        number = int(params.get("page", 1))
        rest = found[int(params.get("skip", (number - 1) * self.size)) :]
        if len(rest) > self.size and self.paging == "link":
            headers["Link"] = f'<?{urlencode(params | {"page": number + 1})}>; rel="next"'
        if len(rest) > self.size and self.paging == "cursor":
            headers["Next"] = rest[self.size - 1][0]
        return Answer([row for _, row in rest[: self.size]], headers=headers)

    def _rank(self, id_, at):
        rank = id_ if self.order.endswith("id") else int(at * 4) * 10**6 + id_
        return rank if self.order.startswith("oldest") else -rank

    def _read(self, text):
        if self.format == "iso":
            return datetime.fromisoformat(text).timestamp()
        return int(text) / (1000 if self.format == "milliseconds" else 1)

    def _written(self, at):
        if self.format == "iso":
            return datetime.fromtimestamp(at, UTC).isoformat()
        return int(at * 1000) if self.format == "milliseconds" else at

    @property
    def truth(self):
        return sorted((id_, n) for id_, (_, n) in self.rows.items())


@pytest.fixture
def timed(vendor, described):
    def make(rows=0, apart=10, **options):
        made = TimedList(vendor, **options)
        for age in range(rows, 0, -1):
            made.put(ago=100 + int(age * apart))
        described.write(made.settings)
        return made

    return make


def exact_at(described):
    [(text,)] = described.copy.query("SELECT exact_at FROM _gapless_status")
    return text and datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize("seed", [*range(48), 216])
def test_whatever_is_written_between_requests_one_quiet_run_makes_the_copy_exact(timed, described, seed):
    chance = random.Random(seed)
    server = timed(
        rows=chance.randrange(15, 50),
        apart=chance.choice([0, 0.3, 1, 10]),
        paging=["number", "offset", "link", "cursor"][seed % 4],
        has_until=seed // 4 % 3 > 0,
        has_total=seed // 12 % 4 > 0,
        order=chance.choice(["newest id", "oldest id", "oldest change", "newest change"]),
        includes_ends=chance.random() < 0.5,
        has_fractions=chance.random() < 0.3,
        format=chance.choice(["iso", "seconds", "milliseconds"]),
        size=chance.choice([3, 5, 10]),
    )
    server.chance = chance
    for _ in range(2):
        server.between_requests = server.write_at_random
        for _ in range(chance.randrange(1, 4)):
            described.mirror(replace=True)
            server.pass_time(chance.choice([0, 1, 2 * SETTLE]))
        server.between_requests = lambda: None
        server.pass_time(chance.choice([0, 2 * SETTLE]))

        described.mirror(replace=True)

        held = described.rows("id, n")
        assert (held if server.has_total else [row for row in held if row[0] in server.rows]) == server.truth


@pytest.mark.parametrize("includes_ends", [True, False])
def test_one_deletion_among_many_rows_is_found_in_a_few_requests(timed, described, copy, includes_ends):
    described.copy = copy
    server = timed(rows=3000, apart=0.5, size=100, includes_ends=includes_ends)
    described.mirror()
    del server.rows[777]

    assert described.mirror() == (0, 0, 1)
    assert len(server.vendor.asked) < 18
    assert described.mirror() == (0, 0, 0)
    assert len(server.vendor.asked) == 2


def test_a_row_that_is_edited_while_its_time_is_counted_is_not_taken_for_deleted(timed, described):
    server = timed(rows=30)
    described.mirror()
    server.between_requests = lambda: len(server.vendor.asked) == 2 and server.put(7)

    assert described.mirror() == (0, 1, 0)


def test_a_row_that_is_deleted_before_it_has_settled_goes_in_the_next_run(timed, described):
    server = timed(rows=3)
    server.put()
    described.mirror()
    del server.rows[4]

    assert described.mirror() == (0, 0, 1)


def test_a_time_may_be_nested_and_have_any_zone(vendor, described, copy):
    described.copy = copy
    server = TimedList(vendor)
    server._written = lambda at: {"changed": f"{datetime.fromtimestamp(at + 7200, UTC):%Y-%m-%dT%H:%M:%S}.000+0200"}
    described.write(server.settings.replace('"at"', '"at.changed"'))
    for age in range(30):
        server.put(ago=100 + age)
    described.mirror()
    del server.rows[7]

    assert described.mirror() == (0, 0, 1)


def test_a_commit_that_lands_after_settle_is_found_by_the_count(timed, described):
    server = timed(rows=30)
    described.mirror()
    server.put(ago=200)

    assert described.mirror() == (1, 0, 0)


def test_what_never_moves_the_time_arrives_with_the_daily_whole_read(timed, described, monkeypatch):
    server = timed(rows=9, has_total=False)
    described.mirror()
    proved = exact_at(described)
    server.rows[1] = (server.rows[1][0], -1)
    del server.rows[2]
    server.pass_time(60)

    assert described.mirror() == (0, 0, 0)
    assert exact_at(described) == proved
    monkeypatch.setattr(feed, "_REREAD_WITH_SINCE", 1e-9)
    assert described.mirror() == (0, 1, 1)
    assert exact_at(described) > proved


def test_a_count_that_agrees_says_when_the_copy_was_exact(timed, described):
    server = timed(rows=9)
    described.mirror()
    server.pass_time(60)

    described.mirror()

    assert server.vendor.now - SETTLE - 30 < exact_at(described) < server.vendor.now - SETTLE


@pytest.mark.parametrize("has_until", [True, False])
def test_a_server_that_suddenly_lists_nothing_empties_nothing(timed, described, has_until):
    server = timed(rows=30, has_until=has_until)
    described.mirror()
    server.rows.clear()

    assert "would remove 30 of the 30" in described.refusal()
    assert len(described.rows()) == 30
    assert described.mirror(replace=True) == (0, 0, 30)


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ('"at"', '"ta"', "no field 'ta', which `since.field` names. It has 'id', 'at', 'n'"),
        ('"page"', '"paeg"', "is the same for two values of 'paeg'"),
        ("header:Total", "header:Totl", "Did you mean 'header:total'?"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(timed, described, right, wrong, said):
    server = timed(rows=9)
    described.mirror()
    described.write(server.settings.replace(right, wrong))

    assert said in described.refusal()
    assert described.rows("id, n") == server.truth


def test_an_end_that_the_server_ignores_is_refused(timed, described):
    server = timed(rows=9)
    server.put()
    described.write(server.settings.replace("before", "befor"))

    assert "has rows from after the time in 'befor'" in described.refusal()


def test_a_first_copy_goes_on_where_it_was_interrupted(timed, described, monkeypatch):
    monkeypatch.setattr(transfer, "_WORK_PER_SAVE", 0)
    server = timed(rows=80)
    described.refusal(*[None] * 15, Answer({}, 404))
    del server.rows[70]
    server.put(3)

    described.mirror()

    assert len(server.vendor.asked) < 14
    assert described.rows("id, n") == server.truth


def test_verify_finds_what_never_moved_the_time(timed, described):
    server = timed(rows=9)
    described.mirror()
    server.rows[1] = (server.rows[1][0], -1)

    [difference] = gapless.verify(described.file, described.copy.url).tables["items"].differences

    assert difference.key == {"id": 1}


def test_the_probe_says_what_the_server_ignores_and_writes_nothing(timed, described, sqlite_site):
    server = timed(rows=9)
    assert sqlite_site.run("mirror", described.file, "new.db", "--probe").stdout.splitlines() == [
        "items: rows works: the first page has 4",
        "items: pages (page) works",
        "items: since (since) works",
        "items: until (before) works",
        "items: total works: 9 in all",
    ]
    described.write(server.settings.replace('"since"', '"sinse"').replace('"page"', '"p"'))

    probed = sqlite_site.run("mirror", described.file, "--probe", code=1)

    assert "pages (p) is ignored" in probed.stdout
    assert "since (sinse) is ignored" in probed.stdout
    assert not (sqlite_site.folder / "new.db").exists()


def test_memory_stays_flat_with_ten_times_the_rows(vendor, described):
    def peak(count):
        def page(asked):
            first = (int(asked.params["page"]) - 1) * 200
            total = 0 if "since" in asked.params else count
            rows = [{"id": n, "at": n + 1000, "text": "x" * 200} for n in range(first, min(first + 200, total))]
            vendor.asked.clear()
            return Answer(rows, headers={"Total": total})

        vendor._route = page
        tracemalloc.start()
        try:
            assert described.mirror() == (count, 0, 0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            described.copy.execute("DROP TABLE items")

    described.write(TimedList(vendor, format="seconds").settings)
    peak(400)  # for the imports

    assert peak(10_000) < 1.5 * peak(1000)
