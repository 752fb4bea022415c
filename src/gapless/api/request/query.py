"""Query parameters."""

import re
from collections.abc import Collection
from datetime import date
from urllib.parse import parse_qsl

from gapless.api.request.errors import bad_parameter
from gapless.errors import nearest

MAX_WAIT = 60


def whole_number(text: str) -> int | None:
    """Digits and nothing else, where int() would also take "1_0" and " 1"."""
    return int(text.lstrip("0")[:30] or 0) if text.isascii() and text.isdigit() else None


class Query(dict[str, str]):
    def __init__(self, raw: bytes, known: Collection[str]) -> None:
        for name, value in parse_qsl(raw.decode(errors="replace"), keep_blank_values=True):
            if name not in known:  # a mistyped filter would otherwise return everything
                raise bad_parameter(name, f"Unknown parameter. {nearest(name[:200], known)}")
            if name in self:
                raise bad_parameter(name, "Given more than once.")
            self[name] = value

    @classmethod
    def of(cls, parameters: dict[str, str]) -> "Query":
        """For parameters that did not come in a URL."""
        query = cls(b"", ())
        query.update(parameters)
        return query

    def limit(self, default: int, most: int) -> int:
        limit = whole_number(self["limit"]) if "limit" in self else default
        if not limit or limit > most:
            raise bad_parameter("limit", f"Must be an integer from 1 to {most}.")
        return limit

    def wait(self) -> float:
        text = self.get("wait")
        if text is None:
            return 0
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) or float(text) > MAX_WAIT:
            raise bad_parameter("wait", f"Must be a number of seconds from 0 to {MAX_WAIT}.")
        return float(text)

    def date(self, name: str) -> bytes | None:
        if name not in self:
            return None
        try:
            if date.fromisoformat(self[name]).isoformat() == self[name]:
                return self[name].encode()
        except ValueError:
            pass
        raise bad_parameter(name, "Must be a date, written YYYY-MM-DD.")
