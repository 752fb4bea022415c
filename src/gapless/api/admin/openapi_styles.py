"""The OpenAPI operations of the tables, watermark and position styles."""

from collections.abc import Iterator
from urllib.parse import quote

from gapless.access.rules import permissions
from gapless.api.admin.discovery import Offer
from gapless.api.admin.openapi_operations import BAD_BODY, BAD_PARAMETER, INVALID, Operation, described, path_parameter
from gapless.api.admin.openapi_schemas import (
    BOOLEAN,
    INTEGER,
    META,
    STRING,
    STRING_OR_NULL,
    Json,
    RowSchemas,
    array,
    limit,
    parameter,
    record,
)
from gapless.api.request.query import MAX_WAIT
from gapless.api.styles import position, table_pages, watermark
from gapless.api.styles.served import Served
from gapless.clock import LAST_SECOND
from gapless.config import Config, PositionFeed, WatermarkFeed
from gapless.store.model import ApiKey

_WAIT = parameter(
    "wait", "Seconds to wait while there is nothing to report.", {"type": "number", "minimum": 0, "maximum": MAX_WAIT}
)
_CURSOR = parameter("cursor", "The last page's next_cursor.")


def table_lists(config: Config, key: ApiKey) -> Iterator[Operation]:
    categories = sorted(
        {c for name in permissions.readable(key, config, "tables") if (c := config.tables[name].category)}
    )
    if not (categories or key.raw):
        return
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
    errors = {400: "since is malformed or too old, or no table has the category.", **BAD_PARAMETER}
    changes = described("The tables that changed after an instant", array(change), errors, parameters)
    changes["responses"]["304"] = {"description": "The ETag still holds."}
    yield Operation("/v1/changes", "get", "list changed tables", changes)

    catalog = record(categories=array(record(category=STRING, tables=array(STRING))))
    yield Operation(
        "/v1/catalog", "get", "get catalog", described("The tables in each category", catalog, BAD_PARAMETER)
    )
    if not key.raw:
        return
    raw = record(
        table_name=STRING,
        primary_key=STRING_OR_NULL,
        status={"enum": ["synced", "pending"]},
        row_count=INTEGER,
        last_sync_at=STRING_OR_NULL,
    )
    yield Operation(
        "/v1/raw/tables", "get", "list raw tables", described("Every table, for a raw key", array(raw), BAD_PARAMETER)
    )


def of_table(config: Config, key: ApiKey, offer: Offer, rows: RowSchemas) -> Iterator[Operation]:
    table = offer.served.table
    if "tables" in offer.ways:
        yield from _table_pages(config, key, offer, rows)
    if table.watermark:
        yield from _watermark(offer, table.watermark, rows)
    if table.position and "position" in offer.ways:
        yield from _position(offer, table.position, rows)


def _filters(served: Served) -> list[Json]:
    return [parameter(field, "Keeps the rows with exactly this value.") for field in served.filters]


def _table_pages(config: Config, key: ApiKey, offer: Offer, rows: RowSchemas) -> Iterator[Operation]:
    served = offer.served
    page = {"data": array(rows.live()), "count": INTEGER, "next_cursor": STRING_OR_NULL, "total": INTEGER}
    errors = {400: "A bad cursor, or the table has not synced yet.", 409: "The snapshot is gone.", **BAD_PARAMETER}
    summary = f"A snapshot of {served.table.api_name}"
    if served.table.category:
        parameters = [limit(table_pages.DEFAULT_LIMIT, table_pages.MAX_LIMIT), _CURSOR, *_filters(served)]
        path = quote(config.table_path(served.name))
        yield Operation(
            path, "get", f"get {served.table.api_name} snapshot", described(summary, record(**page), errors, parameters)
        )
    if key.raw:
        parameters = [limit(table_pages.DEFAULT_LIMIT, table_pages.MAX_RAW_LIMIT), _CURSOR]
        body = record(**page, table_name=STRING)
        yield Operation(
            quote(f"/v1/raw/{served.name}"),
            "get",
            f"get raw {served.name}",
            described(summary, body, errors, parameters),
        )


def _watermark(offer: Offer, feed: WatermarkFeed, rows: RowSchemas) -> Iterator[Operation]:
    served, path = offer.served, quote(feed.path)
    added = {"deleted": BOOLEAN, feed.changed_field: INTEGER}
    item = rows.live("record", added | {"deleted": {**BOOLEAN, "const": False}})
    tombstone = rows.tombstone(added | {"deleted": {**BOOLEAN, "const": True}}, whole=served.spec.whole_tombstones)
    by_id = [path_parameter("id", "A composite key is JSON.")]
    one = {400: INVALID, 404: "resource_missing: no such row."}
    if "watermark" in offer.ways:
        seconds = {"type": "integer", "minimum": 0, "maximum": LAST_SECOND}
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
        page = record(data=array({"oneOf": [item, tombstone]}), has_more=BOOLEAN, next_cursor=STRING_OR_NULL)
        page["properties"] |= {"watermark": INTEGER, "checkpoint": STRING}
        errors = {400: f"{INVALID} sync_window_expired: start again from 0.", 404: "resource_missing: a bad cursor."}
        yield Operation(
            path,
            "get",
            f"list {feed.name}",
            described(f"List {feed.name}, or its changes", page, errors, parameters, "WatermarkError"),
        )
        yield Operation(
            f"{path}/{{id}}",
            "get",
            f"get {feed.name}",
            described(f"One row of {feed.name}", item, one, by_id, "WatermarkError"),
        )
    if "patch" in offer.ways:
        # The change may delete the row. A key that may only write is told what it wrote.
        after = rows.live("patched", added) if "watermark" in offer.ways else rows.partial("patched", added)
        body = rows.patch(feed.writable)
        change = described(f"Change one row of {feed.name}", after, one | BAD_BODY, by_id, "WatermarkError", body=body)
        yield Operation(f"{path}/{{id}}", "patch", f"update {feed.name}", change)


def _position(offer: Offer, feed: PositionFeed, rows: RowSchemas) -> Iterator[Operation]:
    items = array(rows.live("item", {"object": {"const": feed.object}}))
    page_size = limit(position.DEFAULT_LIMIT, None)
    page_size["description"] += f" More than {feed.max_limit} is lowered to that."
    data = record(
        object={"const": f"{feed.name}_changes"},
        updated=items,
        deleted=array(rows.bare_key()),
        has_more=BOOLEAN,
        next_since=STRING,
    )
    parameters = [parameter("since", "An ISO 8601 timestamp, or a next_since.", required=True), page_size, _WAIT]
    errors = {400: "missing_since, invalid_since, invalid_limit, invalid_request, or sync_window_expired: list again."}
    changes = described(f"Changes to {feed.name}", record(data=data, meta=META), errors, parameters, "PositionError")
    yield Operation(quote(f"{feed.path}/changes"), "get", f"list {feed.name} changes", changes)

    page = record(data=items, has_more=BOOLEAN, next_cursor=STRING_OR_NULL, next_since=STRING, meta=META)
    errors = {400: "invalid_limit or invalid_request."}
    parameters = [_CURSOR, page_size, *_filters(offer.served)]
    listing = described(f"List {feed.name}", page, errors, parameters, "PositionError")
    yield Operation(quote(f"{feed.path}/{feed.list_name}"), "get", f"list {feed.name} {feed.list_name}", listing)
