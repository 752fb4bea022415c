"""From what the user asked for (a recipe) to the feeds that the server offers for it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from msgspec import Struct

from gapless.errors import ConfigError, nearest
from gapless.mirroring.client import Refusal, Request, parse_url
from gapless.mirroring.paging import Pager
from gapless.mirroring.styles import Style
from gapless.mirroring.styles.position import Position
from gapless.mirroring.styles.tables import Tables, recent_changes
from gapless.mirroring.styles.watermark import Watermark

STYLES = ("watermark", "position", "tables")  # the cheapest first
_PAGE_ROWS = 10_000  # larger pages are no faster, and take more memory


class Recipe(Struct, frozen=True):
    """How a table is mirrored. The destination remembers it, so `verify` needs only the URL."""

    url: str
    style: str | None = None
    pk: tuple[str, ...] = ()
    list_url: str | None = None
    filters: tuple[tuple[str, str], ...] = ()

    @property
    def root(self) -> str:
        return self.url.partition("?")[0].partition("#")[0].rstrip("/")

    def check(self, tables: Sequence[str]) -> None:
        for url in filter(None, (self.url, self.list_url)):
            parse_url(url)
        if self.style is not None and self.style not in STYLES:
            raise ConfigError(f"There is no style {self.style!r}.", hint=nearest(self.style, STYLES))
        if (self.style == "position") != (self.list_url is not None):
            raise ConfigError(
                "--style position and --list-url go together.",
                hint="The URL is that of the changes, and --list-url that of the list of all rows.",
            )
        if self.style in ("watermark", "position"):
            if len(tables) > 1:
                raise ConfigError(f"--style {self.style} copies one table.", hint="Give --table once, as its name.")
        elif self.pk:
            raise ConfigError("--pk is only for --style watermark and --style position.", hint="Leave it out.")
        if len(set(self.pk)) < len(self.pk):
            raise ConfigError("--pk names a column twice.")


@dataclass(frozen=True)
class Feed:
    """One table on a server."""

    name: str  # in the destination
    recipe: Recipe
    style: Style
    origin: tuple[str | None, ...]  # a checkpoint is good only for as long as this stays the same
    key: tuple[str, ...] = ()
    declared: Mapping[str, str] = field(default_factory=dict)  # each column's type, if the server says
    table_name: str | None = None  # on the server
    ready: bool = True


def find_feeds(pager: Pager, recipe: Recipe, tables: Sequence[str]) -> list[Feed]:
    """The feeds on offer. For a row style that is one feed, and `tables` holds its name if the user gave one."""
    if recipe.style is None:
        return _told_apart(_discover(pager, recipe))
    if recipe.style == "tables":
        return _told_apart(_read_catalog(pager, recipe))
    style = Position(recipe.url, recipe.list_url) if recipe.list_url else Watermark(recipe.url)
    name = tables[0] if tables else parse_url(recipe.root).path.removesuffix("/changes").rpartition("/")[2]
    if not name:
        raise ConfigError("The URL does not suggest a name for the table.", hint="Give one with --table.")
    return [Feed(name, recipe, style, (recipe.style, recipe.url, recipe.list_url), recipe.pk or ("id",))]


def _told_apart(feeds: list[Feed]) -> list[Feed]:
    """Tables that share an API name, in different categories, go by their table names."""
    uses = Counter(feed.name.lower() for feed in feeds)
    return [replace(feed, name=feed.table_name or feed.name) if uses[feed.name.lower()] > 1 else feed for feed in feeds]


class _Route(Struct):
    path: str
    max_limit: int
    changed_field: str = "updated_at"
    list_path: str = ""


class _Column(Struct):
    name: str
    type: str


class _Table(Struct):
    name: str
    table_name: str
    ready: bool
    key: tuple[str, ...]
    styles: dict[str, _Route]
    owner: str | None = None
    columns: tuple[_Column, ...] = ()


class _Discovery(Struct):
    server: str
    tables: list[_Table]


def _discover(pager: Pager, recipe: Recipe) -> list[Feed]:
    try:
        found: _Discovery = pager.client.get(Request(f"{recipe.root}/_gapless/feeds", _Discovery)).body
    except Refusal as refusal:
        if refusal.status in (401, 403):
            raise
        raise ConfigError(refusal.message, "Give the root URL of a Gapless server, or name a --style.") from None
    feeds = []
    for table in found.tables:
        if name := next((name for name in STYLES if name in table.styles), None):
            origin = (name, found.server, table.table_name, table.owner)
            declared = {column.name: column.type for column in table.columns}
            style = _discovered_style(recipe.root, name, table)
            feeds.append(Feed(table.name, recipe, style, origin, table.key, declared, table.table_name, table.ready))
    return feeds


def _discovered_style(root: str, name: str, table: _Table) -> Style:
    route = table.styles[name]
    url, limit = root + quote(route.path), min(route.max_limit, _PAGE_ROWS)
    if name == "watermark":
        return Watermark(url, limit, ("deleted", route.changed_field))
    if name == "position":
        return Position(url, root + quote(route.list_path), limit)
    return Tables(root, url, table.table_name, limit=limit, vouched=True)


class _Category(Struct):
    category: str
    tables: list[str]


class _Catalog(Struct):
    categories: list[_Category]


class _RawTable(Struct):
    table_name: str
    status: str = "synced"


def _read_catalog(pager: Pager, recipe: Recipe) -> list[Feed]:
    """The catalog and the raw list together name every table, where /v1/changes omits the quiet ones.

    A raw table's `primary_key` may be null or repeated in its rows, so these feeds have no key.
    """
    root, client = recipe.root, pager.client
    catalog: _Catalog = client.get(Request(f"{root}/v1/catalog", _Catalog)).body
    try:
        raw: list[_RawTable] = client.get(Request(f"{root}/v1/raw/tables", list[_RawTable])).body
    except Refusal as refusal:
        if refusal.status not in (403, 404):
            raise
        raw = []
    api_names = [(group.category, name) for group in catalog.categories for name in group.tables]
    names = Counter(name for _, name in api_names)
    table_names = {}
    if names and (max(names.values()) > 1 or any(table.table_name not in names for table in raw)):
        recent = pager.fetch(recent_changes(root, client.now())).body  # only this links the two kinds of name
        table_names = {(entry.category, entry.api_table_name): entry.table_name for entry in recent}
    pending = {table.table_name for table in raw if table.status == "pending"}

    def feed(category: str, name: str, table_name: str) -> Feed:
        url = f"{root}/v1/{quote(category, safe='')}/{quote(name, safe='')}"
        style = Tables(root, url, table_name) if category == "raw" else Tables(root, url, None, (category, name))
        return Feed(name, recipe, style, ("tables", url), table_name=table_name, ready=table_name not in pending)

    feeds = [feed(*api_name, table_names.get(api_name, api_name[1])) for api_name in api_names]
    covered = {feed.table_name for feed in feeds}
    return feeds + [feed("raw", table.table_name, table.table_name) for table in raw if table.table_name not in covered]
