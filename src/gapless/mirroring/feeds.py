"""From what the user asked for (a recipe) to the feeds that the server offers for it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from msgspec import Struct

from gapless.errors import ConfigError, nearest
from gapless.mirroring.client import Client, Refusal, Reply, Request, parse_url, shown
from gapless.mirroring.styles import Step, Style
from gapless.mirroring.styles.position import Position
from gapless.mirroring.styles.tables import Tables, recent_changes
from gapless.mirroring.styles.watermark import Watermark

STYLES = ("watermark", "position", "tables")
_PAGE_ROWS = 10_000  # larger pages are no faster, and take more memory

# The style, then all else that tells a table's rows from any others. A checkpoint is good only for the same ones.
Origin = tuple[str | None, ...]
Fetch = Callable[[Step], Reply]


def style_of(origin: Origin) -> str | None:
    return origin[0]


def server_and_owner(origin: Origin) -> tuple[str | None, str | None]:
    """Of a table that discovery listed."""
    return origin[1], origin[3]


def have_same_rows(one: Origin, other: Origin) -> bool:
    """Whatever their styles."""
    return one[1:] == other[1:]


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

    @property
    def is_one_feed(self) -> bool:
        """Whether the URL is a table's own, and not a server's root."""
        return self.style in ("watermark", "position")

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
        if self.is_one_feed:
            if len(tables) > 1:
                raise ConfigError(f"--style {self.style} copies one table.", hint="Give --table once, as its name.")
        elif self.pk:
            raise ConfigError("--pk is only for --style watermark and --style position.", hint="Leave it out.")
        if len(set(self.pk)) < len(self.pk):
            raise ConfigError("--pk names a column twice.")


@dataclass(frozen=True)
class SyncRoute:
    url: str
    limit: int


@dataclass(frozen=True)
class Feed:
    """One table on a server."""

    name: str  # in the destination
    recipe: Recipe
    style: Style
    origin: Origin
    key: tuple[str, ...] = ()
    declared: Mapping[str, str] = field(default_factory=dict)  # each column's type, if the server says
    table_name: str | None = None  # on the server
    ready: bool = True
    listed_as_fresh: bool = False  # by the server's discovery
    sync: SyncRoute | None = None  # of a Gapless server
    sync_name: str = ""
    numbered_from: str | None = None  # the name that it would have, were that not taken

    @property
    def uses_sync(self) -> bool:
        """Sync serves only tables that have a key. The others come through their `style`."""
        return style_of(self.origin) == "sync"

    @property
    def protocol_fields(self) -> tuple[str, ...]:
        return () if self.uses_sync else self.style.protocol_fields

    @property
    def tombstone_field(self) -> str | None:
        return None if self.uses_sync else self.style.tombstone_field


def find_feeds(client: Client, fetch: Fetch, recipe: Recipe, tables: Sequence[str]) -> list[Feed]:
    """The feeds on offer. For a row style that is one feed, and `tables` holds its name if the user gave one."""
    if recipe.style is None:
        return _told_apart(_discover(client, recipe))
    if recipe.style == "tables":
        return _told_apart(_read_catalog(client, fetch, recipe))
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


class _ListedColumn(Struct):
    name: str
    type: str


class _ListedTable(Struct):
    name: str
    table_name: str
    ready: bool
    key: tuple[str, ...]
    styles: dict[str, _Route]
    owner: str | None = None
    columns: tuple[_ListedColumn, ...] = ()
    stale_since: str | None = None


class _Discovery(Struct):
    server: str
    tables: list[_ListedTable]
    sync: _Route | None = None


def _discover(client: Client, recipe: Recipe) -> list[Feed]:
    try:
        found: _Discovery = client.send(Request(f"{recipe.root}/_gapless/feeds", _Discovery)).body
    except Refusal as refusal:
        if refusal.status in (401, 403):
            raise
        raise ConfigError(refusal.message, "Give the root URL of a Gapless server, or name a --style.") from None
    if found.sync is None:
        raise ConfigError(f"{shown(recipe.root)} runs Gapless 0.1.", hint="Have it upgraded, or name a --style.")
    sync = SyncRoute(recipe.root + quote(found.sync.path), min(found.sync.max_limit, _PAGE_ROWS))
    uses = Counter(table.name for table in found.tables)
    feeds = []
    for table in found.tables:
        route = table.styles.get("tables", found.sync)
        url, limit = recipe.root + quote(route.path), min(route.max_limit, _PAGE_ROWS)
        feed = Feed(
            name=table.name,
            recipe=recipe,
            style=Tables(recipe.root, url, table.table_name, limit=limit, discovered=True),
            origin=("sync" if table.key else "tables", found.server, table.table_name, table.owner),
            key=table.key,
            declared={column.name: column.type for column in table.columns},
            table_name=table.table_name,
            ready=table.ready,
            listed_as_fresh=table.stale_since is None,
            sync=sync,
            sync_name=table.name if uses[table.name] == 1 else table.table_name,
        )
        feeds.append(feed)
    return feeds


class _Category(Struct):
    category: str
    tables: list[str]


class _Catalog(Struct):
    categories: list[_Category]


class _RawTable(Struct):
    table_name: str
    status: str = "synced"


def _read_catalog(client: Client, fetch: Fetch, recipe: Recipe) -> list[Feed]:
    """The catalog and the raw list together name every table, where /v1/changes omits the quiet ones.

    A raw table's `primary_key` may be null or repeated in its rows, so these feeds have no key.
    """
    root = recipe.root
    catalog: _Catalog = client.send(Request(f"{root}/v1/catalog", _Catalog)).body
    try:
        raw: list[_RawTable] = client.send(Request(f"{root}/v1/raw/tables", list[_RawTable])).body
    except Refusal as refusal:
        if refusal.status not in (403, 404):
            raise
        raw = []
    api_names = [(group.category, name) for group in catalog.categories for name in group.tables]
    names = Counter(name for _, name in api_names)
    table_names = {}
    if names and (max(names.values()) > 1 or any(table.table_name not in names for table in raw)):
        # Only this links the two kinds of name. New tables will ask the same, so the reply is kept for them.
        recent = fetch(Step(recent_changes(root, client.now()), shared=True)).body
        table_names = {(entry.category, entry.api_table_name): entry.table_name for entry in recent}
    pending = {table.table_name for table in raw if table.status == "pending"}

    def feed(category: str, name: str, table_name: str) -> Feed:
        url = f"{root}/v1/{quote(category, safe='')}/{quote(name, safe='')}"
        style = Tables(root, url, table_name) if category == "raw" else Tables(root, url, None, (category, name))
        return Feed(name, recipe, style, ("tables", url), table_name=table_name, ready=table_name not in pending)

    feeds = [feed(*api_name, table_names.get(api_name, api_name[1])) for api_name in api_names]
    covered = {feed.table_name for feed in feeds}
    return feeds + [feed("raw", table.table_name, table.table_name) for table in raw if table.table_name not in covered]
