"""What one answer says, by the places that a description names. It refuses to guess at any that is not there."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import httpx2
import msgspec
from msgspec import Raw
from msgspec.json import Decoder, encode

from gapless.errors import GaplessError
from gapless.mirroring.feeds.described.model import TableSettings, listed
from gapless.mirroring.feeds.described.places import Fields, choices, find, looks_like, opened, places_in
from gapless.mirroring.http import Response

_ENTRIES = Decoder(list[dict[str, Raw]] | None)


class Answer:
    def __init__(self, response: Response, table: TableSettings, shown: str) -> None:
        self.response, self._table, self._shown = response, table, shown
        self._raw = Raw(b"null")
        if response.status_code < 300:
            self._raw = response.json(Raw)
        else:  # a test may look into a refusal
            with suppress(msgspec.DecodeError, RecursionError):
                self._raw = msgspec.json.decode(response.error_text, type=Raw)
        self._body = opened(self._raw)

    def find(self, place: str) -> Raw | None:
        if not place.startswith("header:"):
            return find(self._body, place)
        value = self.response.headers.get(place.removeprefix("header:").strip())
        return None if value is None else Raw(encode(value))

    def require(self, setting: str, place: str) -> Raw:
        if (raw := self.find(place)) is None:
            raise self.lacks(setting, place)
        return raw

    def optional(self, setting: str, place: str) -> Raw | None:
        """For a place that servers leave out when it is empty. It is an error only beside one that looks like it."""
        if (raw := self.find(place)) is None and any(looks_like(place, other) for other in self._unclaimed(place)):
            raise self.lacks(setting, place)
        return raw

    def lacks(self, setting: str, place: str) -> GaplessError:
        hint = choices(place, self._places(place))
        if isinstance(self._body, list) and not place.startswith("header:"):
            hint = "It is a list." + (" Leave `rows` out." if setting == "rows" else "")
        return self.error(f"has no {place!r}, which `{setting}` names", hint)

    def error(self, problem: str, hint: str | None = None) -> GaplessError:
        return GaplessError(f"The answer from {self._shown} {problem}.", hint)

    def _places(self, like: str = "") -> dict[str, Any]:
        if like.startswith("header:"):
            return {f"header:{name}": value for name, value in self.response.headers.items()}
        return dict(places_in(self._body))

    def _unclaimed(self, like: str = "") -> dict[str, Any]:
        """The places that no setting names."""
        table = self._table
        named = [*listed(table.rows), table.deleted, table.more, table.done, table.total, table.pages.place]
        named.append(table.token and table.token.place)
        return {place: value for place, value in self._places(like).items() if place not in named}

    @cached_property
    def _lists(self) -> list[list[dict[str, Raw]] | None]:
        """For each place of `rows` that is there."""
        places = listed(self._table.rows)
        found = [(place, self.optional("rows", place)) for place in places] or [("", self._raw)]
        lists = []
        for place, raw in found:
            try:
                lists += [] if raw is None else [_ENTRIES.decode(raw)]
            except msgspec.ValidationError:
                what = f"has no list of objects at {place!r}" if place else "is not a list of objects"
                raise self.error(what, f"Name their place in `rows`. {choices(place, self._places())}") from None
        return lists

    @cached_property
    def entries(self) -> list[Fields]:
        return [entry for entries in self._lists for entry in entries or ()]

    @property
    def has_list(self) -> bool:
        return any(entries is not None for entries in self._lists)

    @property
    def has_null_list(self) -> bool:
        """That is how some servers write an empty one."""
        return bool(self._lists) and not self.has_list

    @property
    def has_other_list(self) -> bool:
        """Whether there are objects at a place that the description does not name."""
        lists = (value for value in self._unclaimed().values() if isinstance(value, list) and value)
        return any(isinstance(opened(value[0]), dict) for value in lists)

    def lacks_rows(self) -> GaplessError:
        if places := listed(self._table.rows):
            return self.error(f"has no list at {places[0]!r}, which `rows` names", self.lacks("rows", places[0]).hint)
        return self.error("is not a list of objects")

    @cached_property
    def deleted(self) -> list[Raw]:
        place = self._table.deleted
        raw = self.optional("deleted", place) if place else None
        if not isinstance(keys := None if raw is None else opened(raw), list | None):
            raise self.error(f"has no list at {place!r}, which `deleted` names")
        return keys or []

    @cached_property
    def total(self) -> int | None:
        if (place := self._table.total) is None:
            return None
        value = opened(self.require("total", place))
        if not str(value).isdecimal():
            raise self.error(f"has no count at {place!r}, which `total` names")
        return int(value)

    @cached_property
    def token(self) -> Raw | None:
        token = self._table.token
        raw = self.find(token.place) if token else None
        return None if raw is None or opened(raw) in (None, "") else raw

    @cached_property
    def has_more(self) -> bool | None:
        """None if the description has no setting that says."""
        table = self._table
        if table.more:
            return self._flag("more", table.more)
        if table.done is None:
            return None
        if self.entries and self.optional("done", table.done) is None:  # a server may leave it out until it is true
            return True
        return not self._flag("done", table.done)

    def _flag(self, setting: str, place: str) -> bool:
        value = opened(self.require(setting, place))
        if isinstance(value, str):  # as in a header
            with suppress(msgspec.DecodeError):
                value = msgspec.json.decode(value.lower())
        if not isinstance(value, bool | int | float | None):
            raise self.error(f"has neither true, false nor a number at {place!r}, which `{setting}` names")
        return bool(value and value > 0)

    def link(self, setting: str, target: Any) -> str:
        """A URL that the answer gives, which may be relative to its own."""
        with suppress(httpx2.InvalidURL):
            if isinstance(target, str):
                return str(httpx2.URL(self.response.url).join(target))
        raise self.error(f"has no URL at the place that `{setting}` names", "If that is a cursor, give its `param`.")

    @cached_property
    def fingerprint(self) -> int:
        return hash(encode([self.entries, self.deleted]))
