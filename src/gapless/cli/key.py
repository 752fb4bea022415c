"""`gapless key`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gapless.cli.common import config_option, print_table, say_what_is_logged
from gapless.errors import ConfigError, nearest

if TYPE_CHECKING:
    from gapless.access.keys.manager import KeyInfo, Keys

_FLAGS = {"owners": "--owner", "scopes": "--scope", "categories": "--category", "tables": "--table"}
_FLAGS |= {"expires": "--expires", "rate_limit": "--rate-limit", "grace": "--grace", "name": "NAME", "url": "URL"}
_FLAGS |= {"secret": "--secret-stdin", "sha256": "--sha256"}
_FEW = 20  # keys, whose names a hint may list

_name_argument = click.argument("name", help="The key's name.")


def _changeable_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option("--category", "categories", metavar="C", multiple=True, help="A category that it may read."),
        click.option("--table", "tables", metavar="T", multiple=True, help="A table, as the configuration names it."),
        click.option("--scope", "scopes", metavar="S", multiple=True, help="NAME:read, NAME:write, or *:read."),
        click.option("--expires", metavar="TIME", help="ISO 8601, a duration like 90d, or never."),
        click.option("--rate-limit", metavar="N|none", help="Requests an hour. A new key has 2500."),
    )
    for option in reversed(options):
        command = option(command)
    return command


@contextmanager
def _keys(config: Path) -> Iterator["Keys"]:
    """The keys, with their log lines and errors worded for a terminal."""
    from gapless.access.keys.api_keys import NoSuchKeyError
    from gapless.access.keys.key_settings import BadSettingError
    from gapless.access.keys.manager import Keys

    say_what_is_logged()
    keys = Keys(config)
    try:
        yield keys
    except BadSettingError as error:
        raise ConfigError(f"{_FLAGS[error.setting]}: {error.reason}") from None
    except NoSuchKeyError as error:
        names = [key.name for key in keys.list()]
        hint = nearest(error.name, names) if len(names) <= _FEW else "`gapless key list` shows them all."
        raise ConfigError(error.message, hint) from None


@click.group("key", epilog="Example: gapless key list")
def group() -> None:
    """Create and manage API keys."""


@group.command(epilog="Example: gapless key create acme --owner company_id=7 --scope orders:read")
@_name_argument
@click.option(
    "--type",
    "type_",
    type=click.Choice(["raw", "transformed", "admin"]),
    default="transformed",
    show_default=True,
    help="A raw key reads everything, of every owner. An admin key manages transformed keys over HTTP.",
)
@click.option("--owner", "owners", metavar="COLUMN=VALUE", multiple=True, help="Whose rows it sees.")
@_changeable_options
@click.option("--secret-stdin", is_flag=True, help="Import another API's key, whose secret is on standard input.")
@click.option("--sha256", metavar="HEX", help="Import another API's key, by the hash of its secret.")
@config_option
def create(
    name: str, type_: Any, owners: Sequence[str], secret_stdin: bool, sha256: str | None, config: Path, **options: Any
) -> None:
    """Create a key, and print its secret. That is the only time it is shown. An import prints nothing."""
    from gapless.access.keys.key_settings import LONGEST_SECRET, owners_from_pairs

    given = sys.stdin.buffer.read(2 * LONGEST_SECRET).decode("utf-8-sig", "replace").strip() if secret_stdin else None
    with _keys(config) as keys:
        secret = keys.create(
            name, type=type_, owners=owners_from_pairs(owners), secret=given, sha256=sha256, **_given(options)
        )
    if secret and not secret_stdin:
        print(secret)


@group.command(epilog="Example: gapless key update acme --rate-limit 10000")
@_name_argument
@_changeable_options
@config_option
def update(name: str, config: Path, **options: Any) -> None:
    """Replace each setting that is given; an empty value clears a list. A key's type and owners never change."""
    if not (given := _given(options)):
        raise ConfigError("There is nothing to update.", hint="Give a setting; `--help` lists them.")
    with _keys(config) as keys:
        keys.update(name, **given)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value not in (None, ())}
    limit = given.get("rate_limit", "")  # text that is neither of these is passed on, and refused
    if limit.lower() == "none":
        given["rate_limit"] = None
    elif limit.isdecimal():
        given["rate_limit"] = int(limit[:20])  # twenty digits are too many already, and int() fails on thousands
    return given


