"""`/_gapless/feeds` and `/_gapless/health`."""

from typing import Any, NamedTuple

from starlette.responses import Response

from gapless.access.rules import permissions
from gapless.api.request.call import Call, stale_text
from gapless.api.request.errors import json_response, unavailable
from gapless.api.request.service import Service
from gapless.api.styles import sync, table_pages, watermark
from gapless.api.styles.served import Served
from gapless.config.members import is_hidden
from gapless.config.spec import Layout
from gapless.store.model import ApiKey

_WAYS: tuple[permissions.Way, ...] = ("tables", "watermark", "position", "patch")


class Offer(NamedTuple):
    """A table, and the ways in which the caller may use it."""

    served: Served
    ways: list[permissions.Way]
    layout: Layout | None


def ways_for(key: ApiKey, served: Served) -> list[permissions.Way]:
    return [way for way in _WAYS if not permissions.denial(key, served.name, served.table, way)]


async def offers(tables: list[Served], call: Call) -> list[Offer]:
    ways = {served: ways_for(call.key, served) for served in tables}
    usable = [served for served in tables if ways[served]]
    await call.freshen([served.name for served in usable], move_horizons=False)
    state = call.service.site.state
    return [Offer(t, ways[t], t.safe_layout(await call.service.lookup(state, t.name))) for t in usable]


async def feeds(tables: list[Served], call: Call) -> Response:
    call.query()
    listed = []
    for served, ways, layout in await offers(tables, call):
        if styles := _styles(call, served, ways):
            listed.append(
                {
                    "name": served.listed_name,
                    "table_name": served.name,
                    "ready": layout is not None,
                    "stale_since": stale_text(since) if (since := call.stale_since(served.name)) else None,
                    "owner": call.grant(served.name).label,
                    "key": [column.field for column in layout.key] if layout else [],
                    "columns": [{"name": c.field, "type": c.type} for c in layout.columns] if layout else [],
                    "styles": styles,
                }
            )
    together = {"path": sync.PATH, "max_limit": sync.MAX_LIMIT}
    return json_response({"server": call.service.store.id, "sync": together, "tables": listed})


def _styles(call: Call, served: Served, ways: list[permissions.Way]) -> dict[str, Any]:
    table, styles = served.table, dict[str, Any]()
    if table.watermark and "watermark" in ways:
        styles["watermark"] = {
            "path": table.watermark.path,
            "max_limit": watermark.MAX_LIMIT,
            "changed_field": table.watermark.changed_field,
        }
    if table.position and "position" in ways:
        styles["position"] = {
            "path": f"{table.position.path}/changes",
            "list_path": f"{table.position.path}/{table.position.list_name}",
            "max_limit": table.position.max_limit,
        }
    if "tables" in ways:
        styles["tables"] = {
            "path": call.service.config.table_path(served.name),
            "max_limit": table_pages.MAX_LIMIT if table.category else table_pages.MAX_RAW_LIMIT,
        }
    return styles


async def health(service: Service) -> Response:
    """200 for as long as this server can answer, since a load balancer must keep one that serves a last good state."""
    scheduler = service.sequencer.scheduler
    if service.opening.lacks_secret:
        raise unavailable("Newer servers check tokens with another secret.")
    if not service.has_started:
        raise unavailable("Tables are still being read in.")
    fitness = await _fitness(service)
    if awaited := _awaited(service, fitness):
        await service.freshen(awaited, move_horizons=False)  # as a request for them would
        fitness = await _fitness(service)
        # Every server lacks the same tables, so for an old one to leave the balancer would only take the rest down.
        is_of_use = service.opening.was_healthy and any(fitness.get(table.name) for table in service.tables)
        if _awaited(service, fitness) and not is_of_use:
            raise unavailable("Tables are being read in under new settings.")
    await service.lookup(service.store.syncs.latest)
    if not all(fitness.values()):
        return json_response({"status": "partial"})
    is_stale = scheduler.failure or any(scheduler.freshness.stale(scheduler.tables.all, None).values())
    return json_response({"status": "stale" if is_stale else "ok"})


async def _fitness(service: Service) -> dict[str, bool]:
    """For each table that has been read in, whether the settings in force can be served from what is stored.

    A new table of memberships is unfit until it has been read, since members have to wait for it.
    """
    sequencer, states = service.sequencer, service.sequencer.known_states()
    unread = [name for name in sequencer.passes if name not in states and sequencer.is_reading_in([name])]
    for name in unread:  # the scheduler may not have come to them
        if (state := await service.lookup(service.site.state, name)).layout:
            states[name] = state
    memberships = {name: False for name in unread if is_hidden(name) and name not in states}
    return memberships | {t.name: bool(t.safe_layout(states[t.name])) for t in service.tables if t.name in states}


def _awaited(service: Service, fitness: dict[str, bool]) -> list[str]:
    """The unfit tables, less those at fault, which waiting may never mend."""
    tables = service.sequencer.scheduler.tables.all
    return [name for name, is_fit in fitness.items() if not (is_fit or tables[name].failure)]


def health_asleep() -> Response:
    return json_response({"status": "asleep"}, {"Cache-Control": "no-store"})
