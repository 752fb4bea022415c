"""From what the user asked for (a recipe) to the tables that the server offers for it, each with its feed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from msgspec import Struct

from gapless.db import free_name
from gapless.errors import ConfigError, nearest
from gapless.mirroring.feeds import Feed
from gapless.mirroring.feeds.position import Position
from gapless.mirroring.feeds.sync import Sync
from gapless.mirroring.feeds.tables import Tables, recent_changes
from gapless.mirroring.feeds.watermark import Watermark
from gapless.mirroring.http import Http, Refusal, Request, parse_url, shown

STYLES = ("watermark", "position", "tables")
OWN_FEEDS = "feeds"  # in place of a style, where the user gives the feeds
_PAGE_ROWS = 10_000  # larger pages are no faster, and take more memory

# The style, then all else that tells a table's rows from any others. A checkpoint is good only for the same ones.
Origin = tuple[str | None, ...]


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
        if self.style not in (None, OWN_FEEDS, *STYLES):
            raise ConfigError(f"There is no style {self.style!r}.", hint=nearest(str(self.style), STYLES))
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
class Offer:
    """One table on a server."""

    name: str  # in the destination
    recipe: Recipe
    feed: Feed
    origin: Origin
    key: tuple[str, ...] = ()
    declared: Mapping[str, str] = field(default_factory=dict)  # each column's type, if the server says
    table_name: str | None = None  # on the server
    ready: bool = True
    listed_as_fresh: bool = False  # by the server's discovery
    name_in_feed: str = ""  # if its feed brings several tables
    numbered_from: str | None = None  # the name that it would have, were that not taken

    @property
    def is_discovered(self) -> bool:
        """Whether a Gapless server listed it, and so says whose rows they are and can show them at one instant."""
        return self.recipe.style is None

    @property
    def uses_sync(self) -> bool:
        """Sync serves only tables that have a key. The others come in the tables style."""
        return style_of(self.origin) == "sync"


def by_feed(offers: Sequence[Offer]) -> list[list[Offer]]:
    """The tables of each run. Sync comes last, so that the instant which it shows is as recent as can be."""
    synced = [offer for offer in offers if offer.uses_sync]
    return [[offer] for offer in offers if not offer.uses_sync] + ([synced] if synced else [])


def with_free_names(
    offers: list[Offer], given: Mapping[str, str], in_use: Sequence[str], chosen: Sequence[str], max_bytes: int
) -> list[Offer]:
    """Of `Users` and `users`, the one that is copied second becomes `users_2`. Names once `given` stay."""
    # Tables that share an API name, in different categories, go by their table names.
    uses = Counter(offer.name.lower() for offer in offers)
    wanted = [offer.table_name or offer.name if uses[offer.name.lower()] > 1 else offer.name for offer in offers]
    names, taken, offered = dict(given), set(map(str.lower, in_use)), set(map(str.lower, wanted))
    for name in sorted(wanted, key=lambda name: name not in chosen):
        if name not in names:
            names[name] = free_name(name, taken | offered, max_bytes) if name.lower() in taken else name
            taken.add(names[name].lower())
    return [
        replace(offer, name=names[name], numbered_from=None if names[name] == name else name)
        for offer, name in zip(offers, wanted, strict=True)
    ]


def find_offers(http: Http, recipe: Recipe, tables: Sequence[str], feeds: Mapping[str, Feed]) -> list[Offer]:
    """For a row style that is one table, and `tables` holds its name if the user gave one."""
    if recipe.style is None:
        return _discover(http, recipe)
    if recipe.style == "tables":
        return _read_catalog(http, recipe)
    if recipe.style == OWN_FEEDS:
        origins = {name: (OWN_FEEDS, recipe.root, feed.digest) for name, feed in feeds.items()}
        return [Offer(name, recipe, feed, origins[name], feed.key) for name, feed in feeds.items()]
    key = recipe.pk or ("id",)
    feed = Position(recipe.url, recipe.list_url, key) if recipe.list_url else Watermark(recipe.url, key)
    name = tables[0] if tables else parse_url(recipe.root).path.removesuffix("/changes").rpartition("/")[2]
    if not name:
        raise ConfigError("The URL does not suggest a name for the table.", hint="Give one with --table.")
    return [Offer(name, recipe, feed, (recipe.style, recipe.url, recipe.list_url), key)]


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


def _discover(http: Http, recipe: Recipe) -> list[Offer]:
    try:
        found: _Discovery = http.send(Request(f"{recipe.root}/_gapless/feeds", _Discovery)).body
    except Refusal as refusal:
        if refusal.status in (401, 403):
            raise
        raise ConfigError(refusal.message, "Give the root URL of a Gapless server, or name a --style.") from None
    if found.sync is None:
        raise ConfigError(f"{shown(recipe.root)} runs Gapless 0.1.", hint="Have it upgraded, or name a --style.")
    sync = Sync(recipe.root + quote(found.sync.path), min(found.sync.max_limit, _PAGE_ROWS))
    uses = Counter(table.name for table in found.tables)
    offers = []
    for table in found.tables:
        feed: Feed = sync
        is_fresh = table.stale_since is None
        if not table.key and (route := table.styles.get("tables")):
            url, limit = recipe.root + quote(route.path), min(route.max_limit, _PAGE_ROWS)
            feed = Tables(recipe.root, url, table.table_name, limit=limit, discovered=True, listed_as_fresh=is_fresh)
        offer = Offer(
            name=table.name,
            recipe=recipe,
            feed=feed,
            origin=("sync" if feed is sync else "tables", found.server, table.table_name, table.owner),
            key=table.key,
            declared={column.name: column.type for column in table.columns},
            table_name=table.table_name,
            ready=table.ready,
            listed_as_fresh=is_fresh,
            name_in_feed=table.name if uses[table.name] == 1 else table.table_name,
        )
        offers.append(offer)
    return offers


class _Category(Struct):
    category: str
    tables: list[str]


class _Catalog(Struct):
    categories: list[_Category]


class _RawTable(Struct):
    table_name: str
    status: str = "synced"


def _read_catalog(http: Http, recipe: Recipe) -> list[Offer]:
    """The catalog and the raw list together name every table, where /v1/changes omits the quiet ones.

    A raw table's `primary_key` may be null or repeated in its rows, so these tables have no key.
    """
    root = recipe.root
    catalog: _Catalog = http.send(Request(f"{root}/v1/catalog", _Catalog)).body
    try:
        raw: list[_RawTable] = http.send(Request(f"{root}/v1/raw/tables", list[_RawTable])).body
    except Refusal as refusal:
        if refusal.status not in (403, 404):
            raise
        raw = []
    api_names = [(group.category, name) for group in catalog.categories for name in group.tables]
    names = Counter(name for _, name in api_names)
    table_names = {}
    if names and (max(names.values()) > 1 or any(table.table_name not in names for table in raw)):
        # Only this links the two kinds of name. New tables will ask the same, so the reply is kept for them.
        recent = http.send(recent_changes(root, http.now())).body
        table_names = {(entry.category, entry.api_table_name): entry.table_name for entry in recent}
    pending = {table.table_name for table in raw if table.status == "pending"}

    def offer(category: str, name: str, table_name: str) -> Offer:
        url = f"{root}/v1/{quote(category, safe='')}/{quote(name, safe='')}"
        feed = Tables(root, url, table_name) if category == "raw" else Tables(root, url, None, (category, name))
        return Offer(name, recipe, feed, ("tables", url), table_name=table_name, ready=table_name not in pending)

    offers = [offer(*api_name, table_names.get(api_name, api_name[1])) for api_name in api_names]
    covered = {listed.table_name for listed in offers}
    return offers + [offer("raw", t.table_name, t.table_name) for t in raw if t.table_name not in covered]