@group.command("list", epilog="Example: gapless key list --owner company_id=7 --json")
@click.option("--owner", "owners", metavar="COLUMN=VALUE", multiple=True, help="Only the keys that have this owner.")
@click.option("--json", "as_json", is_flag=True, help="Print them as a JSON array.")
@config_option
def list_(owners: Sequence[str], as_json: bool, config: Path) -> None:
    """List the keys, without their secrets."""
    import json

    import msgspec

    from gapless.access.keys.key_settings import owners_from_pairs

    with _keys(config) as keys:
        found = keys.list(owners=owners_from_pairs(owners))
    if as_json:
        print(json.dumps(msgspec.to_builtins(found), indent=2))  # in ASCII, so no name can drive a terminal
    else:
        print_table(("NAME", "TYPE", "STATE", "OWNERS", "GRANTS", "RATE LIMIT", "EXPIRES"), [*map(_cells, found)])


def _cells(key: "KeyInfo") -> tuple[str, ...]:
    from gapless.access.keys.key_settings import owner_pairs

    return (
        key.name,
        key.type,
        key.state,
        " ".join(owner_pairs(key.owners)),
        " ".join([*(f"category={c}" for c in key.categories), *(f"table={t}" for t in key.tables), *key.scopes]),
        "none" if key.rate_limit is None else str(key.rate_limit),
        "never" if key.expires is None else f"{key.expires:%Y-%m-%dT%H:%M:%SZ}",
    )


@group.command(epilog="Example: gapless key rotate acme --grace 24h")
@_name_argument
@click.option("--grace", metavar="TIME", default="0s", show_default=True, help="How long the old secret still works.")
@config_option
def rotate(name: str, grace: str, config: Path) -> None:
    """Give a key a new secret, and print it. That is the only time it is shown."""
    with _keys(config) as keys:
        print(keys.rotate(name, grace=grace))


@group.command(epilog="Example: gapless key webhook acme https://acme.example/hooks/shop")
@_name_argument
@click.argument("url", required=False, help="Where to call.")
@click.option("--remove", is_flag=True, help="Stop calling.")
@config_option
def webhook(name: str, url: str | None, remove: bool, config: Path) -> None:
    """Call a URL when something changes that a key may see. Prints a new signing secret, this one time."""
    if (url is None) != remove:
        raise ConfigError("Give either a URL or --remove.", hint="`gapless key list --json` shows the present URL.")
    with _keys(config) as keys:
        if secret := keys.set_webhook(name, url):
            print(secret)


@group.command(epilog="Example: gapless key resume-webhooks acme")
@click.argument("names", metavar="[NAME]...", nargs=-1, help="The keys. With none, all keys.")
@config_option
def resume_webhooks(names: tuple[str, ...], config: Path) -> None:
    """Call webhooks again that were paused, by a 410 or because the store was copied."""
    with _keys(config) as keys:
        print(f"Webhooks resumed: {keys.resume_webhooks(*names)}")


@group.command(epilog="Example: gapless key disable acme")
@_name_argument
@config_option
def disable(name: str, config: Path) -> None:
    """Refuse a key until it is enabled again."""
    with _keys(config) as keys:
        keys.disable(name)


@group.command(epilog="Example: gapless key enable acme")
@_name_argument
@config_option
def enable(name: str, config: Path) -> None:
    """Accept a disabled key again."""
    with _keys(config) as keys:
        keys.enable(name)


@group.command(epilog="Example: gapless key delete acme")
@_name_argument
@config_option
def delete(name: str, config: Path) -> None:
    """Delete a key for good."""
    with _keys(config) as keys:
        keys.delete(name)
