"""The ASGI application."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from gapless.api.request.call import STALE_HEADER
from gapless.api.request.errors import unavailable
from gapless.api.request.pipeline import Pipeline, new_request_id, route_path
from gapless.api.request.routes import Routes
from gapless.api.request.service import Service
from gapless.api.styles import shape
from gapless.config import Config, checks, read_config
from gapless.errors import GaplessError
from gapless.sequencer import Sequencer
from gapless.site import Site

log = logging.getLogger("gapless")

_TRACING = ("X-Request-Id", "traceparent", "tracestate")
_EXPOSED = ("ETag", "Retry-After", "X-Request-Id", "X-Snapshot-At", STALE_HEADER, "Date")
_EXPOSED_RATE = ("X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset")


def create_app(config: str | os.PathLike[str] | None = None) -> "Application":
    """The API that a configuration file describes, as an ASGI application to run or to mount under a prefix.

    A host passes no lifespan on to what it mounts, so enter it with `async with` in the host's own. Failing that, it
    starts with its first request.
    """
    settings = read_config(config)
    return Application(settings, partial(_prepared, settings))


def _prepared(config: Config) -> Sequencer:
    sequencer = Sequencer(Site(config, guest=True))
    try:
        sequencer.prepare()
    except BaseException:
        sequencer.close()
        raise
    return sequencer


class Application:
    def __init__(self, config: Config, open_sequencer: Callable[[], Sequencer]) -> None:
        for warning in checks.warnings(config):
            log.warning("%s", warning)
        self._open_sequencer = open_sequencer
        self._routes = Routes(config)
        self._pipeline: Pipeline | None = None
        self._starting = threading.Lock()
        self._lifespan = Router(lifespan=lambda _: self)
        self._http: ASGIApp = self._respond
        if config.cors_origins:
            self._http = CORSMiddleware(
                self._respond,
                allow_origins=config.cors_origins,
                allow_methods=("GET", "HEAD", "PATCH", "POST"),
                allow_headers=("Authorization", "X-API-Key", "If-None-Match", *_TRACING),
                expose_headers=_EXPOSED + _EXPOSED_RATE + shape.HEADERS,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._http if scope["type"] == "http" else self._lifespan)(scope, receive, send)

    def _release_waiting(self) -> None:
        """Answer every long poll now, since the server is about to stop."""
        if self._pipeline:
            self._pipeline.long_polls.release()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if pipeline := self._pipeline or await asyncio.to_thread(self._start):
            response = await pipeline.respond(request)
        else:
            route, _ = self._routes.find(route_path(request))
            response = route.wording(unavailable(), scope["path"], new_request_id())
        await response(scope, receive, send)

    def _start(self) -> Pipeline | None:
        with self._starting:
            try:
                if not self._pipeline:
                    pipeline = Pipeline(Service(self._open_sequencer()), self._routes)
                    pipeline.service.sequencer.start()
                    self._pipeline = pipeline
            except GaplessError as error:
                log.error("Cannot start: %s", error)
            return self._pipeline

    async def __aenter__(self) -> None:
        await asyncio.to_thread(self._start)

    async def __aexit__(self, *_: object) -> None:
        if pipeline := self._pipeline:
            self._pipeline = None
            pipeline.long_polls.close()
            await asyncio.to_thread(pipeline.service.close)
