"""What sync and the three styles share: following a cursor, and checking a list against its total.

Their bookmarks are alike: the `params` of the next request, and a `draft` of the read's checkpoint.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from gapless.errors import GaplessError
from gapless.mirroring.http import Http, Params, Request, Response, shown

Marks = dict[str, Any]  # a checkpoint, or a part of one

SERVERS_FAULT = "The fault is the server's."


def is_bookmark(checkpoint: Marks | None) -> bool:
    return checkpoint is not None and "params" in checkpoint


def follow_cursor(
    http: Http, request: Request, parameter: str, cursor_in: Callable[[Any], tuple[bool, object]]
) -> Iterator[tuple[Response, Params | None]]:
    """Each answer, and the next request's parameters. That request is under way while the caller writes this page.

    `cursor_in` says of a body whether more follows, and with which cursor.
    """
    visited = {hash(request.params.get(parameter))}
    response = http.send(request)
    while True:
        has_more, cursor = cursor_in(response.body)
        if not has_more:
            yield response, None
            return
        if cursor is None or cursor == "":
            raise GaplessError(f"{shown(request.url)} says that more rows follow, but gives no next_cursor.")
        if hash(str(cursor)) in visited:
            message = f"{shown(request.url)} gave the same cursor twice, so its pages would never end."
            raise GaplessError(message, SERVERS_FAULT)
        visited.add(hash(str(cursor)))
        request = replace(request, params={**request.params, parameter: cursor})
        arriving = http.start(request)
        yield response, request.params
        response = arriving.result()


def tallied(tally: Marks | None, response: Response, *, is_last: bool, is_snapshot: bool = False) -> Marks:
    """Count a page of a read of every row, and refuse a list that ends short of its `total`.

    The first page's total counts. But a list that is no snapshot may lose rows while it is read, and then says so.
    """
    body = response.body
    total = body.total if isinstance(body.total, int) else None
    received, promised = (tally["received"], tally["promised"]) if tally else (0, total or 0)
    received += len(body.data)
    if total is not None and not is_snapshot:
        promised = min(promised, total)
    if is_last and received < promised:
        message = f"{shown(response.url)} ended its list after {received:,} of the {promised:,} rows in its `total`."
        raise GaplessError(message, SERVERS_FAULT)
    return {"received": received, "promised": promised}
