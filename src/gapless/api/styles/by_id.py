"""Single rows of the watermark style: ids as text, reading by id, and PATCH."""

import asyncio
from collections.abc import Collection
from typing import Any

import msgspec
from starlette.responses import Response

from gapless.access.rules import permissions
from gapless.access.rules.references import check_references
from gapless.api.request.call import Call
from gapless.api.request.caller import memberships_unknown
from gapless.api.request.errors import ApiError, encode, json_response
from gapless.api.request.reading import read_rows
from gapless.api.styles import patches
from gapless.api.styles.served import Served
from gapless.clock import SECOND
from gapless.config.readers import PUBLIC
from gapless.reading.rows import Rows
from gapless.sequencer.row_json import split_fields
from gapless.source.interface import RejectedChangeError
from gapless.store.model import Frame, State, Version
from gapless.store.row_keys import key_json, keys_meant, source_values


def frame(served: Served) -> Frame:
    assert served.table.watermark
    changed = encode(served.table.watermark.changed_field)
    return Frame(closing=(b',"deleted":false,%s:' % changed, b',"deleted":true,%s:' % changed))


def _missing() -> ApiError:
    return ApiError(404, "resource_missing", "There is no row with that id.")


def find(served: Served, rows: Rows, text: str) -> Version:
    """The current version of the row with this id, which may be its tombstone."""
    found = [version for key in keys_meant(served.layout(rows.state), text) if (version := rows.find(key))]
    if not found:
        raise _missing()
    return min(found, key=lambda version: version.deleted)


def id_text(served: Served, rows: Rows, key: bytes) -> str:
    """A text key goes bare, unless it would then stand for another row, as '7' beside 7 in one SQLite column."""
    as_json = key_json(key).decode()
    bare = msgspec.json.decode(as_json) if as_json.startswith('"') else as_json
    return str(bare) if find(served, rows, bare).key == key else as_json


async def _live(served: Served, call: Call) -> tuple[Version, State]:
    await call.freshen([served.name])
    version, state = await read_rows(call, served.name, lambda rows: (find(served, rows, call.rest), rows.state))
    if version.deleted:
        raise _missing()
    return version, state


def _respond(served: Served, body: bytes, deleted: bool, stamp: int) -> Response:
    closing = frame(served).closing
    assert closing
    return json_response(b"%s%s%d}" % (body[:-1], closing[deleted], stamp // SECOND))


async def get_row(served: Served, call: Call) -> Response:
    call.admit(served.name, "watermark")
    call.query()
    version, _ = await _live(served, call)
    return _respond(served, version.body, False, version.stamp)


async def patch_row(served: Served, call: Call) -> Response:
    grant = call.admit(served.name, "patch")
    call.query()
    document = await patches.read_document(call.request)
    version, state = await _live(served, call)
    if call.caller.stale_ledgers:  # it may have left this owner, and a write cannot be taken back as a stale row can
        raise memberships_unknown()
    layout, service = served.layout(state), call.service
    values = patches.values_for(document, served.table, layout)
    key = source_values(layout, version.key)
    try:
        readers = await _own_readers(served, call, state, key) if grant.identity is not None else None
        if not call.key.raw:
            values |= await _check_references(served, call, key, values)
        # The source checks the readers again, in the transaction that writes: the row may have moved since.
        while not (written := await service.writing(service.site.source.update, state.spec, key, readers, values)):
            tried, readers = readers, None if readers is None else await _own_readers(served, call, state, key)
            if readers == tried:
                raise _missing()
    except RejectedChangeError as error:
        raise ApiError(400, "invalid_request", str(error)) from None

    await call.freshen([served.name], rescan=served.spec.polled)
    if not permissions.may_read(call.key, served.name, served.table):
        shown = {*document, *(column.field for column in layout.key)}
        return json_response({field: value for field, value in split_fields(written).items() if field in shown})
    now = await service.read(
        served.name, lambda view: view.find(version.key, None if readers is None else version.owner)
    )
    if now and (now.deleted or now.body == written):
        return _respond(served, written, now.deleted, now.stamp)
    return _respond(served, written, False, service.store.now())


async def _own_readers(served: Served, call: Call, state: State, key: list[Any]) -> bytes:
    """A row's readers, if the caller is one of its owners. Only the source knows those of a public row."""
    assert state.spec  # its rules are ours, but may be in another order
    found = await call.service.writing(call.service.site.source.owners, state.spec, key)
    if len(found) != 1 or (given := found[0]) is None:
        raise _missing()
    readers, own = state.spec.readers, (await call.access(served.name)).owners
    if any(readers.stored(*owner) in own for owner in readers.owners(given)):
        return given
    if readers.may_be_public and readers.stored_under([given]) == [(PUBLIC,)]:
        raise ApiError(403, "not_permitted", "Everyone may read this row, but only its owners may change it.")
    raise _missing()


async def _check_references(served: Served, call: Call, key: list[Any], values: dict[str, Any]) -> dict[str, Any]:
    config, source = call.service.config, call.service.site.source
    loop = asyncio.get_running_loop()

    def owners_in(table: str) -> Collection[bytes]:
        """It is called in the thread that reads the source."""
        return asyncio.run_coroutine_threadsafe(call.access(table), loop).result().owners

    return await call.service.writing(check_references, config, source, served.name, key, values, owners_in)
