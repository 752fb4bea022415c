"""`/openapi.json`: the routes that this caller may use, typed from the columns."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from urllib.parse import quote

from starlette.responses import Response

from gapless.access import permissions
from gapless.api.admin.discovery import Offer, offers
from gapless.api.admin.schemas import (
    BOOLEAN,
    ERRORS,
    INTEGER,
    META,
    STRING,
    STRING_OR_NULL,
    Json,
    array,
    limit,
    name_schemas,
    parameter,
    patch,
    record,
    row,
)
from gapless.api.request.call import Call
from gapless.api.request.errors import json_response
from gapless.api.request.query import MAX_WAIT
from gapless.api.styles import position, table_pages, watermark
from gapless.api.styles.served import Served
from gapless.config import PositionFeed, WatermarkFeed

Operation = tuple[str, str, Json]  # path, method, description

_ALWAYS = {
    401: "No key, or one that is not valid.",
    403: "The key may not do this.",
    414: "The URL is too long.",
    429: "The key has used up its requests for this hour, or has too many waiting.",
    503: "The store or the table is not ready. Retry later.",
}
_BAD_PARAMETER = {422: "A parameter is missing, unknown or out of range."}
_INVALID = "invalid_request: a parameter is unknown or bad."
_WAIT = parameter(
    "wait", "Seconds to wait while there is nothing to report.", {"type": "number", "minimum": 0, "maximum": MAX_WAIT}
)
_CURSOR = parameter("cursor", "The last page's next_cursor.")


async def describe(tables: list[Served], call: Call) -> Response:
    call.query()
    operations = [*_lists(call), *_about_the_server(call)]
    for offer in await offers(tables, call):
        table = offer.served.table
        if "tables" in offer.ways:
            operations += _table_pages(call, offer)
        if table.watermark:
            operations += _watermark(offer, table.watermark)
        if table.position and "position" in offer.ways:
            operations += _position(offer, table.position)
    paths: dict[str, Json] = {}
    for path, method, operation in operations:
        paths.setdefault(path, {})[method] = operation
    paths, schemas = name_schemas(paths)
    return json_response(
        {
            "openapi": "3.1.0",
            "info": {"title": "Gapless", "version": version("gapless")},
            "servers": [{"url": quote(call.request.scope.get("root_path", "")) or "/"}],
            "security": [{"key": []}, {"bearer": []}],
            "paths": paths,
            "components": {
                "schemas": schemas,
                "securitySchemes": {
                    "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
                    "bearer": {"type": "http", "scheme": "bearer"},
                },
            },
        }
    )


def _operation(
    summary: str, body: Json, errors: dict[int, str], parameters: Sequence[Json] = (), wording: str = "Problem"
) -> Json:
    error = {ERRORS[wording][0]: {"schema": {"$ref": f"#/components/schemas/{wording}"}}}
    responses: Json = {"200": {"description": "Success.", "content": {"application/json": {"schema": body}}}}
    for status, description in sorted({**_ALWAYS, **errors}.items()):
        responses[str(status)] = {"description": description, "content": error}
    return {"summary": summary, "parameters": parameters, "responses": responses}


def _lists(call: Call) -> Iterator[Operation]:
    config = call.service.config
    categories = sorted(
        {c for name in permissions.readable(call.key, config, "tables") if (c := config.tables[name].category)}
    )
    change = record(
        table_name=STRING,
        last_sync_at=STRING,
        category=STRING_OR_NULL,
        api_table_name=STRING_OR_NULL,
        endpoint_url=STRING,
    )
    parameters = [
        parameter("since", "An ISO 8601 timestamp from the last 120 days.", required=True),
        parameter("category", "Keeps one category.", {**STRING, "examples": categories}),
        {"name": "If-None-Match", "in": "header", "description": "An earlier ETag.", "schema": STRING},
        _WAIT,
    ]
    errors = {400: "since is malformed or too old, or no table has the category.", **_BAD_PARAMETER}
    changes = _operation("The tables that changed after an instant", array(change), errors, parameters)
    changes["responses"]["304"] = {"description": "The ETag still holds."}
    yield "/v1/changes", "get", changes

    catalog = record(categories=array(record(category=STRING, tables=array(STRING))))
    yield "/v1/catalog", "get", _operation("The tables in each category", catalog, _BAD_PARAMETER)
    raw = record(
        table_name=STRING,
        primary_key=STRING_OR_NULL,
        status={"enum": ["synced", "pending"]},
        row_count=INTEGER,
        last_sync_at=STRING_OR_NULL,
    )
    yield "/v1/raw/tables", "get", _operation("Every table, for a raw key", array(raw), _BAD_PARAMETER)
    feed = record(
        name=STRING,
        table_name=STRING,
        ready=BOOLEAN,
        owner=STRING_OR_NULL,
        key=array(STRING),
        columns=array(record(name=STRING, type=STRING)),
        styles={"type": "object"},
    )
    feeds = record(server=STRING, tables=array(feed))
    yield "/_gapless/feeds", "get", _operation("Each table's styles, key and columns", feeds, _BAD_PARAMETER)


def _about_the_server(call: Call) -> Iterator[Operation]:
    yield "/openapi.json", "get", _operation("This description", {"type": "object"}, _BAD_PARAMETER)
    yield "/_gapless/health", "get", _open(_operation("Whether tables are served", record(status=STRING), {}))
    yield "/_gapless/console", "get", _open(_as_text(_operation("The console's page", STRING, {}), "text/html"))
    if call.key.raw:
        yield "/_gapless/metrics", "get", _as_text(_operation("For Prometheus", STRING, _BAD_PARAMETER), "text/plain")


def _open(operation: Json) -> Json:
    """For a route that needs no key."""
    responses = {status: operation["responses"][status] for status in ("200", "414", "503")}
    return {**operation, "responses": responses, "security": []}


def _as_text(operation: Json, media_type: str) -> Json:
    operation["responses"]["200"]["content"] = {media_type: {"schema": STRING}}
    return operation


def _row(offer: Offer, added: Json | None = None, form: str = "") -> Json:
    return row(offer.served.table.api_name, offer.layout.columns if offer.layout else (), added, form=form)


def _filters(served: Served) -> list[Json]:
    return [parameter(field, "Keeps the rows with exactly this value.") for field in served.filters]


def _table_pages(call: Call, offer: Offer) -> Iterator[Operation]:
    served = offer.served
    page = {"data": array(_row(offer)), "count": INTEGER, "next_cursor": STRING_OR_NULL, "total": INTEGER}
    errors = {400: "A bad cursor, or the table has not synced yet.", 409: "The snapshot is gone.", **_BAD_PARAMETER}
    summary = f"A snapshot of {served.table.api_name}"
    if served.table.category:
        parameters = [limit(table_pages.DEFAULT_LIMIT, table_pages.MAX_LIMIT), _CURSOR, *_filters(served)]
        path = quote(call.service.config.table_path(served.name))
        yield path, "get", _operation(summary, record(**page), errors, parameters)
    if call.key.raw:
        parameters = [limit(table_pages.DEFAULT_LIMIT, table_pages.MAX_RAW_LIMIT), _CURSOR]
        body = record(**page, table_name=STRING)
        yield quote(f"/v1/raw/{served.name}"), "get", _operation(summary, body, errors, parameters)


def _watermark(offer: Offer, feed: WatermarkFeed) -> Iterator[Operation]:
    served, path = offer.served, quote(feed.path)
    item = _row(offer, {"deleted": BOOLEAN, feed.changed_field: INTEGER}, "record")
    by_id = [
        {"name": "id", "in": "path", "required": True, "schema": STRING, "description": "A composite key is JSON."}
    ]
    one = {400: _INVALID, 404: "resource_missing: no such row."}
    if "watermark" in offer.ways:
        seconds = {"type": "integer", "minimum": 0, "maximum": watermark.LAST_SECOND}
        dates = ("start_date", "end_date") if feed.date_column else ()
        parameters = [
            parameter("updated_after", "0, or the last run's watermark. Without it: the live rows, by key.", seconds),
            parameter("checkpoint", "The last run's checkpoint, beside updated_after."),
            parameter("starting_after", "The last page's next_cursor."),
            limit(watermark.DEFAULT_LIMIT, watermark.MAX_LIMIT),
            _WAIT,
            *(parameter(name, "Inclusive.", {"type": "string", "format": "date"}) for name in dates),
            *_filters(served),
        ]
        page = record(data=array(item), has_more=BOOLEAN, next_cursor=STRING_OR_NULL)
        page["properties"] |= {"watermark": INTEGER, "checkpoint": STRING}
        errors = {400: f"{_INVALID} sync_window_expired: start again from 0.", 404: "resource_missing: a bad cursor."}
        yield path, "get", _operation(f"List {feed.name}, or its changes", page, errors, parameters, "WatermarkError")
        yield f"{path}/{{id}}", "get", _operation(f"One row of {feed.name}", item, one, by_id, "WatermarkError")
    if "patch" in offer.ways:
        errors = {**one, 400: "invalid_request: a bad field or value.", 413: "invalid_request: the body is too large."}
        change = _operation(f"Change one row of {feed.name}", item, errors, by_id, "WatermarkError")
        writable = [
            c for c in (offer.layout.columns if offer.layout else ()) if c.name in feed.writable and not c.origin
        ]
        content = {"application/json": {"schema": patch(served.table.api_name, writable)}}
        yield f"{path}/{{id}}", "patch", {**change, "requestBody": {"required": True, "content": content}}


def _position(offer: Offer, feed: PositionFeed) -> Iterator[Operation]:
    rows = array(_row(offer, {"object": {"const": feed.object}}, "item"))
    page_size = limit(position.DEFAULT_LIMIT, None)
    page_size["description"] += f" More than {feed.max_limit} is lowered to that."
    data = record(
        object={"const": f"{feed.name}_changes"}, updated=rows, deleted=array({}), has_more=BOOLEAN, next_since=STRING
    )
    parameters = [parameter("since", "An ISO 8601 timestamp, or a next_since.", required=True), page_size, _WAIT]
    errors = {400: "missing_since, invalid_since, invalid_limit, invalid_request, or sync_window_expired: list again."}
    changes = _operation(f"Changes to {feed.name}", record(data=data, meta=META), errors, parameters, "PositionError")
    yield quote(f"{feed.path}/changes"), "get", changes

    page = record(data=rows, has_more=BOOLEAN, next_cursor=STRING_OR_NULL, next_since=STRING, meta=META)
    errors = {400: "invalid_limit or invalid_request."}
    listing = _operation(f"List {feed.name}", page, errors, [_CURSOR, page_size], "PositionError")
    yield quote(f"{feed.path}/{feed.list_name}"), "get", listing
