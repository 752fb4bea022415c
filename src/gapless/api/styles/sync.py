"""`POST /_gapless/sync`: many tables, in one request, at one instant."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct
from starlette.responses import Response

from gapless.api.request.answering import Answer, answer_or_wait
from gapless.api.request.body import read_body
from gapless.api.request.call import Call
from gapless.api.request.errors import ApiError, bad_parameter, encode, page_response
from gapless.api.request.query import MAX_WAIT
from gapless.api.styles import sync_checkpoints, sync_run
from gapless.api.styles.cursors import BadSealError, Cursors
from gapless.api.styles.sync_run import PageSize, RunLostError, RunPage
from gapless.api.styles.sync_tables import Directory, Wanted
from gapless.errors import nearest
from gapless.store.row_keys import key_json

PATH = "/_gapless/sync"
DEFAULT_LIMIT, MAX_LIMIT = 1000, 10_000
MAX_BODY = 4 * 2**20


class _Table(Struct, forbid_unknown_fields=True):
    checkpoint: str | None = None
    filters: dict[str, Raw] | None = None


class _Body(Struct, forbid_unknown_fields=True):
    tables: dict[str, _Table]
    limit: Annotated[int, Meta(ge=1, le=MAX_LIMIT)] | None = None
    wait: Annotated[float, Meta(ge=0, le=MAX_WAIT)] | None = None
    cursor: str | None = None


async def respond(directory: Directory, call: Call) -> Response:
    call.query()
    body = _parse(await read_body(call.request, MAX_BODY))
    names = sorted(body.tables)  # a client's JSON may order them differently from page to page
    tables = [directory.admit(call, name, "tables") for name in names]
    for wanted in tables:
        if filters := body.tables[wanted.name].filters:
            wanted.filters = {field: _filter_text(wanted, field, value) for field, value in filters.items()}
    request = _Sync(
        directory, call, tables, [body.tables[name].checkpoint for name in names], body.limit or DEFAULT_LIMIT
    )
    if body.cursor is not None:
        return await request.later_page(body.cursor)
    stored = [wanted.served.name for wanted in tables]
    return await answer_or_wait(call, stored, body.wait or 0, request.first_page, move_horizons=False)


def _parse(body: bytes) -> _Body:
    try:
        return msgspec.json.decode(body, type=_Body)
    except (ValueError, RecursionError) as error:
        message = f'The body must be JSON like {{"tables": {{"NAME": {{}}}}}}. {str(error)[:300]}'
        raise ApiError(400, "invalid_request", message) from None


def _filter_text(wanted: Wanted, field: str, value: Raw) -> str:
    """The value as a query parameter would spell it. A number keeps every digit."""
    if field not in wanted.served.filters:
        hint = nearest(field[:200], wanted.served.filters)
        raise bad_parameter("filters", f"Table '{wanted.name}' has no filter '{field[:200]}'. {hint}")
    try:
        single = msgspec.json.decode(value, type=str | bool | int | float)
    except ValueError:
        raise bad_parameter("filters", f"'{field}' must be a string, a number or a boolean.") from None
    return single if isinstance(single, str) else bytes(value).decode()


class _Sync:
    """One request. A long poll reads its first page many times, so what can be kept between those is kept here."""

    def __init__(
        self, directory: Directory, call: Call, tables: list[Wanted], checkpoints: Sequence[str | None], limit: int
    ) -> None:
        self._directory = directory
        self._call = call
        self._cursors: Cursors = call.service.cursors
        self._tables = tables
        self._checkpoints = checkpoints
        self._size = PageSize(limit)
        self._admitted = call.key
        self._held: list[int] | None = None
        self._stale_at_first: list[str] | None = None
        self._sealed: dict[str, tuple[int, str]] = {}  # each table's last stamp, and that as a checkpoint

    async def first_page(self) -> Answer:
        call = self._call
        if call.key != self._admitted:
            for wanted in self._tables:
                self._directory.admit(call, wanted.name, "tables")
            self._admitted = call.key
        if self._held is None:
            self._held = await sync_checkpoints.stamps_of(call, self._tables, self._checkpoints)
        await self._note_bad_rows()
        page = await sync_run.first_page(call, self._tables, self._held, self._size, counted=True)
        stale = self._stale(page)
        if self._stale_at_first is None:
            self._stale_at_first = stale
        # A table that falls behind holds the others back, so the client must get the chance to go on without it.
        news = page.changes or page.more or stale != self._stale_at_first
        call.log_entry.idle = not news and all(span.held for span in page.run.spans)
        return self._response(page, stale), not call.log_entry.idle

    async def later_page(self, cursor: str) -> Response:
        await self._note_bad_rows()
        try:
            run = sync_run.decode_run(self._cursors.open(self._for_cursor(), cursor).rest)
            page = await sync_run.next_page(self._call, self._tables, run, self._size)
        except (BadSealError, RunLostError):
            message = "This cursor cannot go on, or was not issued for this body. Start the run again."
            raise ApiError(404, "resource_missing", message, param="cursor") from None
        return self._response(page, self._stale(page))

    async def _note_bad_rows(self) -> None:
        await self._call.caller.note_bad_rows([wanted.served.name for wanted in self._tables])

    def _stale(self, page: RunPage) -> list[str]:
        """The tables that hold the run's instant back, and those in which the caller lacks a row of that instant."""
        bad = self._call.caller.bad_since
        return sorted({*page.run.stale, *(wanted.name for wanted in self._tables if wanted.served.name in bad)})

    def _for_cursor(self) -> object:
        return ["sync run", [wanted.identity for wanted in self._tables], self._checkpoints]

    def _response(self, page: RunPage, stale: list[str]) -> Response:
        run = page.run
        rest = {
            "reset": [wanted.name for wanted, span in zip(self._tables, run.spans, strict=True) if not span.held],
            "total": run.total,
            "stale": stale,
            "has_more": page.more,
            "next_cursor": self._cursors.seal(self._for_cursor(), rest=run.encode()) if page.more else None,
        }
        if not page.more:
            rest["checkpoints"] = self._new_checkpoints(page)
        sync_run.note_checkpoints(self._call, self._tables, page)
        parts = [b'{"changes":{']
        for name, changes in page.changes.items():
            opening = b'%s%s:{"rows":[' % (b"," if len(parts) > 1 else b"", encode(name))
            parts += [opening, *changes.parts, b'],"deleted":[%s]}' % b",".join(map(key_json, changes.deleted))]
        return page_response([*parts, b"},", encode(rest)[1:]])

    def _new_checkpoints(self, page: RunPage) -> dict[str, str]:
        """Sealing a thousand takes a while, so one that was sealed before the wait is used again after it."""
        checkpoints = {}
        for wanted, span in zip(self._tables, page.run.spans, strict=True):
            stamp, checkpoint = self._sealed.get(wanted.name, (None, ""))
            if stamp != span.at:
                checkpoint = sync_checkpoints.seal(self._cursors, wanted, span.at)
                self._sealed[wanted.name] = span.at, checkpoint
            checkpoints[wanted.name] = checkpoint
        return checkpoints
