"""The examples whose vendors cannot run here, against stateful servers that follow each one's specification."""

import json
import re
import runpy
import stat
from datetime import UTC, datetime
from urllib.parse import parse_qsl, urlencode

import pytest

import gapless
from support.real_vendors import EXAMPLES
from support.vendor import Answer

PAGE = 2


class Account:
    """Named things, and the log of their changes. A subclass serves them as its vendor does."""

    key, name, table = "id", "name", ""

    def __init__(self, vendor):
        self.vendor, self.names, self.log = vendor, {}, []
        self.forgotten = 0  # tokens from before this position in the log have expired
        vendor._route = self.answer

    def write(self, **names):
        """None deletes."""
        for key, name in names.items():
            self.log.append(key)
            self.names[key] = name
        self.vendor.now += 100

    def changes(self, start):
        """A page of the keys that changed from this position on, and the position after it."""
        return self.log[start : start + PAGE], min(start + PAGE, len(self.log))

    def row(self, key):
        return {self.key: key, self.name: self.names[key]}


class Plaid(Account):
    file, key, table = "plaid.toml", "transaction_id", "transactions"
    has_moved = False

    def answer(self, asked):
        sent = json.loads(asked.body)
        assert (sent["access_token"], asked.headers["PLAID-SECRET"]) == ("PLAID_ACCESS_TOKEN", "PLAID_SECRET")
        cursor = sent.get("cursor", "0")
        if cursor.endswith("+") and not self.has_moved:  # the middle of a run
            self.has_moved = True
            return Answer({"error_code": "TRANSACTIONS_SYNC_MUTATION_DURING_PAGINATION"}, 400)
        keys, end = self.changes(int(cursor.rstrip("+")))
        live, more = [key for key in keys if self.names[key]], end < len(self.log)
        return {
            "accounts": [{"account_id": "checking"}],
            "added": [self.row(key) for key in live if self.log.count(key) == 1],
            "modified": [self.row(key) for key in live if self.log.count(key) > 1],
            "removed": [{self.key: key, "account_id": "checking"} for key in keys if key not in live],
            "next_cursor": f"{end}{'+' * more}" if self.log else "",
            "has_more": more,
        }


class Zendesk(Account):
    file, name, table = "zendesk.toml", "subject", "tickets"

    def answer(self, asked):
        if asked.params.keys() not in ({"start_time"}, {"cursor"}):
            return Answer({"error": "InvalidPaginationParameter"}, 400)
        keys, end = self.changes(int(asked.params.get("cursor", 0)))
        tickets = [self.row(key) | {"status": "open" if self.names[key] else "deleted"} for key in keys]
        return {"tickets": tickets, "after_cursor": str(end) if keys else None, "end_of_stream": end == len(self.log)}


