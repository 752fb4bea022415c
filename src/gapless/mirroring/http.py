"""HTTP with one server: the secrets, retries, the rate limit, and the limits on a response."""

import hashlib
import logging
import math
import re
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import httpx2
import msgspec

from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.mirroring.responses import BrokenJSON, Params, Refusal, Response, http_date, shown

__all__ = ["Http", "Params", "Refusal", "Request", "Response", "parse_url", "shown"]

MAX_RESPONSE_BYTES = 256 * 2**20  # after decompression
SILENCE_SECONDS = 30.0
RESPONSE_SECONDS = 600.0
ATTEMPTS = 4
_MAX_REDIRECTS = 5
_LONGEST_IMPATIENT_WAIT = 60
_TIME_TO_SEND = 0.001  # seconds
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class Request:
    url: str  # which may be relative to the mirror's
    reply: Any = None  # the type of the JSON body. With one, a refusal is raised and broken JSON is asked for again.
    params: Params = field(default_factory=dict)  # for the query, or for the JSON body of a POST that has no `content`
    method: str = "GET"
    content: bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    secret_as: Literal["bearer", "x-api-key"] = "x-api-key"
    etag: str | None = None
    shared: bool = False  # other tables may ask the same, and one answer serves them all

    @property
    def identity(self) -> str:
        return repr((self.url, sorted(self.params.items()), self.etag))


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


