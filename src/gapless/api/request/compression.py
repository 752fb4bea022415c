"""Compresses large bodies. The fastest levels already take JSON down to a fraction."""

import gzip
import re
import sys
from collections.abc import Callable
from functools import partial

from starlette.responses import Response

from gapless.api.request.sending import LargeResponse
from gapless.api.request.service import Service

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LARGE = 2048
_WORTH_A_THREAD = 2**16
_CODINGS: dict[str, Callable[[bytes], bytes]] = {
    "zstd": partial(zstd.compress, level=1),
    "gzip": partial(gzip.compress, compresslevel=1, mtime=0),
}


async def compress(response: Response, accepted: str, service: Service) -> None:
    parts = response.parts if isinstance(response, LargeResponse) else [response.body]
    if (size := sum(map(len, parts))) < _LARGE:
        return
    response.headers.add_vary_header("Accept-Encoding")
    offers = (offer.partition(";") for offer in accepted.lower().replace(" ", "").split(","))
    wanted = {name: not re.fullmatch(r"q=0(\.0*)?", quality) for name, _, quality in offers}
    if coding := next((name for name in _CODINGS if wanted.get(name, name == "gzip" and wanted.get("*"))), None):

        def pack() -> bytes:
            return _CODINGS[coding](b"".join(parts))

        body = await service.in_thread(pack) if size > _WORTH_A_THREAD else pack()
        if isinstance(response, LargeResponse):
            response.parts = [body]
        else:
            response.body = body
        response.headers["Content-Encoding"] = coding
        response.headers["Content-Length"] = str(len(body))