class GitHub(Account):
    file, name, table = "github.toml", "title", "issues"

    def __init__(self, vendor):
        super().__init__(vendor)
        self.times, self.is_throttled = {}, True

    def write(self, **names):
        self.times |= dict.fromkeys(names, f"{datetime.fromtimestamp(self.vendor.now, UTC):%Y-%m-%dT%H:%M:%SZ}")
        super().write(**names)

    def answer(self, asked):
        if self.is_throttled:
            self.is_throttled = False
            return Answer({}, 403, {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": self.vendor.now})
        issues = [self.row(key) | {"updated_at": at} for key, at in self.times.items() if self.names[key]]
        issues.append({"id": "pull", "pull_request": {}, "updated_at": "2020-01-01T00:00:00Z"})
        issues = [issue for issue in issues if issue["updated_at"] >= asked.params.get("since", "")]
        number = int(asked.params.get("page", 1))
        rest = sorted(issues, key=lambda issue: issue["updated_at"])[(number - 1) * PAGE :]
        link = f'<{self.vendor.url}{asked.path}?{urlencode(asked.params | {"page": number + 1})}>; rel="next"'
        return Answer(rest[:PAGE], headers={"Link": link if len(rest) > PAGE else None})


class WithOAuth(Account):
    """An access token lasts for three requests."""

    grants = uses = 0

    def answer(self, asked):
        if asked.path.endswith("/token"):
            assert "Authorization" not in asked.headers
            return self.grant(dict(parse_qsl(asked.body.decode())))
        self.uses += 1
        if asked.headers["Authorization"] != f"Bearer access-{self.grants}" or self.uses > 3:
            return Answer({"error": {"message": "The token has expired."}}, 401)
        return self.list(asked.params)

    def grant(self, form):
        self.grants, self.uses = self.grants + 1, 0
        return {"access_token": f"access-{self.grants}", "expires_in": 3600}


class Graph(WithOAuth):
    file, name, table = "microsoft-graph.toml", "displayName", "users"

    def list(self, params):
        if "$deltatoken" in params and int(params["$deltatoken"]) < self.forgotten:
            return Answer({"error": {"code": "syncStateNotFound"}}, 400)
        start = int(params.get("$deltatoken") or params.get("$skiptoken") or 0)
        keys, end = self.changes(start)
        users = [self.row(key) if self.names[key] else {"id": key, "@removed": {}} for key in keys]
        for position, user in enumerate(users, start):
            if self.log.index(user["id"]) == position:  # later, only what changed
                user["mail"] = "someone@example.com"
        link, token = ("nextLink", "skiptoken") if end < len(self.log) else ("deltaLink", "deltatoken")
        return {"value": users, f"@odata.{link}": f"{self.vendor.url}/v1.0/users/delta?${token}={end}"}


class Calendar(WithOAuth):
    """Stricter than Google: each refresh token is good only once."""

    file, name, table = "google-calendar.toml", "summary", "events"
    refresh_token = "GOOGLE_REFRESH_TOKEN"

    def grant(self, form):
        if form["refresh_token"] != self.refresh_token:
            return Answer({"error": f"invalid_grant {form['refresh_token']}"}, 400)
        self.refresh_token = f"refresh-{self.grants}"
        return super().grant(form) | {"refresh_token": self.refresh_token}

    def list(self, params):
        if "syncToken" in params and int(params["syncToken"]) < self.forgotten:
            return Answer({"error": {"errors": [{"reason": "fullSyncRequired"}]}}, 410)
        keys, end = self.changes(int(params.get("pageToken") or params.get("syncToken") or 0))
        events = [self.row(key) if self.names[key] else {"id": key, "status": "cancelled"} for key in keys]
        events = [event for event in events if "syncToken" in params or "status" not in event]
        token = "nextPageToken" if end < len(self.log) else "nextSyncToken"
        return {token: str(end)} | ({"items": events} if events else {})


class Jmap(Account):
    table = "mailboxes"

    def answer(self, asked):
        if asked.path == "/.well-known/jmap":
            return {"apiUrl": f"{self.vendor.url}/jmap", "primaryAccounts": {"urn:ietf:params:jmap:mail": "me"}}
        [[method, arguments, call]] = json.loads(asked.body)["methodCalls"]
        if method == "Mailbox/get":
            wanted = self.names if arguments["ids"] is None else arguments["ids"]
            found = [self.row(key) for key in wanted if self.names[key]]
            result = {"list": found, "notFound": [], "state": str(len(self.log))}
        elif int(arguments["sinceState"]) < self.forgotten:
            method, result = "error", {"type": "cannotCalculateChanges"}
        else:
            keys, end = self.changes(int(arguments["sinceState"]))
            result = {"created": [], "updated": [key for key in keys if self.names[key]], "newState": str(end)}
            result |= {"destroyed": [key for key in keys if not self.names[key]], "hasMoreChanges": end < len(self.log)}
        return {"methodResponses": [[method, result, call]]}


@pytest.fixture
def example(vendor, tmp_path, monkeypatch, sqlite_copy):
    """Gives an account, and a function that mirrors it with its example. Each variable's value is its name."""

    def start(kind):
        account = kind(vendor)
        if kind is Jmap:
            feeds = {"mailboxes": gapless.Feed(runpy.run_path(EXAMPLES / "jmap.py")["mailboxes"])}
            return account, lambda: gapless.mirror(vendor.url, sqlite_copy.url, feeds=feeds)
        text = re.sub(r"https://[^/]+", vendor.url, (EXAMPLES / kind.file).read_text())
        for name in re.findall(r"\$\{(\w+)\}", text):
            monkeypatch.setenv(name, name)
        (tmp_path / kind.file).write_text(text)
        return account, lambda: gapless.mirror(tmp_path / kind.file, sqlite_copy.url)

    return start


@pytest.mark.parametrize("kind", [Plaid, Zendesk, GitHub, Graph, Calendar, Jmap])
def test_an_example_keeps_an_exact_copy(example, sqlite_copy, kind):
    account, mirror = example(kind)

    def check(status):
        assert mirror().tables[kind.table].status == status
        held = dict(sqlite_copy.query(f"SELECT {kind.key}, {kind.name} FROM {kind.table}"))
        assert held == {key: name for key, name in account.names.items() if name}

    account.write(**{key: key.upper() for key in "abcdefghi"})
    check("created")
    check("current")
    account.write(a="edited", j="new", k="newer")
    if kind is not GitHub:  # whose deletions wait for a whole read
        account.write(b=None, k=None)
    check("current")
    if kind is Graph:
        assert sqlite_copy.query("SELECT mail FROM users WHERE id = 'a'") == [("someone@example.com",)]
    if kind in (Graph, Calendar, Jmap):
        account.write(c=None)
        account.forgotten = len(account.log)
        check("rebuilt")


def test_plaid_may_have_nothing_yet(example, sqlite_copy):
    account, mirror = example(Plaid)
    mirror()
    account.write(a="coffee")

    assert mirror().added == 1


def test_a_new_refresh_token_is_saved_before_the_access_token_is_used(example, vendor, tmp_path):
    account, mirror = example(Calendar)
    file, saved = tmp_path / "google.token", []
    vendor.script += [None, lambda asked: saved.append(file.read_text().strip())]

    mirror()

    assert saved == [account.refresh_token]
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.write_text("a-revoked-one")
    with pytest.raises(gapless.GaplessError, match=r"invalid_grant …\..* delete .*google\.token"):
        mirror()


def test_a_token_file_that_cannot_be_written_spends_no_token(example, vendor, tmp_path):
    _, mirror = example(Calendar)
    description = tmp_path / Calendar.file
    description.write_text(description.read_text().replace("google.token", "nowhere/google.token"))

    with pytest.raises(gapless.GaplessError, match="Cannot keep the refresh token"):
        mirror()
    assert not vendor.asked


def test_a_401_gets_one_refresh_and_no_more(example, vendor):
    account, mirror = example(Graph)
    vendor.script += [None, Answer({}, 401), None, Answer({}, 401)]

    with pytest.raises(gapless.GaplessError, match="401"):
        mirror()
    assert account.grants == 2


@pytest.mark.parametrize("status", [429, 403])
def test_a_retry_after_with_a_fraction_is_obeyed(example, vendor, status):
    account, mirror = example(Graph)
    account.write(a="A")
    vendor.script += [None, Answer({}, status, {"Retry-After": "2.128"})]
    assert mirror().added == 1

    vendor.script += [None, Answer({}, status, {"Retry-After": "120.128"})]
    with pytest.raises(gapless.TryAgainError, match="in 121 seconds"):
        mirror()
