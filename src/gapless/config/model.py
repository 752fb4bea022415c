"""The settings. `read_config` fills in every default that depends on another setting."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gapless.config.references import Reference
from gapless.errors import ConfigError, nearest
from gapless.settings import Duration as Duration

DEFAULT_RATE_LIMIT, MAX_RATE_LIMIT = 2500, 10**15 - 1  # requests an hour
DEFAULT_KEY_PREFIX = "gl_"

ColumnType = Literal[
    "integer", "float", "decimal", "boolean", "text", "bytes", "date", "time", "timestamp", "timestamptz", "json", "any"
]
_Text = Annotated[str, Meta(min_length=1)]

DEFAULT_RETENTION = Duration.parse("45d")


class WatermarkFeed(Struct, kw_only=True):
    path: str = ""
    name: str = ""
    changed_field: Annotated[str, Meta(min_length=1)] = "updated_at"
    date_column: str | None = None
    writable: list[str] = []


class PositionFeed(Struct, kw_only=True):
    path: str = ""
    name: str = ""
    list_name: str = "items"
    object: str = ""
    not_permitted_code: Annotated[str, Meta(min_length=1)] = "not_permitted"
    max_limit: Annotated[int, Meta(ge=1, le=100_000)] = 100
    list_order: _Text | None = None  # a column or a field, after a "-" for the greatest first

    @property
    def ordered_by(self) -> list[str]:
        return [self.list_order.removeprefix("-")] if self.list_order else []


class Load(Struct, kw_only=True):
    """A table's `load` section. Besides the first two, these are the flags of `gapless load`."""

    file: _Text | list[_Text] = []
    expect_every: Duration | None = None
    pk: str | list[str] = []
    partition_by: str | list[str] = []
    allow_shrink: bool = False
    cascade: bool = False
    encoding: str | None = None
    delimiter: str | None = None
    quote: str | None = None
    escape: str | None = None
    header: list[str] = []
    skip: int | None = None
    skip_footer: int | None = None
    sheet: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    types: dict[str, str] = {}
    nulls: str | list[str] = []
    booleans: dict[str, str | list[str]] = {}


class Field(Struct, kw_only=True):
    """One of a table's `fields`. `parent` or `children` says where to go, if anywhere, and the rest what to publish."""

    parent: _Text | None = None
    children: _Text | None = None
    columns: list[str] | None = None
    value: _Text | None = None
    sql: _Text | None = None
    type: ColumnType | None = None
    order: list[_Text] = []
    deleted_when: str | None = None
    all_rows: bool = False
    rename: dict[str, _Text] = {}
    prefixes: dict[str, str] = {}
    strings: list[str] = []
    fields: "dict[str, _Text | Field]" = {}

    @classmethod
    def of(cls, given: "str | Field") -> "Field":
        """A bare path is short for `value`."""
        return cls(value=given) if isinstance(given, str) else given

    @property
    def is_one_value(self) -> bool:
        return self.sql is not None or (self.value is not None and self.children is None)


class Members(Struct, kw_only=True, dict=True):
    """One `[[members]]` section: a table of the source that says who belongs to which owner."""

    table: _Text
    owner_column: _Text
    member_column: _Text
    owner: _Text | None = None
    member: _Text | None = None
    inherit: bool = False  # whether those who belong to the member count too
    pk: Annotated[list[str], Meta(min_length=1)] | None = None
    deleted_when: str | None = None
    poll: Duration | None = None

    @property
    def owner_name(self) -> str:
        return self.owner or self.owner_column

    @property
    def member_name(self) -> str:
        return self.member or self.member_column.rpartition(".")[2]

    @cached_property
    def name(self) -> str:
        """Of its hidden table, in the store, the log and `status`. `Config` adds to those that would be alike."""
        return f"[[members]] {self.table}({self.owner_column}, {self.member_column})"


class Rule(Struct, kw_only=True):
    """One of a table's `visible_to`: the owner in a column may see a row, or everyone may, if `when` is true of it."""

    owner_column: str | None = None
    owner: _Text | None = None
    everyone: bool = False
    when: _Text | None = None

    @property
    def path(self) -> list[str]:
        """Foreign keys to follow, then the owner's column."""
        return [] if self.owner_column is None else self.owner_column.split(".")

    @property
    def owner_name(self) -> str:
        """What keys call its owner. Unless `owner` says, that is the last step of `owner_column`."""
        return self.owner or "".join(self.path[-1:])


