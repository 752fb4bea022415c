"""`prefixes` and `strings`: between a value as it would be rendered, such as 42, and as it is published, "txn_42"."""

import re
from decimal import Decimal
from typing import Any

import msgspec

from gapless.config.spec import Column, Spelling

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,999}")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")


def spell(rendered: bytes, prefix: str) -> str | None:
    """The published text of a value's JSON."""
    if rendered == b"null":
        return None
    return prefix + (msgspec.json.decode(rendered, type=str) if rendered.startswith(b'"') else rendered.decode())


def to_source(column: Column, published: Any) -> Any:
    """The value that a published one stands for, with fractions as Decimal. Raises ValueError if it is misspelled."""
    if column.spelling is None or published is None:
        return published
    text = _without_prefix(published, column.spelling)
    if not _is_bare(text, column.spelling):
        return text
    if text in ("true", "false"):
        return text == "true"
    return int(text) if _INTEGER.fullmatch(text) else Decimal(text)


def respell(rendered: bytes, before: Spelling | None, now: Spelling | None) -> bytes:
    """The JSON of a stored value, under new settings."""
    if before and rendered != b"null":
        text = _without_prefix(msgspec.json.decode(rendered), before)
        rendered = text.encode() if _is_bare(text, before) else msgspec.json.encode(text)
    return msgspec.json.encode(spell(rendered, now.prefix)) if now else rendered


def _without_prefix(published: Any, spelling: Spelling) -> str:
    if not (isinstance(published, str) and published.startswith(spelling.prefix)):
        raise ValueError(
            f"Must be a string that starts with '{spelling.prefix}'." if spelling.prefix else "Must be a string."
        )
    return published.removeprefix(spelling.prefix)


def _is_bare(text: str, spelling: Spelling) -> bool:
    """Whether the value would be rendered without quotes."""
    if spelling.type == "boolean":
        return text in ("true", "false")
    return spelling.type in ("integer", "float", "decimal", "any") and bool(_NUMBER.fullmatch(text))
