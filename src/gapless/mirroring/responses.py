"""A server's answer, and the reading of its JSON."""

import re
from collections.abc import Mapping
from datetime import UTC
from decimal import Decimal
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
import msgspec

from gapless.errors import GaplessError, TryAgainError
from gapless.mirroring import nesting
from gapless.mirroring.values import is_float

Params = Mapping[str, Any]

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
# An escaped backslash and a whole pair are matched too, so that no part of them is mistaken for a lone half.
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(?P<lone>\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


class Refusal(GaplessError):
    """An answer that repeating the request will not change. A feed may know a way round it."""

    def __init__(
        self, message: str, hint: str | None, status: int = 0, text: str = "", params: Params | None = None
    ) -> None:
        super().__init__(message, hint)
        self.status, self.text, self.params = status, text, params or {}  # the last are the request's


class BrokenJSON(TryAgainError):
    def __init__(self, url: str, reason: str) -> None:
        super().__init__(f"{shown(url)} {reason}.", hint="Check the URL, or try again later.")
        self.reason = reason


class Response:
    """If the server refused, to read the body raises that error, so that no feed takes it for a page with no rows."""

    def __init__(
        self, answer: httpx2.Response, content: bytes, asked_at: float, refusal: Refusal | None, etag: str | None
    ) -> None:
        self.status_code, self.headers, self.links = answer.status_code, answer.headers, answer.links
        self.url = str(answer.url)
        self.asked_at = asked_at  # by our clock
        self.date = http_date(self.headers.get("Date", ""))
        self.stale = "Gapless-Stale-Since" in self.headers  # the server says that the answer is behind its source
        given = self.headers.get("ETag", "")
        self.etag = etag or (given if given and given.isascii() else None)
        self.body: Any = None  # if the request named its type
        self._content, self._refusal = content, refusal
        self._encoding = answer.encoding or "utf-8"

    def raise_for_status(self) -> None:
        if self._refusal:
            raise self._refusal

    @property
    def error_text(self) -> str:
        """The body of a refusal."""
        return self._refusal.text if self._refusal else ""

    @property
    def content(self) -> bytes:
        self.raise_for_status()
        return self._content

    @property
    def text(self) -> str:
        return self.content.decode(self._encoding)

    def json(self, type_: Any = Any) -> Any:
        """A number that no float holds exactly comes as a Decimal."""
        try:
            return nesting.decode(_without_lone_surrogates(self.content), type_, _exact_number)
        except msgspec.ValidationError as error:
            message = f"{shown(self.url)} answered in an unexpected shape: {error}."
            raise Refusal(message, "Check the URL and the style.") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            what = "a web page" if self._content.lstrip().startswith(b"<") else "broken JSON"
            raise BrokenJSON(self.url, f"answered with {what} where JSON was expected") from None


def shown(url: httpx2.URL | str) -> str:
    """A URL without the parts that could hold a secret."""
    return str(httpx2.URL(url).copy_with(query=None, fragment=None, userinfo=b""))


def http_date(text: str) -> float | None:
    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()  # the asctime form names no zone, and is UTC
    except (ValueError, OverflowError):
        return None


def _exact_number(digits: str) -> float | Decimal:
    is_short = len(digits) <= 15 and "e" not in digits.lower()  # a float keeps any 15 digits
    return float(digits) if is_short or is_float(digits) else Decimal(digits)


def _without_lone_surrogates(body: bytes) -> bytes:
    """JSON can spell half of an emoji, which no database can store as text. It becomes U+FFFD."""
    if b"\\" not in body or not _SURROGATE.search(body):  # the first test is ten times as fast
        return body
    return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape["lone"] else escape[0], body)
