"""The operator's routes: the console, its data and the metrics."""

import asyncio
import hashlib
import time
from base64 import b64encode
from contextlib import suppress
from datetime import datetime
from functools import cache
from importlib.resources import files
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field
from starlette.responses import HTMLResponse, RedirectResponse, Response

from gapless.api.request.body import read_body
from gapless.api.request.call import Call
from gapless.api.request.errors import ApiError, json_response
from gapless.api.request.service import Service
from gapless.errors import GaplessError
from gapless.status import counters, history
from gapless.status.collecting import collect
from gapless.status.overview import Question, overview
from gapless.status.report import Report

_MAX_BODY = 2**17
_SCRIPTS = ["words.js", "plots.js", "lists.js", "report.js", "page.js"]


class _ConsoleRequest(Struct, forbid_unknown_fields=True):
    question: Question = field(default_factory=Question)
    recent: Annotated[datetime, Meta(tz=True)] | None = None  # a report that is as new as this will do


async def console(service: Service) -> Response:
    """The page holds no data, so it needs no key. It asks for one, and sends it in a header."""
    page, policy = _console()
    return HTMLResponse(page, headers={"Content-Security-Policy": policy, "Referrer-Policy": "no-referrer"})


async def to_console(service: Service) -> Response:
    """For a trailing slash. The address is relative, so that it holds behind any proxy."""
    return RedirectResponse("../console")


class Reports:
    """With many tables a report is slow. So one is made at a time, or pages and scrapes could take all the threads."""

    def __init__(self) -> None:
        self.last: Report | None = None
        self._last_began = 0.0
        self._making = asyncio.Lock()

    async def fresh(self, service: Service) -> Report:
        """One that was begun after this call. Callers that had to wait share it."""
        asked = time.monotonic()
        async with self._making:
            if not self.last or self._last_began < asked:
                began = time.monotonic()
                self.last, self._last_began = await service.in_thread(_report, service), began
            return self.last


async def console_data(reports: Reports, call: Call) -> Response:
    """It changes nothing. The page uses POST since the names that it sends would not fit in a URL."""
    _require_raw(call)
    try:
        request = msgspec.json.decode(await read_body(call.request, _MAX_BODY) or b"{}", type=_ConsoleRequest)
    except (ValueError, RecursionError):
        raise ApiError(400, "invalid_request", "This page does not fit the server. Load it again.") from None
    report = reports.last  # good enough to search, sort or page
    if not (report and request.recent and report.time >= request.recent):
        report = await reports.fresh(call.service)
    return json_response(await call.service.in_thread(_console_data, call.service, report, request.question))


async def metrics(reports: Reports, call: Call) -> Response:
    _require_raw(call)
    return await call.service.in_thread(_metrics, call.service, await reports.fresh(call.service))


def metrics_asleep() -> Response:
    """It takes no key, since only the store could check one."""
    from gapless.status import prometheus

    return Response(prometheus.render_asleep(), headers={"Cache-Control": "no-store"}, media_type=prometheus.MEDIA_TYPE)


def _require_raw(call: Call) -> None:
    if not call.key.raw:
        raise ApiError(403, "not_permitted", "This needs a raw key, since it shows every table and key.")
    call.query()


def _report(service: Service) -> Report:
    with suppress(GaplessError):  # the report will say that the store takes no writes
        service.recorder.flush()
    return collect(service.site)


def _console_data(service: Service, report: Report, question: Question) -> dict[str, Any]:
    return overview(report, question) | {"history": history.read(service.store)}


def _metrics(service: Service, report: Report) -> Response:
    from gapless.status import prometheus

    return Response(prometheus.render(report, counters.totals(service.store)), media_type=prometheus.MEDIA_TYPE)


@cache
def _console() -> tuple[str, str]:
    """The page with its style and script set in, and a policy that lets nothing else load or run."""
    folder = files(__package__) / "console"
    page = (folder / "page.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    for tag, names in (("style", ["style.css"]), ("script", _SCRIPTS)):
        text = "".join((folder / name).read_text("utf-8") for name in names)
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        policy += f"; {tag}-src 'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
    return page, f"{policy}; frame-ancestors 'none'"
