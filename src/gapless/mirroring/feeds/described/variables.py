"""The values that a description takes from the environment, which are kept out of errors and checkpoints."""

import re
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote_plus

from gapless import settings
from gapless.mirroring.http import Http

_SMALL_NUMBER = re.compile(r"[0-9]{0,9}")  # is no secret, and a token could equal it by chance
_SECRET_NAME = re.compile(r"\w*(secret|token|key|password)", re.IGNORECASE)
_QUERY_VALUE = re.compile(r"(?<==)[^&#]+")


class Variables:
    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._written: set[str] = set()

    def expand(self, value: Any, setting: str = "", *, in_body: bool = False) -> Any:
        if isinstance(value, dict):
            return {name: self.expand(item, name, in_body=in_body or setting == "json") for name, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item) for item in value]
        if not isinstance(value, str):
            return value
        used = [found for found in settings.VARIABLE.finditer(value) if found["name"]]
        self._values |= {found["name"]: settings.expand(found[0]) for found in used}
        path, _, query = value.partition("?")
        is_request = setting in ("get", "post") and bool(query)
        for name, given in parse_qsl(query) if is_request else [(setting, value)]:  # a secret that is written out
            if _SECRET_NAME.fullmatch(name) and (is_request or in_body) and "${" not in given:
                self._written.add(given)
        if is_request:
            return f"{settings.expand(path)}?{settings.expand(query, _for_a_query)}"
        return settings.expand(value)

    def hide_from(self, http: Http) -> None:
        for value in {*self._values.values(), *self._written}:
            for spelling in (value, _for_a_query(value), quote_plus(value)):
                http.hide(spelling)

    def masked(self, url: str) -> str:
        """A link that is fit to store, though the server may have repeated a secret in its query."""
        secrets = {name: value for name, value in self._values.items() if not _SMALL_NUMBER.fullmatch(value)}
        names = {value: f"${{{name}}}" for name, value in secrets.items()}
        return _QUERY_VALUE.sub(lambda found: names.get(unquote_plus(found[0]), found[0]), url)

    def unmasked(self, url: str) -> str:
        """Only the description's own variables are filled in, whatever a server writes in a link."""
        return settings.VARIABLE.sub(
            lambda found: _for_a_query(self._values[found["name"]]) if found["name"] in self._values else found[0], url
        )


def _for_a_query(value: str) -> str:
    return quote(value, safe="")
