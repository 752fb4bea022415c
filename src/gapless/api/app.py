"""The ASGI application."""

import logging
import os
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache, partial

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from gapless.api.admin import discovery, operating
from gapless.api.keeper import Keeper
from gapless.api.request.call import STALE_HEADER
from gapless.api.request.pipeline import route_path, unanswered
from gapless.api.styles import shape, sync
from gapless.config import Config, checks, read_config
from gapless.sequencer import starting
from gapless.site import Site

log = logging.getLogger("gapless")

_TRACING = ("X-Request-Id", "traceparent", "tracestate")
_EXPOSED = ("ETag", "Retry-After", "X-Request-Id", "X-Snapshot-At", STALE_HEADER, "Date")
_EXPOSED_RATE = ("X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset")
_PROBES = {"/_gapless/health": discovery.health_asleep, "/_gapless/metrics": operating.metrics_asleep}
_TRIES = 3


def create_app(config: str | os.PathLike[str] | None = None) -> "Application":
    """The API that a configuration file describes, as an ASGI application to run or to mount under a prefix.

    A host passes no lifespan on to what it mounts, so enter it with `async with` in the host's own. Failing that, it
    starts with its first request.
    """
    settings = read_config(config)
    return Application(settings, partial(_checked_site, settings))


def _checked_site(config: Config) -> Site:
    with closing(Site(config, guest=True)) as site:
        starting.check(site)
    return site  # which connects again as it is used


class Application:
    def __init__(self, config: Config, open_site: Callable[[], Site]) -> None:
        for warning in checks.warnings(config):
            log.warning("%s", warning)
        self._new_keeper = partial(Keeper, config, open_site)
        self._keeper = self._new_keeper()
        self._lifespan = Router(lifespan=lambda _: self)
        self._with_cors = lru_cache(maxsize=1)(partial(_with_cors, self._respond))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._with_cors(*self._keeper.config.cors_origins)(scope, receive, send)
        else:
            await self._lifespan(scope, receive, send)

    def _release_waiting(self) -> None:
        """Answer every long poll now, since the server is about to stop."""
        if pipeline := self._keeper.pipeline:
            pipeline.long_polls.release()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, keeper = Request(scope, receive), self._keeper
        path = route_path(request)
        if probe := _PROBES.get(path.removesuffix("/")):  # it neither wakes the server nor keeps it awake
            response = None if keeper.is_asleep else await self._answer(request, path)
            response = response or (probe() if keeper.is_asleep else None)
        else:
            with keeper.staying_awake():
                response = await self._answer(request, path)
        await (response or unanswered(request, keeper.routes))(scope, receive, send)

    async def _answer(self, request: Request, path: str) -> Response | None:
        """A read is made again if other settings have come into force meanwhile, since those may hide what it shows."""
        keeper, is_write = self._keeper, request.method not in ("GET", "HEAD") and path != sync.PATH
        pipeline = await keeper.current()
        for _ in range(_TRIES):
            if not pipeline:
                break
            with keeper.borrowing(pipeline) as is_lent:
                response = await pipeline.respond(request) if is_lent else None
            if response and is_write:
                return response
            # Another server may have heard of newer settings first, and read the table in under those.
            used, pipeline = pipeline, await keeper.current(in_doubt=bool(response and response.status_code == 503))
            if pipeline is used:
                return response
        return None

    async def __aenter__(self) -> None:
        with self._keeper.staying_awake():
            await self._keeper.current()

    async def __aexit__(self, *_: object) -> None:
        await self._keeper.close()
        self._keeper = self._new_keeper()  # a host's tests may enter it again


def _with_cors(app: ASGIApp, *origins: str) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "HEAD", "PATCH", "POST"),
        allow_headers=("Authorization", "X-API-Key", "If-None-Match", *_TRACING),
        expose_headers=_EXPOSED + _EXPOSED_RATE + shape.HEADERS,
    )
