"""From a description's file to its feeds."""

import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from gapless import settings
from gapless.errors import ConfigError
from gapless.mirroring.feeds.described.endpoint import Endpoint
from gapless.mirroring.feeds.described.feed import DescribedFeed
from gapless.mirroring.feeds.described.model import Description, TableSettings, check_table
from gapless.mirroring.feeds.described.oauth import AccessTokens
from gapless.mirroring.feeds.described.variables import Variables
from gapless.mirroring.http import parse_url

# To change one of these changes no row, and so calls for no whole read.
_HARMLESS = ("expired_when", "restart_when", "identity", "reread")


class Described(NamedTuple):
    url: str
    headers: Mapping[str, str]
    feeds: Mapping[str, DescribedFeed]


def read_description(path: str | os.PathLike[str]) -> Described:
    file = Path(path)
    try:
        written = settings.read_toml(file)
    except FileNotFoundError:
        raise ConfigError(f"There is no description at {str(file)!r}.", hint="Check its path.") from None
    variables, for_oauth = Variables(), Variables()  # apart, so that no link from the API can ask for the latter
    expanders: dict[str, Callable[[Any], Any]] = {"url": settings.expand, "oauth": for_oauth.expand}
    document = {name: expanders.get(name, variables.expand)(value) for name, value in written.items()}
    settings.refuse_unknown(document, Description)
    if isinstance(tables := document.get("tables"), dict):  # one at a time, so that an error can name its table
        for name, table in tables.items():
            check_table(name, settings.convert(table, TableSettings, f"[tables.{name}]"))
    description: Description = settings.convert(document, Description, str(file))
    _check_url("url", description.url)
    if "?" in description.url:
        raise ConfigError("`url` has a query, which would not be sent.", hint="Move it to each table's `get`.")
    tokens = None
    if description.oauth:
        _check_url("token_url", description.oauth.token_url)
        tokens = AccessTokens(description.oauth, file.absolute().parent, for_oauth)
    feeds = {
        name: DescribedFeed(Endpoint(table, variables, tokens), _digest(written["tables"][name], table))
        for name, table in description.tables.items()
    }
    return Described(description.url, description.headers, feeds)


def _check_url(setting: str, url: str) -> None:
    try:
        parse_url(url)
    except ConfigError:
        hint = "Write it as https://HOST/PATH. A user name or password belongs in `headers`."
        raise ConfigError(f"`{setting}` is not a plain URL.", hint) from None


def _digest(written: dict[str, Any], table: TableSettings) -> str:
    """What decides the table's rows. A variable in the path chooses them, and any other is taken for a secret."""
    deciding = {name: value for name, value in written.items() if name not in _HARMLESS}
    text = msgspec.json.encode([deciding, urlsplit(table.url).path], order="sorted")
    return hashlib.sha256(text).hexdigest()[:16]
