"""The OpenAPI description: the routes that one key has a use for, typed from the columns."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import count
from urllib.parse import quote

from cachetools.func import ttl_cache
from starlette.responses import Response

from gapless.api.admin import openapi_keys, openapi_styles, openapi_sync
from gapless.api.admin.discovery import Offer, offers
from gapless.api.admin.openapi_operations import BAD_PARAMETER, HEADERS, Operation, as_json, described, may_be_stale
from gapless.api.admin.openapi_schemas import (
    BOOLEAN,
    INTEGER,
    STRING,
    STRING_OR_NULL,
    Json,
    RowSchemas,
    array,
    name_schemas,
    record,
)
from gapless.api.request.call import Call
from gapless.api.request.errors import json_response
from gapless.api.styles.served import Served
from gapless.config import Config
from gapless.errors import GaplessError
from gapless.source.interface import Source
from gapless.store.model import ApiKey


async def describe(tables: list[Served], call: Call) -> Response:
    call.query()
    mounted_at, offered = quote(call.request.scope.get("root_path", "")), await offers(tables, call)
    service, states = call.service, call.service.sequencer.known_states()
    not_null: dict[str, Sequence[str]] = {}
    with suppress(GaplessError):  # with the source out of reach, the description promises less
        for served, *_ in offered:
            changes = states[served.name].changes if served.name in states else 0
            not_null[served.name] = await service.in_thread(
                _remembered, service.site.source, served.spec.relation, changes
            )
    return json_response(await service.in_thread(document, service.config, call.key, offered, not_null, mounted_at))


def not_null_in(source: Source, table: str) -> Sequence[str]:
    """The store does not keep this, so that a migration which only changes a NOT NULL costs no rescan."""
    relation = source.relation(table)
    return relation.not_null if relation else ()


@ttl_cache(maxsize=10_000, ttl=60)
def _remembered(source: Source, table: str, changes: int) -> Sequence[str]:
    """A first null can only come with one of the table's `changes`."""
    return not_null_in(source, table)


def document(
    config: Config, key: ApiKey, offered: Sequence[Offer], not_null: Mapping[str, Sequence[str]], mounted_at: str = ""
) -> Json:
    rows = {
        offer.served.name: RowSchemas(offer.served.table.api_name, offer.layout, not_null.get(offer.served.name, ()))
        for offer in offered
    }
    reading = [
        *((o.served.listed_name, openapi_styles.of_table(config, key, o, rows[o.served.name])) for o in offered),
        ("tables", openapi_styles.table_lists(config, key)),
        ("sync", openapi_sync.operations(offered, rows)),
    ]
    by_tag = [
        *((tag, may_be_stale(operations)) for tag, operations in reading),
        ("keys", openapi_keys.operations() if key.admin else iter(())),
        ("discovery", _discovery(key)),
        ("operating", _operating() if key.raw else iter(())),
    ]
    paths, schemas = name_schemas(_paths(by_tag))
    api = config.api
    info = {"title": api.title, "version": api.version or version("gapless")}
    return {
        "openapi": "3.1.0",
        "info": info | ({"description": api.description} if api.description else {}),
        "servers": [{"url": (api.public_url or mounted_at).rstrip("/") or "/"}],
        "security": [{"key": []}, {"bearer": []}],
        "paths": paths,
        "webhooks": {} if key.admin else {"tables.changed": {"post": _webhook()}},
        "components": {
            "schemas": schemas,
            "headers": HEADERS,
            "securitySchemes": {
                "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
                "bearer": {"type": "http", "scheme": "bearer"},
            },
        },
    }


def _paths(by_tag: Iterable[tuple[str, Iterable[Operation]]]) -> dict[str, Json]:
    paths: dict[str, Json] = {}
    taken: set[str] = set()
    for tag, operations in by_tag:
        for path, method, name, description in operations:
            # Tables' names are any text, and two of them may make the same identifier.
            stem = "_".join(re.findall(r"[a-z0-9]+", name.lower()))
            unique = next(id_ for n in count(1) if (id_ := f"{stem}_{n}" if n > 1 else stem) not in taken)
            taken.add(unique)
            paths.setdefault(path, {})[method] = {"operationId": unique, "tags": [tag], **description}
    return paths


def _discovery(key: ApiKey) -> Iterator[Operation]:
    this = described("This description", {"type": "object"}, BAD_PARAMETER)
    yield Operation("/openapi.json", "get", "get description", this)
    if key.admin:
        return
    feed = record(
        name=STRING,
        table_name=STRING,
        ready=BOOLEAN,
        stale_since=STRING_OR_NULL,
        owner=STRING_OR_NULL,
        key=array(STRING),
        columns=array(record(name=STRING, type=STRING)),
        styles={"type": "object"},
    )
    feeds = record(server=STRING, sync=record(path=STRING, max_limit=INTEGER), tables=array(feed))
    listing = described("Each table's styles, key and columns", feeds, BAD_PARAMETER)
    yield from may_be_stale([Operation("/_gapless/feeds", "get", "list feeds", listing)])


def _operating() -> Iterator[Operation]:
    meaning = "It is stale while a table is served as it last was, and partial while new settings keep one from that."
    status = {"enum": ["ok", "stale", "partial", "asleep"], "description": meaning}
    not_ready = {503: "Tables are still being read in, or the store cannot be read."}
    health = described("Whether this server can answer", record(status=status), not_ready)
    yield Operation("/_gapless/health", "get", "get health", _open(health))
    console = _as_text(described("The console's page", STRING, {}), "text/html")
    yield Operation("/_gapless/console", "get", "get console", _open(console))
    metrics = _as_text(described("For Prometheus", STRING, BAD_PARAMETER), "text/plain")
    yield Operation("/_gapless/metrics", "get", "get metrics", metrics)


def _open(operation: Json) -> Json:
    """For a route that needs no key."""
    responses = {status: operation["responses"][status] for status in ("200", "414", "503")}
    return {**operation, "responses": responses, "security": []}


def _as_text(operation: Json, media_type: str) -> Json:
    operation["responses"]["200"]["content"] = {media_type: {"schema": STRING}}
    return operation


def _webhook() -> Json:
    headers = {
        "webhook-id": "The same when a call is repeated.",
        "webhook-timestamp": "When this attempt was made, in Unix seconds.",
        "webhook-signature": "As Standard Webhooks defines it, under the webhook's signing secret.",
    }
    message = record(
        type={"const": "tables.changed"},
        timestamp={**STRING, "format": "date-time"},
        data=record(key=STRING, tables=array(STRING)),
    )
    return {
        "summary": "Something has changed that this key may see",
        "description": "A sync made on receiving this call includes that change. It comes at most once a second.",
        "security": [],
        "parameters": [
            {"name": name, "in": "header", "required": True, "schema": STRING, "description": description}
            for name, description in headers.items()
        ],
        "requestBody": {"required": True, "content": as_json(message)},
        "responses": {"2XX": {"description": "Received. Any other answer, or none in 10 seconds, brings a retry."}},
    }
