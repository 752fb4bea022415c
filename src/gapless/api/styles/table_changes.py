"""The tables style's lists of tables: which have changed, and which there are."""

import hashlib
from urllib.parse import quote

from starlette.responses import Response

from gapless.access.rules import permissions
from gapless.api.request.answering import Answer, answer_or_wait
from gapless.api.request.call import Call
from gapless.api.request.errors import ApiError, bad_parameter, encode, json_response, unavailable
from gapless.clock import DAY, parse_timestamp, to_datetime
from gapless.reading.checkpoints import last_sync_for
from gapless.sequencer.sync_times import audience, key_audience

STANDARD_CATEGORIES = ("accounting", "contracts", "depreciation", "operations", "property", "stakeholder")

_WINDOW = 120 * DAY
_RENEWAL = 60 * DAY  # so that the client of a quiet table never runs into the window


def sync_text(time: int) -> str:
    return to_datetime(time).strftime("%Y-%m-%dT%H:%M:%S.%f")


def category_unavailable() -> ApiError:
    return unavailable("Unable to validate category at this time. Please retry.")


def _own_audience(call: Call, table: str) -> bytes:
    grant = call.grant(table)
    return key_audience(call.key.id) if grant.several else audience(grant.identity)


async def sync_times(call: Call, tables: list[str]) -> dict[str, int]:
    """The caller's last_sync_at for each of these tables that has been read in."""
    service, store = call.service, call.service.store
    while True:
        times = await service.lookup(service.sync_times.of, call.key, await call.caller.accesses(tables))
        stale = [table for table, time in times.items() if time <= store.now() - _RENEWAL]
        if not stale:
            break
        for table in stale:
            await service.in_thread(store.syncs.record, table, [_own_audience(call, table)])
    # A load or a grant gives a table a time even before it is read in.
    for table in times.keys() - service.read_in:
        if await service.lookup(store.syncs.recorded, table):
            service.read_in.add(table)
    return {table: time for table, time in times.items() if table in service.read_in}


async def changes(call: Call) -> Response:
    config = call.service.config
    query = call.query(("since", "category", "wait"))
    category = query.get("category")
    _check_category(call, category)
    since, wait = _since(query.get("since"), call.service.store.now()), query.wait()
    held = {tag.strip().removeprefix("W/") for tag in call.request.headers.get("if-none-match", "").split(",")}

    async def read() -> Answer:
        for name in await call.service.complete_sync_times(tables):  # only its first read is sure to have a time
            call.stale[name] = call.service.sequencer.scheduler.tables.all[name].state.born
        # The key is read again after the times: with a grant in between, we would show a time later than the new
        # table's, and the client would never hear of it.
        while True:
            key = call.key
            times = await sync_times(call, permissions.readable(key, config, "tables"))
            call.key = await call.authenticator.identify(call.secret, cached=False)
            if call.key == key:
                break
        _check_category(call, category)
        settings, states = config.tables, call.service.sequencer.known_states()
        times |= {name: last_sync_for(states[name], times[name], since) for name in times.keys() & states.keys()}
        listed = [
            {
                "table_name": name,
                "last_sync_at": sync_text(time),
                "category": settings[name].category,
                "api_table_name": settings[name].api_name if settings[name].category else None,
                "endpoint_url": quote(config.table_path(name)),
            }
            for name, time in sorted(times.items(), key=lambda item: -item[1])
            if time > since and category in (None, settings[name].category)
        ]
        grants = key.raw, key.categories, key.tables, key.scopes, sorted(key.owners.items())
        etag = f'"{hashlib.sha256(encode([since, category, grants, sorted(times.items())])).hexdigest()[:32]}"'
        headers = {"ETag": etag, "Cache-Control": "no-cache"}
        if etag in held or "*" in held:
            return Response(status_code=304, headers=headers), False
        return json_response(listed, headers), bool(listed)

    tables = permissions.readable(call.key, config, "tables")
    return await answer_or_wait(call, tables, wait, read, move_horizons=False, shows_sync_times=True)


def _since(text: str | None, now: int) -> int:
    if text is None:
        raise bad_parameter("since", "Field required")
    since = parse_timestamp(text)
    if since is None:
        message = "Invalid 'since' format. Expected ISO-8601 UTC timestamp, e.g. 2026-07-01T00:00:00Z"
        raise ApiError(400, "invalid_request", message)
    if since < now - _WINDOW:
        message = "'since' must not be older than 120 days. Use a more recent timestamp."
        raise ApiError(400, "invalid_request", message)
    return since


def _check_category(call: Call, category: str | None) -> None:
    if category is None:
        return
    config = call.service.config
    in_use = sorted({table.category for table in config.tables.values() if table.category})
    if category not in in_use:
        if category not in STANDARD_CATEGORIES:
            raise bad_parameter("category", "Not a known category. /v1/catalog lists those that this key may read.")
        choices = f" Categories in use: {', '.join(in_use) or 'none'}." if call.key.raw else ""
        raise ApiError(400, "invalid_request", f"Unknown category '{category}'.{choices}")
    if all(config.tables[name].category != category for name in permissions.readable(call.key, config, "tables")):
        raise ApiError(403, "not_permitted", f"This key may read nothing in category '{category}'.")


async def catalog(call: Call) -> Response:
    call.query()
    categories: dict[str, list[str]] = {}
    for name in permissions.readable(call.key, call.service.config, "tables"):
        table = call.service.config.tables[name]
        if table.category:
            categories.setdefault(table.category, []).append(table.api_name)
    listed = [{"category": category, "tables": sorted(tables)} for category, tables in sorted(categories.items())]
    return json_response({"categories": listed})


async def raw_tables(call: Call) -> Response:
    call.query()
    names = sorted(call.service.config.tables) if call.key.raw else []
    await call.freshen(names, move_horizons=False)
    times, listed = await sync_times(call, names), []
    for name in names:
        state = await call.service.lookup(call.service.site.state, name)
        key = state.layout.key if state.layout else []
        listed.append(
            {
                "table_name": name,
                "primary_key": key[0].field if len(key) == 1 else None,
                "status": "synced" if name in times else "pending",
                "row_count": state.rows,
                "last_sync_at": sync_text(times[name]) if name in times else None,
            }
        )
    return json_response(listed)
