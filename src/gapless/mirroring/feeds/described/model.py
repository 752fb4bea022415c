"""What a description can say, and what it must not."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gapless.errors import ConfigError
from gapless.settings import Duration

_Text = Annotated[str, Meta(min_length=1)]
_Texts = _Text | Annotated[list[_Text], Meta(min_length=1)]
Tests = dict[str, Any] | list[dict[str, Any]]


class Token(Struct, kw_only=True):
    place: _Text = field(name="from")
    param: _Text | None = None  # with none, the token is a URL
    first: Any = None  # the token of a whole read, or a table of parameters to send in its place


class Since(Struct, kw_only=True):
    param: _Text
    field: _Text
    until: _Text | None = None
    format: Literal["iso", "seconds", "milliseconds"] = "iso"
    settle: Duration = Duration.parse("1m")


class Paging(Struct, kw_only=True):
    number: _Text | None = None
    offset: _Text | None = None
    param: _Text | None = None
    place: _Text | None = field(name="from", default=None)

    @property
    def counter(self) -> str | None:
        """The parameter, if pages can be asked for in any order."""
        return self.number or self.offset


class Identity(Struct, kw_only=True):
    get: str
    place: _Texts = field(name="from")


class TableSettings(Struct, kw_only=True):
    get: str | None = None
    post: str | None = None
    json: dict[str, Any] = {}
    rows: _Texts | None = None
    row: _Text | None = None
    key: _Texts = "id"
    token: Token | None = None
    more: _Text | None = None
    done: _Text | None = None
    since: Since | None = None
    pages: Paging = field(default_factory=Paging)
    deleted_when: Tests = []
    skip_when: Tests = []
    deleted: _Text | None = None
    expired_when: Tests = []
    restart_when: Tests = []
    partial: bool = False
    total: _Text | None = None
    identity: Identity | None = None
    reread: Duration | None = None
    ignore: _Text | list[_Text] = []

    @property
    def url(self) -> str:
        return self.get or self.post or ""


class OAuth(Struct, kw_only=True):
    token_url: _Text
    form: dict[str, str]
    token_file: _Text | None = None


class Description(Struct, kw_only=True):
    url: _Text
    tables: Annotated[dict[str, TableSettings], Meta(min_length=1)]
    headers: dict[str, str] = {}
    oauth: OAuth | None = None


def listed(value: Any) -> list[Any]:
    """A setting that takes a list also takes one item alone."""
    return value if isinstance(value, list) else [] if value is None else [value]


def check_table(name: str, table: TableSettings) -> None:
    def refuse(problem: str, hint: str) -> ConfigError:
        return ConfigError(f"[tables.{name}] {problem}.", hint)

    token, since, pages = table.token, table.since, table.pages
    if (table.get is None) == (table.post is None):
        raise refuse("needs either `get` or `post`", 'Write it like get = "issues?state=all".')
    if table.json and table.post is None:
        raise refuse("has `json`, which only `post` sends", "Put the parameters of `get` in its query.")
    if token and since:
        raise refuse("has both `token` and `since`", "Keep `token`, which is the more exact.")
    if token and not token.param and not isinstance(token.first, dict | None):
        raise refuse("has a `token.first` and no `token.param`", "Name the parameter, or write first = { NAME = … }.")
    if table.more and table.done:
        raise refuse("has both `more` and `done`", "Keep one.")
    if sum(map(bool, (pages.number, pages.offset, pages.place))) > 1 or (pages.param and not pages.place):
        raise refuse("has `pages` of no known kind", "Give it `number`, `offset`, `from`, or `param` with `from`.")
    if since and since.param == since.until:
        raise refuse("has one parameter for both ends of `since`", "Leave `until` out.")
    for setting in ("deleted_when", "skip_when", "expired_when", "restart_when"):
        for test in listed(getattr(table, setting)):
            if not test or not all(isinstance(place, str) for place in listed(test.get("has"))):
                raise refuse(f"has a test in `{setting}` that names no place", 'Write it like { has = "@removed" }.')
    for needed in [*listed(table.key), *([since.field] if since else [])]:
        if any(fnmatchcase(needed, pattern) for pattern in listed(table.ignore)):
            raise refuse(f"would `ignore` the field {needed!r}, which it needs", "Narrow the pattern.")
