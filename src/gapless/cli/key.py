"""`gapless key`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gapless.cli.common import config_option, print_table, say
from gapless.errors import ConfigError

if TYPE_CHECKING:
    from gapless.config import Config
    from gapless.store.interface import Store
    from gapless.store.model import ApiKey

_name_argument = click.argument("name", help="The key's name.")


def _changeable_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option("--category", "categories", metavar="C", multiple=True, help="A category that it may read."),
        click.option("--table", "tables", metavar="T", multiple=True, help="A table, as the configuration names it."),
        click.option("--scope", "scopes", metavar="S", multiple=True, help="NAME:read or NAME:write, for a feed."),
        click.option("--expires", metavar="TIME", help="ISO 8601, a duration like 90d, or never."),
        click.option("--rate-limit", metavar="N|none", help="Requests an hour. A new key has 2500."),
    )
    for option in reversed(options):
        command = option(command)
    return command


@contextmanager
def _opened(path: Path) -> Iterator[tuple["Store", "Config"]]:
    from gapless.config import read_config
    from gapless.store import open_store

    config = read_config(path)
    with closing(open_store(config.store)) as store:
        yield store, config


@click.group("key", epilog="Example: gapless key list")
def group() -> None:
    """Create and manage API keys."""


@group.command(epilog="Example: gapless key create acme --owner company_id=7 --scope orders:read")
@_name_argument
@click.option(
    "--type",
    "type_",
    type=click.Choice(["raw", "transformed"]),
    default="transformed",
    show_default=True,
    help="A raw key reads everything, of every owner.",
)
@click.option("--owner", "owners", metavar="COLUMN=VALUE", multiple=True, help="Whose rows it sees.")
@_changeable_options
@config_option
def create(name: str, type_: str, owners: Sequence[str], config: Path, **options: Any) -> None:
    """Create a key, and print its secret. That is the only time it is shown."""
    from gapless.access import api_keys

    with _opened(config) as (store, settings):
        given = {"rate_limit": api_keys.DEFAULT_RATE_LIMIT} | _settings(store.now(), **options)
        key, secret = api_keys.create(store, settings, name, raw=type_ == "raw", owners=_owners(owners), **given)
        print(secret)
        _warn(key, settings, store.now())


@group.command(epilog="Example: gapless key update acme --rate-limit 10000")
@_name_argument
@_changeable_options
@config_option
def update(name: str, config: Path, **options: Any) -> None:
    """Replace each setting that is given; an empty value clears a list. A key's type and owners never change."""
    from gapless.access import api_keys

    with _opened(config) as (store, settings):
        given = _settings(store.now(), **options)
        if not given:
            raise ConfigError("There is nothing to update.", hint="Give a setting; `--help` lists them.")
        _warn(api_keys.update(store, settings, name, **given), settings, store.now())


@group.command("list", epilog="Example: gapless key list")
@config_option
def list_(config: Path) -> None:
    """List the keys, without their secrets."""
    from gapless.clock import to_datetime

    with _opened(config) as (store, _):
        now, found = store.now(), store.keys.all()
    rows = [
        (
            key.name,
            "raw" if key.raw else "transformed",
            "disabled" if key.disabled else "expired" if key.expires is not None and key.expires <= now else "active",
            " ".join(f"{column}={value}" for column, value in key.owners.items()),
            " ".join([*(f"category={c}" for c in key.categories), *(f"table={t}" for t in key.tables), *key.scopes]),
            "none" if key.rate_limit is None else str(key.rate_limit),
            "never" if key.expires is None else f"{to_datetime(key.expires):%Y-%m-%dT%H:%M:%SZ}",
        )
        for key in found
    ]
    print_table(("NAME", "TYPE", "STATE", "OWNERS", "GRANTS", "RATE LIMIT", "EXPIRES"), rows)


@group.command(epilog="Example: gapless key disable acme")
@_name_argument
@config_option
def disable(name: str, config: Path) -> None:
    """Refuse a key until it is enabled again."""
    _switch(config, name, disabled=True)


@group.command(epilog="Example: gapless key enable acme")
@_name_argument
@config_option
def enable(name: str, config: Path) -> None:
    """Accept a disabled key again."""
    _switch(config, name, disabled=False)


@group.command(epilog="Example: gapless key delete acme")
@_name_argument
@config_option
def delete(name: str, config: Path) -> None:
    """Delete a key for good."""
    from gapless.access import api_keys

    with _opened(config) as (store, _):
        store.keys.remove(api_keys.find(store, name))


def _switch(config: Path, name: str, *, disabled: bool) -> None:
    from gapless.access import api_keys

    with _opened(config) as (store, settings):
        api_keys.update(store, settings, name, disabled=disabled)


def _settings(now: int, expires: str | None, rate_limit: str | None, **lists: Sequence[str]) -> dict[str, Any]:
    given: dict[str, Any] = {name: sorted(set(values) - {""}) for name, values in lists.items() if values}
    if expires is not None:
        given["expires"] = _expiry(expires, now)
    if rate_limit is not None:
        if not (rate_limit.lower() == "none" or (rate_limit.isdecimal() and 0 < float(rate_limit) < 1e15)):
            raise ConfigError(f"--rate-limit takes a positive whole number or none, not {rate_limit!r}.")
        given["rate_limit"] = int(rate_limit) if rate_limit.isdecimal() else None
    return given


def _expiry(text: str, now: int) -> int | None:
    from gapless.clock import DAY, micros, parse_timestamp
    from gapless.config.model import Duration

    if text.lower() == "never":
        return None
    try:
        instant = parse_timestamp(text) or parse_timestamp(f"{text}T00:00") or now + micros(Duration.parse(text))
    except ValueError:
        raise ConfigError(f"--expires takes a time like 2030-01-31T12:00:00Z, or 90d, not {text!r}.") from None
    return max(0, min(instant, now + 365_000 * DAY))


def _owners(pairs: Sequence[str]) -> dict[str, str]:
    owners: dict[str, str] = {}
    for pair in pairs:
        column, _, value = pair.partition("=")
        if not (column and value) or owners.setdefault(column, value) != value:
            raise ConfigError(f"--owner takes COLUMN=VALUE, once for each column, not {pair!r}.")
    return owners


def _warn(key: "ApiKey", config: "Config", now: int) -> None:
    from gapless.access.api_keys import warnings

    for warning in warnings(key, config, now):
        say(f"Warning: {warning}")
