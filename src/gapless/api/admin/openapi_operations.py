"""One operation of an OpenAPI description, with the errors that every route shares."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gapless.api.admin.openapi_schemas import ERRORS, INTEGER, STRING, Json

_ALWAYS = {
    401: "No key, or one that is not valid.",
    403: "The key may not do this.",
    414: "The URL is too long.",
    429: "The key has used up its requests for this hour, or has too many waiting.",
    503: "The store or the table is not ready. Retry later.",
}
BAD_PARAMETER = {422: "A parameter is missing, unknown or out of range."}
INVALID = "invalid_request: a parameter is unknown or bad."
BAD_BODY = {400: "invalid_request: a bad field or value.", 413: "invalid_request: the body is too large."}

HEADERS: Json = {
    "Gapless-Stale-Since": {
        "description": "Sent only when the answer may lack recent changes. It is complete up to this time.",
        "schema": {**STRING, "format": "date-time"},
    },
    "Retry-After": {"description": "Seconds to wait before trying again.", "schema": INTEGER},
}


class Operation(NamedTuple):
    path: str
    method: str
    name: str  # which a generated client gives its function
    description: Json


def described(
    summary: str,
    answer: Json | None,
    errors: Mapping[int, str],
    parameters: Sequence[Json] = (),
    wording: str = "Problem",
    *,
    body: Json | None = None,
    status: int = 200,
) -> Json:
    """`answer` and `body` are the schemas of the response and the request. `wording` is one of `ERRORS`."""
    error = {ERRORS[wording][0]: {"schema": {"$ref": f"#/components/schemas/{wording}"}}}
    responses: Json = {str(status): {"description": "Success.", **({"content": as_json(answer)} if answer else {})}}
    for code, description in sorted({**_ALWAYS, **errors}.items()):
        responses[str(code)] = {"description": description, "content": error}
    for code in (429, 503):
        _add_header(responses[str(code)], "Retry-After")
    request = {"requestBody": {"required": True, "content": as_json(body)}} if body else {}
    return {"summary": summary, "parameters": parameters, **request, "responses": responses}


def may_be_stale(operations: Iterable[Operation]) -> Iterator[Operation]:
    """For those that answer from tables. A row that is not found may be news too."""
    for operation in operations:
        responses = operation.description["responses"]
        for code in responses.keys() & {"200", "304", "404"}:
            _add_header(responses[code], "Gapless-Stale-Since")
        yield operation


def _add_header(response: Json, name: str) -> None:
    response.setdefault("headers", {})[name] = {"$ref": f"#/components/headers/{name}"}


def as_json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def path_parameter(name: str, description: str) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": STRING, "description": description}
