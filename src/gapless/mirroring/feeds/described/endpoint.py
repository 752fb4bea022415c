"""Asking for one table: the request and where to go on from, the login, and the tests on each answer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import encode

from gapless.mirroring.feeds import Expired, Restart
from gapless.mirroring.feeds.described.answers import Answer
from gapless.mirroring.feeds.described.entries import Entries
from gapless.mirroring.feeds.described.model import TableSettings
from gapless.mirroring.feeds.described.oauth import AccessTokens
from gapless.mirroring.feeds.described.places import Test, opened
from gapless.mirroring.feeds.described.variables import Variables
from gapless.mirroring.http import Http, Request, Response
from gapless.mirroring.responses import BrokenJSON


class Step(Struct, frozen=True):
    """One request: the table's own with these parameters, or a link that the server gave. It can be stored."""

    params: dict[str, str] = {}  # each value is JSON text, so that it keeps its type and all its digits
    link: str | None = None

    def plus(self, name: str, value: Any) -> "Step":
        return Step({**self.params, name: encode(value).decode()}, self.link)


class Checkpoint(Struct, frozen=True, omit_defaults=True):
    """What a described feed keeps between runs. It holds no secret."""

    identity: str | None  # a digest
    read_whole_at: float  # when the last whole read began, by our clock
    knows_rows: bool = False  # see Listing

    step: Step | None = None  # with `token`: the next request

    mark: int | None = None  # with `since`: the copy has each row that was last changed before this second
    until_includes: bool | None = None  # whether the server lists a row whose time is just that of `until`
    unread: tuple[int, int] | None = None  # in a bookmark: the next page before `mark`, and the stride of pages


class Endpoint:
    def __init__(self, table: TableSettings, variables: Variables, tokens: AccessTokens | None) -> None:
        self.table, self.entries = table, Entries(table)
        self._variables, self._tokens = variables, tokens
        self._is_expired, self._must_restart = Test(table.expired_when), Test(table.restart_when)

    def prepare(self, http: Http) -> None:
        self._variables.hide_from(http)
        if self._tokens:
            self._tokens.sign_in(http)

    def follow(self, answer: Answer, setting: str, target: Any) -> Step:
        return Step(link=self._variables.masked(answer.link(setting, target)))

    def get(self, http: Http, url: str) -> Answer:
        """Some other route of the same API."""
        request = Request(url, secret_as="bearer")
        answer = self._answer(http, request, http.send(request))
        answer.response.raise_for_status()
        return answer

    def ask(self, http: Http, step: Step) -> Answer:
        request = self._request(step)
        return self._tested(self._answer(http, request, http.send(request)))

    def start(self, http: Http, step: Step) -> Callable[[], Answer]:
        """Ask in the background."""
        request = self._request(step)
        arriving = http.start(request)
        return lambda: self._tested(self._answer(http, request, arriving.result()))

    def _request(self, step: Step) -> Request:
        url = self.table.url if step.link is None else self._variables.unmasked(step.link)
        if self.table.post is None:
            query = {name: opened(Raw(text)) if text[0] == '"' else text for name, text in step.params.items()}
            return Request(url, params=query, secret_as="bearer")
        body = self.table.json
        for name, text in step.params.items():
            body = _with_value(body, name, Raw(text))
        headers = {"Content-Type": "application/json"}
        return Request(url, method="POST", content=encode(body), headers=headers, secret_as="bearer")

    def _answer(self, http: Http, request: Request, response: Response) -> Answer:
        if response.status_code == 401 and self._tokens:
            self._tokens.sign_in(http, anew=True)
            response = http.send(request)
        try:
            return Answer(response, self.table, http.shown(response.url))
        except BrokenJSON:  # a request that names its reply's type is tried again until that comes
            return Answer(http.send(replace(request, reply=Raw)), self.table, http.shown(response.url))

    def _tested(self, answer: Answer) -> Answer:
        status = answer.response.status_code
        if self._is_expired.holds(answer, Answer.find, status):
            raise Expired("The server's answer matched `expired_when`.")
        if self._must_restart.holds(answer, Answer.find, status):
            raise Restart("The server's answer matched `restart_when`.")
        answer.response.raise_for_status()
        return answer


def _with_value(body: dict[str, Any], name: str, value: Raw) -> dict[str, Any]:
    """A name like variables.after goes into a table that the body has."""
    outer, dot, inner = name.partition(".")
    if dot and isinstance(body.get(outer), dict):
        return {**body, outer: _with_value(body[outer], inner, value)}
    return {**body, name: value}
