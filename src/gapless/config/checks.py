"""Refuses settings that contradict each other. Those that contradict the database are found by `source.layout`."""

import re
from collections.abc import Iterator
from ipaddress import ip_address
from urllib.parse import urlsplit

from gapless.config.expressions import objection
from gapless.config.field_checks import check_fields
from gapless.config.load import check_load
from gapless.config.members import stray_owners
from gapless.config.model import Config, Jwt, Table
from gapless.config.rule_checks import check_rules
from gapless.db import is_postgres
from gapless.errors import ConfigError

RESERVED_PATHS = ("/openapi.json", "/v1/changes", "/v1/catalog", "/v1/raw/tables")
# A filter is a query parameter, so it cannot take the name of one that a list already has.
_PARAMETERS = {"limit", "cursor", "offset", "starting_after", "updated_after", "checkpoint", "wait"}
_DATE_PARAMETERS = {"start_date", "end_date"}


def check(config: Config) -> None:
    _check_capture(config)
    check_fields(config)
    for name, table in config.tables.items():
        is_polled = bool(table.poll or config.poll)
        _check_table(name, table, is_polled=is_polled)
        check_rules(name, table, is_polled=is_polled)
        _check_columns(name, table)
        if table.complete_since:
            _check_complete_since(config, name, table)
        if table.load:
            try:
                check_load(table.load)
            except ConfigError as error:
                raise ConfigError(f"Bad setting in [tables.{name}.load]: {error.message}", error.hint) from None
    _check_names(config)
    _check_paths(config)
    if config.auth.jwt:
        _check_jwt(config.auth.jwt)
    if (url := config.api.public_url) is not None and (not _is_web_url(url) or re.search(r"[?#@\s]", url)):
        raise ConfigError(
            "The `public_url` in [api] is not a plain web address.", 'Write it like "https://api.example.com/sync".'
        )
    for origin in config.cors_origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
            raise ConfigError(
                f"{origin!r} in cors_origins is not an origin.", hint='Write it like "https://app.example.com".'
            )


def warnings(config: Config) -> Iterator[str]:
    """Settings that work, and are probably a mistake."""
    url = urlsplit(config.auth.jwt.jwks_url or "") if config.auth.jwt else None
    if url and url.scheme == "http" and not _is_loopback(url.hostname or ""):
        yield (
            "The `jwks_url` in [auth.jwt] is not https://, so whoever can alter that traffic can make valid tokens. "
            "Use https://."
        )
    for stray in stray_owners(config.auth.jwt.owners if config.auth.jwt else (), config):
        yield f"In the `owners` of [auth.jwt]: {stray}"
    scopes = config.auth.jwt.scopes if config.auth.jwt else []
    for name, table in config.tables.items():
        feeds = [feed for feed in (table.watermark, table.position) if feed]
        if not (table.rules or table.shared) and any(f"{feed.name}:read" in scopes for feed in feeds):
            yield (
                f"The scopes in [auth.jwt] name table {name!r}, which has no owner, so tokens get 403 there. "
                "Give it an owner_column or, if every user may read all its rows, set shared = true."
            )


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _check_capture(config: Config) -> None:
    if config.capture == "log" and not is_postgres(config.source):
        raise ConfigError('capture = "log" is only for a PostgreSQL source.', hint="Take it out, or set `poll`.")
    if config.capture == "log" and config.poll:
        raise ConfigError(
            'The configuration has both capture = "log" and a `poll` at the top level.',
            hint="Keep one. Beside the log, a table can have a `poll` of its own.",
        )


def _check_table(name: str, table: Table, *, is_polled: bool) -> None:
    if table.category in ("raw", "me"):
        raise ConfigError(f"Table {name!r} has the category {table.category!r}, which is reserved.", "Pick another.")
    segments = {"category": table.category, "list_name": table.position.list_name if table.position else None}
    for setting, segment in segments.items():
        if segment is not None and (segment in ("", ".", "..") or "/" in segment):
            raise ConfigError(f"The {setting} of table {name!r} must be one part of a path, not {segment!r}.")
    if isinstance(table.columns, list) and table.hidden:
        raise ConfigError(f"Table {name!r} has both `columns` and `hidden`.", hint="Keep one of them.")
    # No trigger fires when such a condition comes true, so the row would be served until the daily rescan.
    if table.deleted_when is not None and not is_polled and (reason := objection(table.deleted_when)):
        raise ConfigError(
            f"Table {name!r} has a `deleted_when` that {reason}.",
            hint="Use only that table's own columns, and paths from them like `repo_id.is_private`. "
            'Or have it read again on a schedule, with poll = "1m".',
        )


def _check_complete_since(config: Config, name: str, table: Table) -> None:
    """It sends a tombstone for each row that counts as deleted. So none of those may be a row that was never shown."""
    if not (table.watermark or table.position):
        raise ConfigError(f"Table {name!r} has `complete_since`, and no watermark or position feed.", "Remove it.")
    problem = f"Table {name!r} cannot have `complete_since`, which would send tombstones for rows that it never showed:"
    if _may_choose_rows(config, table):
        raise ConfigError(
            f"{problem} what it counts as deleted may only belong to another variant of {table.source_table!r}.",
            hint="Give every variant the same `deleted_when`, and one of them the source's name "
            "(`api_name` renames it). Choose each one's rows with `when` in `visible_to`.",
        )
    # Only the source knows which table is the parent.
    variants = [other for other, variant in config.tables.items() if _may_choose_rows(config, variant)]
    if table.deleted_with and variants:
        raise ConfigError(
            f"{problem} its `deleted_with` may lead to a row that is only left out of the variant {variants[0]!r}.",
            hint='Say when the parent is deleted instead, like deleted_when = "parent_id.deleted_at IS NOT NULL".',
        )


