"""HTTP with one server: the secret, retries, the rate limit, and the limits on a response."""

import hashlib
import logging
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import httpx2
import msgspec

from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.mirroring import nesting

MAX_RESPONSE_BYTES = 256 * 2**20  # after decompression
SILENCE_SECONDS = 30.0
RESPONSE_SECONDS = 600.0
ATTEMPTS = 4
_MAX_REDIRECTS = 5
_LONGEST_IMPATIENT_WAIT = 60
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
# An escaped backslash and a whole pair are matched too, so that no part of them is mistaken for a lone half.
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(?P<lone>\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


Params = Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    url: str
    reply: Any  # the type that the body must have
    params: Params = field(default_factory=dict)
    bearer: bool = False
    etag: str | None = None
    post: bool = False  # the parameters go in a JSON body


@dataclass(frozen=True)
class Reply:
    body: Any  # None for 304 Not Modified
    etag: str | None
    date: float | None
    stale: bool  # the server says that the answer is behind its source


class Refusal(GaplessError):
    """An answer that repeating the request will not change. A style may know a way round it."""

    def __init__(self, message: str, hint: str | None = None, status: int = 0, text: str = "") -> None:
        super().__init__(message, hint)
        self.status, self.text = status, text


class _Budget(NamedTuple):
    remaining: float  # requests
    reset: float  # Unix seconds


class _Transient(Exception):
    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        self.reason, self.retry_after = reason, retry_after


def parse_url(text: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, UnicodeError):
        url = httpx2.URL(text)
        if url.userinfo:
            raise ConfigError("The URL holds a user name or password.", hint="Put the secret in GAPLESS_API_KEY.")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise ConfigError("The server's URL is malformed.", hint="Write it as https://HOST/PATH or http://HOST:PORT.")


def shown(url: httpx2.URL | str) -> str:
    """A URL without the parts that could hold a secret."""
    return str(httpx2.URL(url).copy_with(query=None, fragment=None, userinfo=b""))


class Client:
    """Sends the secret to the origin of `url` and nowhere else. A `patient` one waits out any Retry-After."""

    def __init__(self, url: str, secret: str, *, patient: bool = False) -> None:
        if not (secret.isascii() and secret.isprintable()):
            raise ConfigError("The API key holds characters that HTTP cannot carry.", hint="Copy it again.")
        self._home = parse_url(url)
        self._secret = secret
        self._patient = patient
        self._skew = 0.0
        self._budget: _Budget | None = None
        self.fingerprint = hashlib.sha256(f"gapless mirror {secret}".encode()).hexdigest()[:16]
        try:
            # Loading certificates is slow, and we never leave an http:// origin for one that has any.
            headers = {"Accept": "application/json", "User-Agent": "gapless"}
            limits = httpx2.Limits(max_connections=None)  # long polls must not hold up a run
            self._http = httpx2.Client(headers=headers, limits=limits, verify=self._home.scheme == "https")
        except (ValueError, ImportError, httpx2.InvalidURL):  # its message may quote the proxy's password
            raise ConfigError(
                "The proxy cannot be used.", hint="Check HTTP_PROXY, HTTPS_PROXY and ALL_PROXY."
            ) from None

    def close(self) -> None:
        self._http.close()

    def now(self) -> float:
        """The time by the server's clock, to about a second, once it has answered."""
        return time.time() + self._skew

    def seconds_per_request(self) -> float:
        """The pace that makes the rate limit last until it resets, with a tenth left over for the key's other users."""
        if self._budget is None:
            return 0
        return min(max(self._budget.reset - self.now(), 0), 3600) / max(self._budget.remaining * 0.9, 1)

    def send(self, request: Request, *, wait: int = 0) -> Reply:
        """The decoded reply, after retrying whatever may pass. `wait` makes it a long poll."""
        try:
            return self._attempt(request, wait)
        except _Transient as fault:
            first_fault = fault
        import stamina  # only now: a run that goes well should not pay for the import

        try:
            for attempt in stamina.retry_context(self._backoff, ATTEMPTS, timeout=None, wait_jitter=0.3):
                with attempt:
                    if attempt.num == 1:  # that attempt was made above, and stamina must pause after it
                        raise first_fault
                    reply = self._attempt(request, wait)
        except _Transient as fault:
            later = f"in {math.ceil(fault.retry_after)} seconds" if fault.retry_after else "later"
            raise TryAgainError(f"{shown(request.url)} {fault.reason}.", hint=f"Try again {later}.") from None
        return reply

    def _backoff(self, error: BaseException) -> bool | float:
        if not isinstance(error, _Transient):
            return False
        if not error.retry_after:
            return True
        return error.retry_after if self._patient or error.retry_after <= _LONGEST_IMPATIENT_WAIT else False

    def _attempt(self, request: Request, wait: int) -> Reply:
        params = {name: value for name, value in {**request.params, "wait": wait or None}.items() if value is not None}
        headers = {"If-None-Match": request.etag} if request.etag else {}
        if self._secret:
            headers |= {"Authorization": f"Bearer {self._secret}"} if request.bearer else {"X-API-Key": self._secret}
        try:
            url = httpx2.URL(request.url)
            if request.post:
                headers["Content-Type"] = "application/json"
            elif params:
                url = url.copy_merge_params(params)
            response, body = self._download(url, headers, msgspec.json.encode(params) if request.post else None, wait)
        except httpx2.RequestError as error:
            reason = self._scrub(str(error) or type(error).__name__).rstrip(".")
            if "CERTIFICATE_VERIFY_FAILED" in reason:
                hint = "Name a private authority's certificate in SSL_CERT_FILE."
                raise GaplessError(f"{shown(request.url)} cannot be trusted: {reason}.", hint) from None
            raise _Transient(f"gave no complete answer: {reason}") from None
        except httpx2.InvalidURL:
            raise GaplessError(f"{shown(self._home)} gave a path or cursor that makes no valid URL.") from None
        date, stale = self._note_headers(response.headers), "Gapless-Stale-Since" in response.headers
        if response.status_code == 304 and request.etag:
            return Reply(None, request.etag, date, stale)
        if not response.is_success:
            raise self._failure(response, body)
        etag = response.headers.get("ETag", "")
        return Reply(_decode(request, body), etag if etag and etag.isascii() else None, date, stale)

    def _download(
        self, url: httpx2.URL, headers: dict[str, str], content: bytes | None, wait: int
    ) -> tuple[httpx2.Response, bytes]:
        deadline = time.monotonic() + RESPONSE_SECONDS
        method, silence = "POST" if content else "GET", SILENCE_SECONDS + wait
        for _ in range(_MAX_REDIRECTS):
            if (url.scheme, url.host, url.port) != (self._home.scheme, self._home.host, self._home.port):
                raise GaplessError(
                    f"{self._scrub(shown(url))} is not on {shown(self._home.join('/'))}, so it was not sent the key.",
                    hint="If you trust that address, give it as the URL.",
                )
            with self._http.stream(method, url, headers=headers, content=content, timeout=silence) as response:
                if response.next_request:
                    url = response.next_request.url
                    continue
                chunks, size = [], 0
                for chunk in response.iter_bytes():
                    chunks.append(chunk)
                    size += len(chunk)
                    if size > MAX_RESPONSE_BYTES:
                        raise GaplessError(f"{shown(url)} sent more than {MAX_RESPONSE_BYTES >> 20} MiB at once.")
                    if time.monotonic() > deadline:
                        raise _Transient(f"took more than {RESPONSE_SECONDS:.0f} seconds over one answer")
                return response, b"".join(chunks)
        raise GaplessError(f"{shown(url)} redirects without end.")

    def _note_headers(self, headers: httpx2.Headers) -> float | None:
        with suppress(KeyError, ValueError):
            budget = _Budget(float(headers["X-RateLimit-Remaining"]), float(headers["X-RateLimit-Reset"]))
            self._budget = budget if all(map(math.isfinite, budget)) else None
        date = _http_date(headers.get("Date", ""))
        if date is not None:
            self._skew = date - time.time()
        return date

    def _failure(self, response: httpx2.Response, body: bytes) -> Exception:
        status, text = response.status_code, self._scrub(body[:65536].decode(errors="replace"))
        said = f"answered {status} {httpx2.codes.get_reason_phrase(status)}{_explanation(text)}"
        if status in (408, 429) or status >= 500:
            seconds = self._seconds_until(response.headers.get("Retry-After", ""))
            return _Transient(said, min(seconds, 86400) if seconds > 0 else None)
        hints = {
            401: "Check the API key in GAPLESS_API_KEY.",
            403: "Check the API key in GAPLESS_API_KEY, and what it may read.",
            404: "Check the URL.",
        }
        return Refusal(f"{shown(response.url)} {said}.", hints.get(status), status, text)

    def _seconds_until(self, retry_after: str) -> float:
        """The header holds a date or a number of seconds, which some servers give with a fraction."""
        try:
            return float(retry_after)
        except ValueError:
            return (_http_date(retry_after) or 0) - self.now()

    def _scrub(self, text: str) -> str:
        return text.replace(self._secret, "…") if len(self._secret) > 3 else text


def _decode(request: Request, body: bytes) -> Any:
    try:
        return nesting.decode(_without_lone_surrogates(body), request.reply)
    except msgspec.ValidationError as error:
        hint = "Check the URL and the style."
        raise Refusal(f"{shown(request.url)} answered in an unexpected shape: {error}.", hint) from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        what = "a web page" if body.lstrip().startswith(b"<") else "broken JSON"
        raise _Transient(f"answered with {what} where JSON was expected") from None


def _without_lone_surrogates(body: bytes) -> bytes:
    """JSON can spell half of an emoji, which no database can store as text. It becomes U+FFFD."""
    if b"\\" not in body or not _SURROGATE.search(body):  # the first test is ten times as fast
        return body
    return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape["lone"] else escape[0], body)


def _explanation(text: str) -> str:
    """The sentence in an error's body, wherever the styles put it."""
    with suppress(msgspec.DecodeError, RecursionError):
        match msgspec.json.decode(text):
            case {"detail": str(said)} | {"error": {"message": str(said)} | str(said)} | {"message": str(said)}:
                return f": {said[:300].rstrip('.')}"
    return ""


def _http_date(text: str) -> float | None:
    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()  # the asctime form names no zone, and is UTC
    except (ValueError, OverflowError):
        return None


# Without a handler, Python would print a cryptic line to stderr for each retry.
logging.getLogger("stamina").addHandler(logging.NullHandler())
