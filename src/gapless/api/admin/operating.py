"""The operator's routes: the console, its data and the metrics."""

import hashlib
from base64 import b64encode
from contextlib import suppress
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse, Response

from gapless.api.request.call import Call
from gapless.api.request.errors import ApiError, json_response
from gapless.api.request.service import Service
from gapless.errors import GaplessError
from gapless.status import counters, history
from gapless.status.collecting import collect
from gapless.status.report import Report


async def console(service: Service) -> Response:
    """The page holds no data, so it needs no key. It asks for one, and sends it in a header."""
    page, policy = _console()
    return HTMLResponse(page, headers={"Content-Security-Policy": policy, "Referrer-Policy": "no-referrer"})


async def console_data(call: Call) -> Response:
    report = await _report(call)
    return json_response({"status": report, "history": await call.service.in_thread(history.read, call.service.store)})


async def metrics(call: Call) -> Response:
    report = await _report(call)
    return await call.service.in_thread(_metrics, call.service, report)


async def _report(call: Call) -> Report:
    if not call.key.raw:
        raise ApiError(403, "not_permitted", "This needs a raw key, since it shows every table and key.")
    call.query()
    with suppress(GaplessError):  # the report will say that the store takes no writes
        await call.service.in_thread(call.service.recorder.flush)
    return await call.service.in_thread(collect, call.service.site)


def _metrics(service: Service, report: Report) -> Response:
    from gapless.status import prometheus

    return Response(prometheus.render(report, counters.totals(service.store)), media_type=prometheus.MEDIA_TYPE)


@cache
def _console() -> tuple[str, str]:
    """The page with its style and script set in, and a policy that lets nothing else load or run."""
    folder = files(__package__) / "console"
    page = (folder / "page.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    for tag, names in (("style", ["style.css"]), ("script", ["plots.js", "page.js"])):
        text = "".join((folder / name).read_text("utf-8") for name in names)
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        policy += f"; {tag}-src 'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
    return page, f"{policy}; frame-ancestors 'none'"