def _may_choose_rows(config: Config, table: Table) -> bool:
    """Whether it hides rows as one variant of a source table, and not as that table itself and all its variants do."""
    variants = {name: config.tables[name] for name in config.variants_of(table.source_table)}
    all_agree = len({(variant.deleted_when, variant.deleted_with) for variant in variants.values()}) == 1
    has_itself = any(variant.source_table == name for name, variant in variants.items())
    return bool(table.deleted_when or table.deleted_with) and not (all_agree and has_itself)


def _check_columns(name: str, table: Table) -> None:
    named = table.must_publish
    dated, writable = named["date_column"], named["writable"]
    for setting, columns in named.items():
        for column in columns:
            if not table.publishes(column):
                raise ConfigError(
                    f"Table {name!r} names {column!r} in `{setting}`, but does not publish that column.",
                    hint=f"Publish it, or take it out of `{setting}`.",
                )
    for column in writable:
        if column in (*dated, (table.owner_column or "").partition(".")[0]):
            raise ConfigError(f"Column {column!r} of table {name!r} is its owner or date, so it cannot be writable.")
    for column in table.filters:
        if table.field_of(column) in _PARAMETERS | (_DATE_PARAMETERS if dated else set()):
            raise ConfigError(
                f"The filter {table.field_of(column)!r} of table {name!r} clashes with a query parameter.",
                hint=f'Publish the column under another name: rename = {{ {column} = "…" }}.',
            )


def _check_names(config: Config) -> None:
    """A scope opens one table, and a mirror names its tables by API name."""
    taken: dict[tuple[str, str], str] = {}
    for name, table in config.tables.items():
        claims = [("name", feed.name) for feed in (table.watermark, table.position) if feed]
        for setting, value in [("api_name", table.api_name), *claims]:
            if (other := taken.setdefault((setting, value), name)) != name:
                raise ConfigError(
                    f"Tables {other!r} and {name!r} both have the {setting} {value!r}.",
                    hint=f"Give one of them another `{setting}`.",
                )


def _paths(config: Config) -> Iterator[tuple[str, str]]:
    for name, table in config.tables.items():
        if table.category:
            yield config.table_path(name), f"table {name!r}"
        if table.watermark:
            yield table.watermark.path, f"the watermark feed of {name!r}"
        if table.position:
            yield f"{table.position.path}/changes", f"the position feed of {name!r}"
            yield f"{table.position.path}/{table.position.list_name}", f"the position list of {name!r}"


def _check_paths(config: Config) -> None:
    hint = "Set another `path`, `api_name` or `list_name`."
    claimed = dict.fromkeys((*RESERVED_PATHS, "/v1/raw", "/_gapless"), "Gapless itself")
    for path, claimant in _paths(config):
        if not path.startswith("/") or {"", ".", ".."} & set(path.split("/")[1:]):
            raise ConfigError(f"The path {path!r} of {claimant} is malformed.", hint='Write it like "/orders".')
        if path in claimed:
            raise ConfigError(f"The path {path!r} is claimed by both {claimed[path]} and {claimant}.", hint)
        claimed[path] = claimant
    # Below a watermark feed's path are its rows' ids.
    feeds = [table.watermark.path for table in config.tables.values() if table.watermark]
    for prefix in (*feeds, "/v1/raw", "/_gapless"):
        for path, claimant in claimed.items():
            if path.startswith(f"{prefix}/") and claimant != claimed[prefix]:
                raise ConfigError(f"The path {path!r} of {claimant} is below {prefix!r} of {claimed[prefix]}.", hint)
    if "tables" in config.tables and not config.tables["tables"].category:
        raise ConfigError("The raw route of table 'tables' is the list of tables.", hint="Give it a `category`.")


def _check_jwt(jwt: Jwt) -> None:
    if (jwt.secret is None) == (jwt.jwks_url is None):
        raise ConfigError("[auth.jwt] needs either `secret` or `jwks_url`, and not both.")
    if jwt.secret is not None and len(jwt.secret.encode()) < 32:
        raise ConfigError("The `secret` in [auth.jwt] is short enough to guess.", hint="Use 32 bytes or more.")
    if jwt.jwks_url is not None and not _is_web_url(jwt.jwks_url):
        raise ConfigError("The `jwks_url` in [auth.jwt] is not an https:// URL.")
    if "@" in urlsplit(jwt.jwks_url or "").netloc:  # it would not be sent, and each failure to fetch would quote it
        raise ConfigError(
            "The `jwks_url` in [auth.jwt] has a user or a password, which Gapless cannot send.",
            hint="Give an address that needs no login, or one with a token in its query.",
        )
    if jwt.jwks_url is not None and not jwt.issuer:  # a login service may sign for all its customers with one key
        raise ConfigError(
            "[auth.jwt] has a `jwks_url` and no `issuer`, so it would take the tokens of any issuer with those keys.",
            hint='Set it to the `iss` of your tokens, as in issuer = "https://login.example.com/".',
        )
    check_scopes(jwt.scopes)


def _is_web_url(text: str) -> bool:
    try:
        is_one_word = not re.search(r"[\x00-\x20\x7f]", text.rstrip())
        return is_one_word and text.startswith(("https://", "http://")) and bool(urlsplit(text).hostname)
    except ValueError:
        return False


def check_scopes(scopes: list[str]) -> None:
    for scope in scopes:
        if not scope.endswith((":read", ":write")):
            raise ConfigError(f"{scope!r} is not a scope.", hint="Write NAME:read or NAME:write.")
