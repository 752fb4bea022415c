"""A request's body."""

from starlette.requests import Request

from gapless.api.request.errors import ApiError

_KEPT = "gapless.body"


async def read_body(request: Request, most: int) -> bytes:
    """Refuses it as soon as it has more than `most` bytes. It is kept, in case the request is answered again."""
    if _KEPT not in request.scope:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                raise ApiError(413, "invalid_request", f"The body is larger than {most} bytes.")
        request.scope[_KEPT] = bytes(body)
    return bytes(request.scope[_KEPT])
