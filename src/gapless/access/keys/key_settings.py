"""A key's settings as a user gives them, in Python, in JSON or on the command line, checked and made fit to store."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, timedelta
from typing import Any
from uuid import UUID

from gapless.access.keys.api_keys import SHORTEST_SECRET, digest
from gapless.access.rules.owners import values as owner_values
from gapless.clock import DAY, micros, parse_timestamp
from gapless.config import Config
from gapless.config.checks import check_scopes
from gapless.config.model import MAX_RATE_LIMIT, Duration
from gapless.errors import ConfigError, nearest

Owners = dict[str, str | list[str]]

CHANGEABLE = ("scopes", "categories", "tables", "expires", "rate_limit", "disabled")
MAX_NAME = 200
LONGEST_SECRET = 4096

_FIXED = ("name", "type", "owners")
_FURTHEST = 365_000 * DAY  # an expiry beyond this could not be printed


class BadSettingError(ConfigError):
    """The command line and HTTP each name the setting in their own way."""

    def __init__(self, setting: str, reason: str) -> None:
        super().__init__(f"{setting}: {reason}")
        self.setting = setting
        self.reason = reason


def changeable(given: Mapping[str, object], config: Config, now: int) -> dict[str, Any]:
    """The same settings, as fields of an ApiKey."""
    return {setting: _field(setting, value, config, now) for setting, value in given.items()}


def _field(setting: str, value: object, config: Config, now: int) -> object:
    match setting:
        case "scopes" | "categories" | "tables":
            return _grants(setting, value, config)
        case "expires":
            return _expiry(value, now)
        case "rate_limit":
            if value is not None and not (type(value) is int and 0 < value <= MAX_RATE_LIMIT):
                raise BadSettingError(setting, "Must be a positive whole number of requests an hour, or none.")
            return value
        case "disabled":
            if type(value) is not bool:
                raise BadSettingError(setting, "Must be true or false.")
            return value
    if setting in _FIXED:
        raise BadSettingError(setting, "A key's name, type and owners never change. Create another key.")
    raise BadSettingError(setting, f"Unknown setting. {nearest(setting[:200], CHANGEABLE)}")


def _grants(setting: str, value: object, config: Config) -> list[str]:
    if not isinstance(value, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in value):
        raise BadSettingError(setting, "Must be a list of strings.")
    names = sorted(set(value) - {""})
    try:
        if setting == "scopes":
            check_scopes(names)
        elif setting == "tables":
            config.select(names)
    except ConfigError as error:
        raise BadSettingError(setting, str(error)) from None
    return names


def _expiry(value: object, now: int) -> int | None:
    text = value.isoformat() if isinstance(value, date) else value
    if text is None or (isinstance(text, str) and text.lower() == "never"):
        return None
    instant = parse_timestamp(text if len(text) > 10 else f"{text}T00:00") if isinstance(text, str) else None
    if instant is None and (span := _span(value)) is not None:
        instant = now + span
    if instant is None:
        raise BadSettingError("expires", "Must be a time like 2030-01-31T12:00:00Z, a duration like 90d, or never.")
    return max(0, min(instant, now + _FURTHEST))


def grace(value: object) -> int:
    span = _span(value)
    if span is None:
        raise BadSettingError("grace", "Must be a duration like 0s, 15m, 24h or 7d.")
    return min(span, _FURTHEST)


def _span(value: object) -> int | None:
    if isinstance(value, timedelta):
        return micros(value.total_seconds()) if value >= timedelta() else None
    if isinstance(value, str) and re.fullmatch(r"0 ?[smhd]?", value.lower()):  # a Duration is never zero
        return 0
    with suppress(ValueError):
        return micros(Duration.parse(value))
    return None


def name(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or len(value) > MAX_NAME or "\0" in value:
        raise BadSettingError("name", f"Must be text of 1 to {MAX_NAME} characters.")
    return value


def imported_digest(secret: object, sha256: object) -> bytes:
    """Of a secret that was made elsewhere, given as itself or as its hash. No message repeats either."""
    if secret is None:
        if not (isinstance(sha256, str) and re.fullmatch(r"[0-9a-fA-F]{64}", sha256)):
            raise BadSettingError("sha256", "Must be the 64 hexadecimal digits of the secret's SHA-256, with no salt.")
        if bytes.fromhex(sha256) in (digest(""), digest("\n")):
            raise BadSettingError("sha256", "That is the hash of an empty text.")
        return bytes.fromhex(sha256)
    if sha256 is not None:
        raise BadSettingError("sha256", "Give the secret or its hash, and not both.")
    if not (isinstance(secret, str) and SHORTEST_SECRET <= len(secret) <= LONGEST_SECRET):
        raise BadSettingError("secret", f"Must be text of {SHORTEST_SECRET} to {LONGEST_SECRET:,} characters.")
    if not re.fullmatch(r"[!-~]+", secret):
        raise BadSettingError("secret", "Must be one line of ASCII with no spaces, since it travels in a header.")
    return digest(secret)


def owners(given: object) -> Owners:
    """An owner with no value is refused, since to drop it would make a key that reads more."""
    if not isinstance(given, Mapping) or not all(owner and isinstance(owner, str) for owner in given):
        raise BadSettingError("owners", 'Must give the value of each owner by its name, as in {"company_id": 7}.')
    checked: Owners = {}
    for owner, value in given.items():
        values = value if isinstance(value, list | tuple | set | frozenset) else [value]
        if not values or not all(map(_is_owner_value, values)):
            raise BadSettingError("owners", f"{owner!r} must be a string or an integer, or a list of those, not empty.")
        try:
            texts = owner_values(map(str, values))
        except ConfigError as error:
            raise BadSettingError("owners", str(error)) from None
        checked[owner] = texts if len(texts) > 1 else texts[0]
    return checked


def _is_owner_value(value: object) -> bool:
    return isinstance(value, str | int | UUID) and not isinstance(value, bool) and value != ""


def owners_from_pairs(pairs: Iterable[str]) -> dict[str, list[str]]:
    """From NAME=VALUE, as the command line and a query have them."""
    found: dict[str, list[str]] = {}
    for pair in pairs:
        owner, _, value = pair.partition("=")
        if not (owner and value):
            raise BadSettingError("owners", f"Must be written COLUMN=VALUE, as in company_id=7, not {pair!r}.")
        found.setdefault(owner, []).append(value)
    return found


def owner_pairs(owners: Mapping[str, str | list[str]]) -> list[str]:
    """As NAME=VALUE, once for each value."""
    lists = {owner: [value] if isinstance(value, str) else value for owner, value in owners.items()}
    return [f"{owner}={value}" for owner, values in lists.items() for value in values]
