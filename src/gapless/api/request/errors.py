"""Errors, and how each style words them."""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.responses import Response

from gapless.api.request.sending import PIECE, LargeResponse

encode = msgspec.json.Encoder(decimal_format="number").encode


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        as_problem: tuple[int, str] | None = None,
        reason: str | None = None,
    ) -> None:
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.headers = {"Cache-Control": "no-store", **(headers or {})}
        self.as_problem = as_problem or (status, message)  # where the tables style differs
        self.reason = reason  # for the log: what the operator needs, and the caller must not be told


def bad_parameter(name: str, reason: str, code: str = "invalid_request") -> ApiError:
    return ApiError(400, code, f"{name}: {reason}", param=name, as_problem=(422, f"query -> {name}: {reason}"))


def unauthorized(message: str, status: int, detail: str, reason: str | None = None) -> ApiError:
    """`status` and `detail` are the tables style's."""
    headers = {"WWW-Authenticate": "Bearer"}
    return ApiError(401, "unauthorized", message, headers=headers, as_problem=(status, detail), reason=reason)


def unavailable(message: str = "The service is unavailable at this time. Please retry.") -> ApiError:
    return ApiError(503, "unavailable", message, headers={"Retry-After": "2"})


def window_expired(remedy: str) -> ApiError:
    return ApiError(400, "sync_window_expired", f"Deletions since that point are no longer all known. {remedy}")


def json_response(
    body: Any, headers: Mapping[str, str] | None = None, status: int = 200, media_type: str = "application/json"
) -> Response:
    return _response([body if type(body) is bytes else encode(body)], status, headers, media_type)


def page_response(parts: list[bytes], headers: Mapping[str, str] | None = None) -> Response:
    """For JSON that is encoded already, and may be too large to copy for nothing."""
    return _response(parts, 200, headers, "application/json")


def _response(parts: list[bytes], status: int, headers: Mapping[str, str] | None, media_type: str) -> Response:
    if sum(map(len, parts)) > PIECE:
        return LargeResponse(parts, status, headers, media_type)
    return Response(b"".join(parts), status, headers, media_type)


# Renders a refusal, given the request's path and id.
Wording = Callable[[ApiError, str, str], Response]


def as_problem(refusal: ApiError, path: str, request_id: str) -> Response:
    status, detail = refusal.as_problem
    title = HTTPStatus(status).phrase
    body = {"type": "about:blank", "title": title, "status": status, "detail": detail, "instance": quote(path[:2000])}
    return json_response(body, refusal.headers, status, "application/problem+json")


def as_watermark(refusal: ApiError, path: str, request_id: str) -> Response:
    error = {"code": refusal.code, "message": refusal.message}
    if refusal.param is not None:
        error["param"] = refusal.param
    return json_response({"error": error}, refusal.headers, refusal.status)


def as_position(refusal: ApiError, path: str, request_id: str) -> Response:
    body = {"error": {"code": refusal.code, "message": refusal.message}, "meta": {"request_id": request_id}}
    return json_response(body, refusal.headers, refusal.status)