class Http:
    """Sends the secret and the headers to the origin of `url`, and nothing anywhere else.

    A feed calls `get`, `post` or `request`. A `patient` client waits out any Retry-After.
    """

    def __init__(
        self, url: str, secret: str = "", headers: Mapping[str, str] | None = None, *, patient: bool = False
    ) -> None:
        if not (secret.isascii() and secret.isprintable()):
            raise ConfigError("The API key holds characters that HTTP cannot carry.", hint="Copy it again.")
        self._home = parse_url(url)
        self._secret = secret
        self._patient = patient
        self._skew = 0.0
        self._budget: _Budget | None = None
        self._headers, self._hidden = httpx2.Headers(), {secret}
        for name, value in (headers or {}).items():
            self.set_header(name, value)
        self.in_hand: dict[str, Response] = {}  # long polls' and shared answers, by their request's identity
        credentials = "\n".join([secret, *(f"{name}: {value}" for name, value in sorted(self._headers.items()))])
        self.fingerprint = hashlib.sha256(f"gapless mirror {credentials}".encode()).hexdigest()[:16]
        try:
            # Loading certificates is slow, and we never leave an http:// origin for one that has any.
            usual = {"Accept": "application/json", "User-Agent": "gapless"}
            limits = httpx2.Limits(max_connections=None)  # long polls must not hold up a run
            self._http = httpx2.Client(headers=usual, limits=limits, verify=self._home.scheme == "https")
        except (ValueError, ImportError, httpx2.InvalidURL):  # its message may quote the proxy's password
            raise ConfigError(
                "The proxy cannot be used.", hint="Check HTTP_PROXY, HTTPS_PROXY and ALL_PROXY."
            ) from None

    def close(self) -> None:
        self._http.close()

    def set_header(self, name: str, value: str) -> None:
        """For all later requests. Its value is taken for a secret."""
        if not (
            _HEADER_NAME.fullmatch(name) and isinstance(value, str) and value.strip().isprintable() and value.isascii()
        ):
            raise ConfigError(f"The header {name.partition(':')[0]!r} holds something that HTTP cannot carry.")
        self._headers[name] = value.strip()
        self.hide(value.strip().rpartition(" ")[2])  # without a scheme, such as "Bearer"

    def hide(self, secret: str) -> None:
        """Keep this text out of error messages, should the server repeat it."""
        self._hidden = self._hidden | {secret}

    def shown(self, url: httpx2.URL | str) -> str:
        """For a message: without its query, or any secret in its path."""
        return self._scrub(shown(url))

    def get(self, url: str, *, params: Params | None = None, headers: Mapping[str, str] | None = None) -> Response:
        return self.request("GET", url, params=params, headers=headers)

    def post(self, url: str, **options: Any) -> Response:
        return self.request("POST", url, **options)

    def request(
        self,
        method: str,
        url: str,
        *,
        params: Params | None = None,
        headers: Mapping[str, str] | None = None,
        json: Any = None,
        data: Params | None = None,
        content: bytes | str = b"",
    ) -> Response:
        """`params` go in the query. The body is `json`, the form `data`, or `content`. It may be sent again."""
        sent = httpx2.Headers()
        if json is not None:
            content, sent["Content-Type"] = msgspec.json.encode(json), "application/json"
        elif data is not None:
            content, sent["Content-Type"] = str(httpx2.QueryParams(data)), "application/x-www-form-urlencoded"
        sent.update(headers or {})
        body = content.encode() if isinstance(content, str) else content
        return self.send(Request(url, None, params or {}, method, body, sent, "bearer"))

    def now(self) -> float:
        """The time by the server's clock, to about a second, once it has answered."""
        return time.time() + self._skew

    def seconds_per_request(self) -> float:
        """The pace that makes the rate limit last until it resets, with a tenth left over for the key's other users."""
        if self._budget is None:
            return 0
        return min(max(self._budget.reset - self.now(), 0), 3600) / max(self._budget.remaining * 0.9, 1)

    def start(self, request: Request, *, wait: int = 0) -> Future[Response]:
        """Send in the background. Unlike an executor's, the thread does not keep an interrupted process waiting."""
        future: Future[Response] = Future()

        def send() -> None:
            try:
                future.set_result(self.send(request, wait=wait))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=send, daemon=True).start()
        # Decoding a page holds the GIL for long stretches. Let the request go out first, so that the server makes the
        # next page meanwhile.
        time.sleep(_TIME_TO_SEND)
        return future

    def send(self, request: Request, *, wait: int = 0) -> Response:
        """The answer, after retrying whatever may pass. `wait` makes it a long poll."""
        if wait:
            return self._with_retries(request, wait)
        response = self.in_hand.pop(request.identity, None) or self._with_retries(request, 0)
        if request.shared:
            self.in_hand[request.identity] = response
        return response

    def _with_retries(self, request: Request, wait: int) -> Response:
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
                    response = self._attempt(request, wait)
        except _Transient as fault:
            later = f"in {math.ceil(fault.retry_after)} seconds" if fault.retry_after else "later"
            raise TryAgainError(
                f"{self.shown(self._resolved(request))} {fault.reason}.", hint=f"Try again {later}."
            ) from None
        return response

    def _backoff(self, error: BaseException) -> bool | float:
        if not isinstance(error, _Transient):
            return False
        if not error.retry_after:
            return True
        return error.retry_after if self._patient or error.retry_after <= _LONGEST_IMPATIENT_WAIT else False

    def _resolved(self, request: Request) -> httpx2.URL:
        """The mirror's URL counts as a folder, whether or not it ends with a slash."""
        return self._home.copy_with(path=self._home.path.rstrip("/") + "/", query=None).join(request.url)

    def _attempt(self, request: Request, wait: int) -> Response:
        params = {name: value for name, value in request.params.items() if value is not None}
        params |= {"wait": wait} if wait else {}
        content, headers, asked_at = request.content, self._headers_for(request), time.time()
        try:
            url = self._resolved(request)
            if request.method == "POST" and content is None:
                content, headers["Content-Type"] = msgspec.json.encode(params), "application/json"
            elif params:
                url = url.copy_merge_params(params)
            answer, body = self._download(request.method, url, headers, content or None, wait)
        except httpx2.RequestError as error:
            reason = self._scrub(str(error) or type(error).__name__).rstrip(".")
            if "CERTIFICATE_VERIFY_FAILED" in reason:
                hint = "Name a private authority's certificate in SSL_CERT_FILE."
                raise GaplessError(f"{self.shown(url)} cannot be trusted: {reason}.", hint) from None
            raise _Transient(f"gave no complete answer: {reason}") from None
        except httpx2.InvalidURL:
            raise GaplessError(f"{shown(self._home)} gave a path or cursor that makes no valid URL.") from None
        self._note_headers(answer.headers)
        is_unchanged = answer.status_code == 304 and "If-None-Match" in headers
        refusal = None if answer.is_success or is_unchanged else self._refusal(request, answer, body)
        response = Response(answer, body, asked_at, refusal, request.etag if is_unchanged else None)
        if request.reply is not None and not is_unchanged:
            try:
                response.body = response.json(request.reply)
            except BrokenJSON as error:
                raise _Transient(error.reason) from None
        return response

    def _headers_for(self, request: Request) -> httpx2.Headers:
        headers = httpx2.Headers({"If-None-Match": request.etag} if request.etag else {})
        if self._secret and request.secret_as == "bearer":
            headers["Authorization"] = f"Bearer {self._secret}"
        elif self._secret:
            headers["X-API-Key"] = self._secret
        headers.update(self._headers)
        headers.update(request.headers)
        return headers

    def _download(
        self, method: str, url: httpx2.URL, headers: httpx2.Headers, content: bytes | None, wait: int
    ) -> tuple[httpx2.Response, bytes]:
        deadline, silence = time.monotonic() + RESPONSE_SECONDS, SILENCE_SECONDS + wait
        for _ in range(_MAX_REDIRECTS):
            if (url.scheme, url.host, url.port) != (self._home.scheme, self._home.host, self._home.port):
                raise GaplessError(
                    f"{self.shown(url)} is not on {shown(self._home.join('/'))}, so it was not sent the key.",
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
                        raise GaplessError(f"{self.shown(url)} sent more than {MAX_RESPONSE_BYTES >> 20} MiB at once.")
                    if time.monotonic() > deadline:
                        raise _Transient(f"took more than {RESPONSE_SECONDS:.0f} seconds over one answer")
                return response, b"".join(chunks)
        raise GaplessError(f"{self.shown(url)} redirects without end.")

    def _note_headers(self, headers: httpx2.Headers) -> None:
        with suppress(KeyError, ValueError):
            budget = _Budget(float(headers["X-RateLimit-Remaining"]), float(headers["X-RateLimit-Reset"]))
            self._budget = budget if all(map(math.isfinite, budget)) else None
        if (date := http_date(headers.get("Date", ""))) is not None:
            self._skew = date - time.time()

    def _refusal(self, request: Request, answer: httpx2.Response, body: bytes) -> Refusal:
        """Raises if the same request may do better later."""
        status, text = answer.status_code, self._scrub(body[:65536].decode(errors="replace"))
        said = f"answered {status} {httpx2.codes.get_reason_phrase(status)}{_explanation(text)}"
        is_spent = answer.headers.get("X-RateLimit-Remaining") == "0"
        throttles = status == 403 and (is_spent or "Retry-After" in answer.headers)  # as GitHub and Google do
        if status in (408, 429) or status >= 500 or throttles:
            seconds = self._seconds_until(answer.headers.get("Retry-After", ""))
            if is_spent and self._budget and "Retry-After" not in answer.headers:
                seconds = self._budget.reset - self.now()
            raise _Transient(said, min(seconds, 86400) if seconds > 0 else None)
        key = "the secret in the headers" if self._headers and not self._secret else "the API key in GAPLESS_API_KEY"
        hints = {401: f"Check {key}.", 403: f"Check {key}, and what it may read.", 404: "Check the URL."}
        return Refusal(f"{self.shown(answer.url)} {said}.", hints.get(status), status, text, request.params)

    def _seconds_until(self, retry_after: str) -> float:
        """The header holds a date or a number of seconds, which some servers give with a fraction."""
        try:
            return float(retry_after)
        except ValueError:
            return (http_date(retry_after) or 0) - self.now()

    def _scrub(self, text: str) -> str:
        for secret in sorted(self._hidden, key=len, reverse=True):
            text = text.replace(secret, "…") if len(secret) > 3 else text
        return text


def _explanation(text: str) -> str:
    """The sentence in an error's body, wherever the styles put it."""
    with suppress(msgspec.DecodeError, RecursionError):
        match msgspec.json.decode(text):
            case {"detail": str(said)} | {"error": {"message": str(said)} | str(said)} | {"message": str(said)}:
                return f": {said[:300].rstrip('.')}"
    return ""


# Without a handler, Python would print a cryptic line to stderr for each retry.
logging.getLogger("stamina").addHandler(logging.NullHandler())
