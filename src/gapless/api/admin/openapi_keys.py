"""The OpenAPI operations of `/_gapless/keys`."""

from collections.abc import Iterator

from gapless.api.admin import keys
from gapless.api.admin.openapi_operations import BAD_BODY, INVALID, Operation, described, path_parameter
from gapless.api.admin.openapi_schemas import (
    BOOLEAN,
    STRING,
    STRING_OR_NULL,
    Json,
    array,
    closed,
    limit,
    parameter,
    record,
)

_OWNER: Json = {"type": ["string", "integer"]}
_SETTINGS: Json = {
    "scopes": array(STRING),
    "categories": array(STRING),
    "tables": array(STRING),
    "expires": {**STRING_OR_NULL, "description": "An ISO 8601 time. A request may also give a duration like 90d."},
    "rate_limit": {"type": ["integer", "null"], "minimum": 1, "description": "Requests an hour."},
}
_KEY: Json = {
    "name": STRING,
    "type": STRING,
    "state": {"enum": ["active", "disabled", "expired"]},
    "owners": {"type": "object", "additionalProperties": {"anyOf": [STRING, array(STRING)]}},
    **_SETTINGS,
    "webhook": STRING_OR_NULL,
    "last_request": STRING_OR_NULL,
}


def _on_a_key(summary: str, answer: Json | None, body: Json | None = None) -> Json:
    errors = {400: INVALID, 404: "resource_missing: no transformed key has this name.", **(BAD_BODY if body else {})}
    name = [path_parameter("name", "The key's name.")]
    return described(summary, answer, errors, name, "WatermarkError", body=body, status=200 if answer else 204)


def operations() -> Iterator[Operation]:
    key, with_secret = record(**_KEY), record(**_KEY, secret=STRING)
    owners = {"type": "object", "additionalProperties": {"anyOf": [_OWNER, array(_OWNER)]}}
    errors = {**BAD_BODY, 409: "already_exists: the name is in use."}
    new = closed("name", name=STRING, type={"const": "transformed"}, owners=owners, **_SETTINGS)
    create = described("Create a key", with_secret, errors, (), "WatermarkError", body=new, status=201)
    yield Operation(keys.PATH, "post", "create key", create)

    parameters = [
        parameter("owner", "Keeps the keys that have this owner, written NAME=VALUE."),
        parameter("starting_after", "The last page's next_cursor."),
        limit(keys.DEFAULT_LIMIT, keys.MAX_LIMIT),
    ]
    page = record(data=array(key), has_more=BOOLEAN, next_cursor=STRING_OR_NULL)
    listing = described("List the keys", page, {400: INVALID}, parameters, "WatermarkError")
    yield Operation(keys.PATH, "get", "list keys", listing)

    path = f"{keys.PATH}/{{name}}"
    yield Operation(path, "get", "get key", _on_a_key("One key", key))
    yield Operation(path, "patch", "update key", _on_a_key("Change a key", key, closed(**_SETTINGS, disabled=BOOLEAN)))
    yield Operation(path, "delete", "delete key", _on_a_key("Delete a key", None))
    grace = closed(grace={**STRING, "description": "How long the old secret still works, like 24h.", "default": "0s"})
    yield Operation(f"{path}/rotate", "post", "rotate key", _on_a_key("Give a key a new secret", with_secret, grace))
    webhook = _on_a_key("Set a key's webhook", record(url=STRING, secret=STRING), closed("url", url=STRING))
    yield Operation(f"{path}/webhook", "put", "set webhook", webhook)
    yield Operation(f"{path}/webhook", "delete", "remove webhook", _on_a_key("Remove a key's webhook", None))
