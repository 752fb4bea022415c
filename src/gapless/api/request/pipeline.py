"""The way of every request: key, rate, then its handler, which checks permission and parameters."""

import logging
import secrets
import time
from collections.abc import Collection

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gapless.api.auth.authenticate import Authenticator, credential, rate_headers
from gapless.api.request.access_log import AccessLog, LogEntry, logs_every_request, write_line
from gapless.api.request.call import Call
from gapless.api.request.compression import compress
from gapless.api.request.errors import ApiError, unavailable
from gapless.api.request.long_poll import LongPolls
from gapless.api.request.routes import OPEN, UNKNOWN, Route, Routes, not_found
from gapless.api.request.sending import LargeResponse
from gapless.api.request.service import Service
from gapless.api.styles.table_changes import category_unavailable
from gapless.errors import GaplessError

log = logging.getLogger("gapless")

MAX_URL = 16384
_SHORTEST_FREE_WAIT = 0.5  # seconds. Without it, a client could ask in a tight loop and never be counted.


def route_path(request: Request) -> str:
    """The path below wherever the application is mounted."""
    return str(request.scope["path"]).removeprefix(request.scope.get("root_path", ""))


def unanswered(request: Request, routes: Routes) -> Response:
    """For a server that has no pipeline at present, as when it cannot reach its store."""
    path = route_path(request)
    route, rest = routes.find(path)
    log_entry, headers = _begin(request, path, route, rest)
    response = route.wording(unavailable(), request.scope["path"], log_entry.id)
    response.headers.update(headers)
    if logs_every_request():
        write_line(log_entry, response.status_code)
    return response


def _begin(request: Request, path: str, route: Route, rest: str) -> tuple[LogEntry, dict[str, str]]:
    """What will be logged, and the headers that any answer has."""
    known = path.removesuffix(rest) if route is not UNKNOWN or path in OPEN else "unknown"
    log_entry = LogEntry(f"req_{secrets.token_hex(10)}", request.method, known, time.monotonic())
    log_entry.note_ids(request.headers, credential(request.headers))
    request_id = log_entry.their_id or log_entry.id
    return log_entry, {"X-Request-Id": request_id, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


def _require(method: str, methods: Collection[str]) -> None:
    if method not in methods:
        allowed = ", ".join([*methods, "HEAD"] if "GET" in methods else methods)
        raise ApiError(405, "invalid_request", f"This path takes {allowed}.", headers={"Allow": allowed})


class Pipeline:
    def __init__(self, service: Service, routes: Routes) -> None:
        self.service = service
        self._authenticator = Authenticator(service)
        self.long_polls = LongPolls(service, self._authenticator)
        self._routes = routes
        self._access_log = AccessLog(service.recorder)

    async def respond(self, request: Request) -> Response:
        path = route_path(request)
        route, rest = self._routes.find(path)
        log_entry, headers = _begin(request, path, route, rest)
        try:
            response = await self._handle(request, log_entry, path, route, rest, headers)
            await compress(response, request.headers.get("accept-encoding", ""), self.service)
        except ClientDisconnect:
            response = Response(status_code=499)
        except Exception as error:
            refusal = error if isinstance(error, ApiError) else self._failure(error, request, log_entry)
            response = route.wording(refusal, request.scope["path"], log_entry.id)
            log_entry.refusal = refusal.code if refusal is error and path not in OPEN else None
            log_entry.reason = refusal.reason
        self._access_log.end(log_entry, response.status_code)
        present = {name for name, _ in response.raw_headers}
        for name, value in headers.items():
            if (raw := name.lower().encode()) not in present:
                response.raw_headers.append((raw, value.encode()))
        return response

    async def _handle(
        self, request: Request, log_entry: LogEntry, path: str, route: Route, rest: str, headers: dict[str, str]
    ) -> Response:
        if len(path) + len(request.scope["query_string"]) > MAX_URL:
            raise ApiError(414, "invalid_request", f"The URL is longer than {MAX_URL} bytes.")
        method = "GET" if request.method == "HEAD" else request.method
        if path in OPEN:
            _require(method, ["GET"])
            return await OPEN[path](self.service)
        secret = credential(request.headers)
        if route is UNKNOWN and not secret and not path.startswith("/v1/"):
            raise not_found()

        key = log_entry.key = await self._authenticator.identify(secret)
        usage = await self._authenticator.count(key)
        headers |= rate_headers(key, usage)
        if route is UNKNOWN:
            raise not_found()
        _require(method, route.handlers)
        call = Call(self.service, self._authenticator, self.long_polls, request, log_entry, secret, key, rest)
        try:
            response = await route.handlers[method](call)
        finally:  # a 404 can come from a stale table too
            headers |= call.stale_headers()
        # An app holds a long poll open for each of its shapes, all day. Those that bring nothing are free.
        if log_entry.long_poll and log_entry.idle and time.monotonic() - log_entry.began >= _SHORTEST_FREE_WAIT:
            headers |= rate_headers(key, await self._authenticator.give_back(key, usage))
        if isinstance(response, LargeResponse) and method != "PATCH" and not response.admit(key.id):
            message = "This key has several large answers that it has not finished reading."
            raise ApiError(429, "rate_limited", message, headers={"Retry-After": "2"})
        return response

    def _failure(self, error: Exception, request: Request, log_entry: LogEntry) -> ApiError:
        """The cause goes to the log alone: a database's message can quote hidden columns."""
        expected = isinstance(error, GaplessError)
        log.error("%s failed: %s", log_entry.ids, error, exc_info=not expected)
        if not expected:
            return ApiError(500, "internal_error", f"Something went wrong. The log has it under {log_entry.id}.")
        if route_path(request) == "/v1/changes" and "category" in request.query_params:
            return category_unavailable()
        return unavailable()