class Table(Struct, kw_only=True, dict=True):
    """One `[tables.NAME]` section. Every setting names columns as the source does."""

    source_table: _Text = field(default="", name="from")  # the section's own name, unless it says
    category: str | None = None
    api_name: str = ""
    pk: Annotated[list[str], Meta(min_length=1)] | None = None
    columns: Annotated[list[str], Meta(min_length=1)] | Literal["all"] | None = None
    hidden: list[str] = []
    rename: dict[str, Annotated[str, Meta(min_length=1)]] = {}
    prefixes: dict[str, str] = {}
    strings: list[str] = []
    fields: dict[str, _Text | Field] = {}
    filters: list[str] = []
    owner_column: str | None = None
    owner: Annotated[str, Meta(min_length=1)] | None = None
    visible_to: list[Rule] | None = None
    shared: bool = False
    deleted_when: str | None = None
    deleted_with: _Text | None = None
    poll: Duration | None = None
    retention: Duration | None = None
    complete_since: Annotated[datetime, Meta(tz=True)] | None = None
    tombstones: Literal["row", "key"] | None = None
    watermark: WatermarkFeed | None = None
    position: PositionFeed | None = None
    load: Load | None = None

    @property
    def rules(self) -> list[Rule]:
        """A caller sees a row if any of them holds. `owner_column` is short for one."""
        if self.visible_to is not None or self.owner_column is None:
            return self.visible_to or []
        return [Rule(owner_column=self.owner_column, owner=self.owner)]

    @property
    def owner_names(self) -> list[str]:
        return sorted({rule.owner_name for rule in self.rules if not rule.everyone})

    @cached_property
    def members(self) -> list[Members]:
        """Those of this table's owners, and all that they inherit from. `read_config` fills them in."""
        return []

    @cached_property
    def ledger(self) -> str:
        """The table of the store that records its `members`, if it has any. `read_config` fills it in."""
        return ""

    @cached_property
    def others_have_owners(self) -> bool:
        """Whether any table of the configuration has an owner or a rule. `read_config` fills it in."""
        return False

    @cached_property
    def lookalikes(self) -> dict[str, "Table"]:
        """Tables whose owner has the same name, but is another thing. `access.rules.owners` finds them."""
        return {}

    def field_of(self, column: str) -> str:
        return self.rename.get(column, column)

    def publishes(self, column: str) -> bool:
        if column in self.fields:
            return True
        return column not in self.hidden and (not isinstance(self.columns, list) or column in self.columns)

    @property
    def fixes_columns(self) -> bool:
        """Whether a column that is added after the first read stays private, though no `columns` says so."""
        return self.columns is None and bool(self.rules or self.shared)

    @property
    def must_publish(self) -> dict[str, list[str]]:
        """By setting, the columns and fields that a caller could tell the values of, one guess at a time."""
        feed = self.watermark
        return {
            "filters": self.filters,
            "date_column": [feed.date_column] if feed and feed.date_column else [],
            "list_order": self.position.ordered_by if self.position else [],
            "writable": feed.writable if feed else [],
        }


class Jwt(Struct, kw_only=True):
    audience: Annotated[str, Meta(min_length=1)]
    jwks_url: str | None = None
    secret: str | None = None
    issuer: str | None = None
    owners: dict[str, str] = {}
    scopes: list[str] = []
    scope_claim: Annotated[str, Meta(min_length=1)] | None = None
    rate_limit: Annotated[int, Meta(ge=1, le=MAX_RATE_LIMIT)] = DEFAULT_RATE_LIMIT


class Auth(Struct, kw_only=True):
    jwt: Jwt | None = None


class Api(Struct, kw_only=True):
    title: Annotated[str, Meta(min_length=1)] = "Gapless"
    version: _Text | None = None
    description: str | None = None
    public_url: str | None = None


class Webhooks(Struct, kw_only=True):
    allow_private: bool = False


class Config(Struct, kw_only=True, dict=True):
    source: Annotated[str, Meta(min_length=1)]
    store: Annotated[str, Meta(min_length=1)] = "gapless-store"
    max_connections: Annotated[int, Meta(ge=1)] | None = None
    idle_after: Duration | None = None
    capture: Literal["triggers", "log"] = "triggers"
    poll: Duration | None = None
    snapshot_ttl: Duration = Duration(3600)
    cors_origins: list[str] = []
    key_prefix: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{0,40}\Z")] = DEFAULT_KEY_PREFIX
    auth: Auth = field(default_factory=Auth)
    api: Api = field(default_factory=Api)
    webhooks: Webhooks = field(default_factory=Webhooks)
    references: dict[str, str | Reference] = {}
    tables: dict[str, Table] = {}
    members: list[Members] = []

    def __post_init__(self) -> None:
        for name, table in self.tables.items():
            table.source_table = table.source_table or name
        names = [members.name for members in self.members]
        for members in self.members:
            if names.count(members.name) > 1:  # a team may have a repository's issues, or its code
                members.name += f" for {members.owner_name}, {members.member_name}"

    @cached_property
    def file(self) -> str:
        """Where it was read from, for messages. `read_config` fills it in."""
        return "the configuration"

    @cached_property
    def document(self) -> dict[str, Any]:
        """What the file says, for other servers. `read_config` fills it in."""
        return {}

    def select(self, names: Sequence[str]) -> list[str]:
        """The tables that a command was given, or all of them."""
        for name in names:
            if name not in self.tables:
                raise ConfigError(f"The configuration has no table {name!r}.", hint=nearest(name, self.tables))
        return list(dict.fromkeys(names or self.tables))

    def variants_of(self, source_table: str) -> list[str]:
        """The tables that may be served from this one. Only the source can tell whether `a.orders` is `orders`."""
        bare = source_table.rpartition(".")[2].lower()
        return [name for name, table in self.tables.items() if table.source_table.rpartition(".")[2].lower() == bare]

    def listed_name(self, name: str) -> str:
        """What clients call a table. One that only raw routes serve goes by its section's name."""
        table = self.tables[name]
        return table.api_name if table.category or table.watermark or table.position else name

    def table_path(self, name: str) -> str:
        """Where the tables style serves a table."""
        table = self.tables[name]
        return f"/v1/{table.category}/{table.api_name}" if table.category else f"/v1/raw/{name}"
