"""The OpenAPI operations that take a table by its name: sync, and shapes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gapless.api.admin.discovery import Offer
from gapless.api.admin.openapi_operations import BAD_BODY, INVALID, Operation, as_json, described
from gapless.api.admin.openapi_schemas import (
    BOOLEAN,
    INTEGER,
    STRING,
    STRING_OR_NULL,
    Json,
    Named,
    RowSchemas,
    array,
    closed,
    parameter,
    record,
)
from gapless.api.request.query import MAX_WAIT
from gapless.api.styles import shape, sync

_HOW_TO_SYNC = """\
Name the tables, each with its last checkpoint. While `has_more` is true, send the same body with `cursor`. On each \
page, remove the keys in `deleted` and then upsert the `rows`. For a table in `reset`, also remove the rows that the \
run did not bring. Commit all of that with the last page's `checkpoints`."""

_SHAPE_HEADERS = {
    "electric-handle": "Names the client's copy. Send it back as handle.",
    "electric-offset": "Send it back as offset.",
    "electric-schema": "The columns' types, as JSON. A live answer lacks it.",
    "electric-cursor": "It differs each time.",
    "electric-up-to-date": "Sent on a run's last page.",
}


def operations(offered: Sequence[Offer], rows: Mapping[str, RowSchemas]) -> Iterator[Operation]:
    readable = [offer for offer in offered if offer.ways != ["patch"]]
    uses = Counter(offer.served.listed_name for offer in readable)
    tables = {
        offer.served.listed_name if uses[offer.served.listed_name] == 1 else offer.served.name: offer
        for offer in readable
        if not offer.layout or offer.layout.key
    }
    if tables:
        yield Operation(sync.PATH, "post", "sync tables", _sync(tables, rows))
        yield Operation(shape.PATH, "get", "get shape", _shape(tables))


def _sync(tables: dict[str, Offer], rows: Mapping[str, RowSchemas]) -> Json:
    changes = {name: _changes(name, rows[offer.served.name]) for name, offer in tables.items()}
    request = closed(
        "tables",
        tables=closed(**{name: _wanted(name, offer) for name, offer in tables.items()}),
        limit={
            "type": ["integer", "null"],
            "minimum": 1,
            "maximum": sync.MAX_LIMIT,
            "description": f"Rows and deleted keys on a page: {sync.DEFAULT_LIMIT} by default.",
        },
        wait={
            "type": ["number", "null"],
            "minimum": 0,
            "maximum": MAX_WAIT,
            "description": "Seconds to wait while there is nothing to report.",
        },
        cursor={**STRING_OR_NULL, "description": "The last page's next_cursor."},
    )
    page = record(
        changes={"type": "object", "properties": changes},
        reset={**array(STRING), "description": "The tables that come whole."},
        total={**INTEGER, "description": "How many rows those have."},
        stale={**array(STRING), "description": "The tables that are behind, and hold the run at an earlier instant."},
        has_more=BOOLEAN,
        next_cursor=STRING_OR_NULL,
    )
    page["properties"]["checkpoints"] = {"type": "object", "additionalProperties": STRING}
    errors = {**BAD_BODY, 404: "resource_missing: the cursor cannot go on. Start the run again."}
    summary, body = "Bring many tables up to date, at one instant", Named("sync request", request)
    operation = described(summary, Named("sync page", page), errors, (), "WatermarkError", body=body)
    return {**operation, "description": _HOW_TO_SYNC}


def _wanted(name: str, offer: Offer) -> Json:
    wanted = closed(checkpoint=STRING_OR_NULL)
    value = {"type": ["string", "number", "boolean"]}
    wanted["properties"]["filters"] = {
        "anyOf": [Named(f"{name} filters", closed(**dict.fromkeys(offer.served.filters, value))), {"type": "null"}]
    }
    return Named(f"{name} wanted", wanted)


def _changes(name: str, rows: RowSchemas) -> Json:
    deleted = {**array(rows.bare_key()), "description": "Keys. A composite key is an array."}
    return Named(f"{name} changes", record(rows=array(rows.live()), deleted=deleted))


def _shape(tables: dict[str, Offer]) -> Json:
    filters = sorted({field for offer in tables.values() for field in offer.served.filters} - {*shape.PARAMETERS})
    parameters = [
        parameter("table", "The table's name.", {**STRING, "enum": [*tables]}, required=True),
        parameter("offset", "-1 at first, and then the last electric-offset.", required=True),
        parameter("handle", "The last electric-handle."),
        parameter("live", f"Waits up to {shape.LIVE_SECONDS} seconds while there is nothing to report.", BOOLEAN),
        *(
            parameter(field, "Keeps the rows with exactly this value, if the table has this filter.")
            for field in filters
        ),
    ]
    about = {"operation": {"enum": ["insert", "update", "delete"]}, "control": {"enum": ["up-to-date", "must-refetch"]}}
    message = record(headers={"type": "object", "properties": about})
    message["properties"] |= {
        "key": STRING,
        "value": {"type": "object", "description": "Values are PostgreSQL's text."},
    }
    messages = array(Named("shape message", message))
    operation = described("One table, for Electric's clients", messages, {400: INVALID}, parameters, "WatermarkError")
    headers = {name: {"description": text, "schema": STRING} for name, text in _SHAPE_HEADERS.items()}
    operation["responses"]["200"]["headers"] = headers
    operation["responses"]["409"] = {
        "description": "must-refetch: drop the copy, and start again from -1.",
        "headers": {"electric-handle": headers["electric-handle"]},
        "content": as_json(messages),
    }
    return operation
