"""`GET /_gapless/shape`: Electric's read protocol, as a sync run over one table.

An offset is a sync checkpoint, with the run's cursor if it is in the middle of one. A handle names one client's copy,
and says how its columns are typed. A 409 tells the client to drop that copy and start another.
"""

import hashlib
import re
import secrets
from functools import partial
from typing import NamedTuple

from starlette.responses import Response

from gapless.api.request.answering import Answer, answer_or_wait
from gapless.api.request.call import Call
from gapless.api.request.errors import bad_parameter, encode, json_response
from gapless.api.request.query import Query
from gapless.api.styles import sync_run
from gapless.api.styles.cursors import BadSealError
from gapless.api.styles.shape_messages import MUST_REFETCH, UP_TO_DATE, Messages, MistypedError
from gapless.api.styles.sync_run import PageSize, RunLostError, RunPage
from gapless.api.styles.sync_tables import Directory, Wanted
from gapless.config.spec import Layout

PATH = "/_gapless/shape"
HEADERS = ("electric-handle", "electric-offset", "electric-schema", "electric-cursor", "electric-up-to-date")
PAGE = PageSize(rows=2000, bytes=4 * 2**20)  # small, since each value is converted in Python
LIVE_SECONDS = 20

_IGNORED = ("replica", "cursor", "expired_handle", "cache-buster")
_REFUSED = {
    "where": "Pass one of the table's filters as a parameter of its own.",
    "params": "Pass one of the table's filters as a parameter of its own.",
    "columns": "A shape has all the published fields.",
    "subset__": "Subsets are not offered. In TanStack DB, use the default syncMode, eager.",
    "live_sse": "Server-sent events are not offered. Turn liveSse off.",
    "experimental_live_sse": "Server-sent events are not offered. Turn liveSse off.",
}
PARAMETERS = ("table", "offset", "handle", "live", "log", *_IGNORED)


class _Handle(NamedTuple):
    copy: str  # random, since a client refuses a handle that it has been told to drop
    columns: str  # a digest of the layout
    mixed: int  # a bit for each column that has turned out to hold values of several types

    def __str__(self) -> str:
        return f"{self.copy}-{self.columns}-{self.mixed:x}"

    @classmethod
    def parse(cls, text: str) -> "_Handle":
        parts = re.fullmatch(r"([0-9a-f]{16})-([0-9a-f]{12})-([0-9a-f]{1,1000})", text)
        return cls(parts[1], parts[2], int(parts[3], 16)) if parts else cls("", "", 0)

    def renewed(self, layout: Layout | None = None) -> "_Handle":
        """For a new copy. It keeps what was learnt of the columns, for as long as they are the same."""
        columns = _digest(layout) if layout else self.columns
        return _Handle(secrets.token_hex(8), columns, self.mixed if columns == self.columns else 0)

    def mixing(self, layout: Layout, fields: set[str]) -> "_Handle":
        bits = sum(1 << n for n, column in enumerate(layout.columns) if column.field in fields)
        return self._replace(mixed=self.mixed | bits)

    def messages(self, layout: Layout) -> Messages:
        return Messages(layout, [column.field for n, column in enumerate(layout.columns) if self.mixed >> n & 1])


def _digest(layout: Layout) -> str:
    return hashlib.sha256(encode([[c.field, c.type] for c in layout.columns])).hexdigest()[:12]


async def respond(directory: Directory, call: Call) -> Response:
    parameters = call.request.query_params
    if "table" not in parameters:
        raise bad_parameter("table", "Required: a name from /_gapless/feeds.")
    wanted = directory.admit(call, parameters["table"], "table")
    for name in parameters:
        if remedy := _REFUSED.get("subset__" if name.startswith("subset__") else name):
            raise bad_parameter(name, remedy)
    query = call.query((*PARAMETERS, *wanted.served.filters))
    _check(query)
    wanted.filters = {name: value for name, value in query.items() if name not in PARAMETERS}

    shape = _Shape(directory, call, wanted, _Handle.parse(query.get("handle", "")))
    try:
        return await shape.answer(query["offset"], live=query.get("live") == "true")
    except (BadSealError, RunLostError):
        return shape.must_refetch()


def _check(query: Query) -> None:
    if query.get("offset", "now") == "now":
        raise bad_parameter("offset", "Must be -1 at first, and then the last electric-offset.")
    if query["offset"] != "-1" and "handle" not in query:
        raise bad_parameter("handle", "Required with any offset but -1.")
    if query.get("log", "full") != "full":
        raise bad_parameter("log", "Only the full log is offered.")
    if query.get("live", "false") not in ("true", "false"):
        raise bad_parameter("live", "Must be true or false.")


class _Shape:
    """One request."""

    def __init__(self, directory: Directory, call: Call, wanted: Wanted, handle: _Handle) -> None:
        self._directory = directory
        self._call = call
        self._wanted = wanted
        self._handle = handle
        self._held = 0  # the stamp up to which the client has the table
        self._live = False

    async def answer(self, offset: str, *, live: bool) -> Response:
        call, served = self._call, self._wanted.served
        if offset != "-1":
            [self._held], run = call.service.cursors.open(self._for_offset(), offset)
            if run:
                page = await sync_run.next_page(call, [self._wanted], sync_run.decode_run(run), PAGE)
                return await self._response(page, new_copy=False)
        self._live = live and bool(self._held)
        wait = LIVE_SECONDS if self._live else 0
        return await answer_or_wait(call, [served.name], wait, self._first_page, move_horizons=False)

    def must_refetch(self) -> Response:
        return json_response(b"[%s]" % MUST_REFETCH, {"electric-handle": str(self._handle.renewed())}, 409)

    async def _first_page(self) -> Answer:
        self._directory.admit(self._call, self._wanted.name, "table")
        page = await sync_run.first_page(self._call, [self._wanted], [self._held], PAGE)
        if page.run.spans[0].held != self._held:
            raise RunLostError
        response = await self._response(page, new_copy=not self._held)
        idle = self._call.log_entry.idle = not (page.changes or page.more) and response.status_code == 200
        return response, not idle

    async def _response(self, page: RunPage, *, new_copy: bool) -> Response:
        service, served, [span] = self._call.service, self._wanted.served, page.run.spans
        layout = served.layout(await service.lookup(service.site.state, served.name))
        if new_copy:
            self._handle = self._handle.renewed(layout)
        elif self._handle.columns != _digest(layout):
            return self.must_refetch()

        messages = []
        if changes := page.changes.get(self._wanted.name):
            try:
                render = partial(self._handle.messages(layout).of, changes, replacing=span.after > 0)
                messages = await service.in_thread(render)
            except MistypedError as misfit:
                self._handle = self._handle.mixing(layout, misfit.fields)
                # A client takes the types once, from its first page.
                return await self._response(page, new_copy=True) if new_copy else self.must_refetch()

        headers = {
            "electric-handle": str(self._handle),
            "electric-offset": service.cursors.seal(
                self._for_offset(), span.at, rest=page.run.encode() if page.more else b""
            ),
            "electric-cursor": str(secrets.randbits(48)),  # if it came again, a client would suspect a cache
        }
        if not self._live:
            headers["electric-schema"] = self._handle.messages(layout).schema
        if not page.more:
            headers["electric-up-to-date"] = "true"
            messages.append(UP_TO_DATE)
        sync_run.note_checkpoints(self._call, [self._wanted], page)
        return json_response(b"[%s]" % b",".join(messages), headers)

    def _for_offset(self) -> object:
        return ["shape", *self._wanted.identity, str(self._handle)]
