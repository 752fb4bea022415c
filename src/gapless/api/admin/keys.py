"""`/_gapless/keys`: an admin key manages the transformed ones."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar
from urllib.parse import unquote

import msgspec
from starlette.responses import Response

from gapless.access.keys.api_keys import NameTakenError, NoSuchKeyError
from gapless.access.keys.key_settings import BadSettingError, owners_from_pairs
from gapless.access.keys.manager import KeyManager
from gapless.api.request.body import read_body
from gapless.api.request.call import Call
from gapless.api.request.errors import ApiError, bad_parameter, json_response
from gapless.errors import nearest

P = ParamSpec("P")
T = TypeVar("T")

PATH = "/_gapless/keys"
DEFAULT_LIMIT, MAX_LIMIT = 100, 1000
MAX_BODY = 2**20

_OF_A_NEW_KEY = ("name", "type", "owners", "scopes", "categories", "tables", "expires", "rate_limit")


def _for_admins(handler: Callable[[Call, KeyManager], Awaitable[Response]]) -> Callable[[Call], Awaitable[Response]]:
    @wraps(handler)
    async def handle(call: Call) -> Response:
        if not call.key.admin:
            raise ApiError(403, "not_permitted", "This needs an admin key.")
        actor = f"the admin key {call.key.name!r} in {call.log_entry.id}"
        keys = KeyManager(call.service.config, lambda: nullcontext(call.service.store), actor, types=["transformed"])
        try:
            return await handler(call, keys)
        except BadSettingError as error:
            raise bad_parameter(error.setting, error.reason) from None
        except NoSuchKeyError as error:
            raise ApiError(404, "resource_missing", str(error)) from None
        except NameTakenError as error:
            raise ApiError(409, "already_exists", str(error), param="name") from None

    return handle


async def _run(call: Call, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return await call.service.in_thread(partial(work, *args, **kwargs))


async def _body(call: Call, known: Collection[str] | None = None) -> dict[str, Any]:
    call.query()
    try:
        body = msgspec.json.decode(await read_body(call.request, MAX_BODY) or b"{}", type=dict[str, Any])
    except (ValueError, RecursionError):
        raise ApiError(400, "invalid_request", "The body must be a JSON object.") from None
    for field in body:
        if known is not None and field not in known:
            raise bad_parameter(field, f"Unknown field. {nearest(field[:200], known)}")
    return body


def _target(call: Call) -> tuple[str, str]:
    """The key's name, and what follows it in the path. A slash within a name comes as %2F."""
    sent = call.request.scope.get("raw_path") or call.rest.encode()
    last = unquote(sent.rpartition(b"/")[2])
    if last in ("rotate", "webhook") and call.rest.endswith(f"/{last}"):
        return call.rest.removesuffix(f"/{last}"), last
    return call.rest, ""


@_for_admins
async def create(call: Call, keys: KeyManager) -> Response:
    body = await _body(call, _OF_A_NEW_KEY)
    name = body.pop("name", None)
    if name in (".", ".."):  # HTTP clients take these out of a path, so the key could not be reached again
        raise bad_parameter("name", "Must not be . or .., which cannot stand in a URL.")
    secret = await _run(call, keys.create, name, **body)
    return json_response({**asdict(await _run(call, keys.get, name)), "secret": secret}, status=201)


@_for_admins
async def list_keys(call: Call, keys: KeyManager) -> Response:
    query = call.query(("owner", "limit", "starting_after"))
    limit, after = query.limit(DEFAULT_LIMIT, MAX_LIMIT), query.get("starting_after", "")
    if "\0" in after:
        raise bad_parameter("starting_after", "Must be the last page's next_cursor.")
    try:
        owners = owners_from_pairs([query["owner"]] if "owner" in query else [])
    except BadSettingError as error:
        raise bad_parameter("owner", error.reason) from None
    found = await _run(call, keys.list, owners=owners, starting_after=after, limit=limit + 1)
    page, has_more = found[:limit], len(found) > limit
    return json_response({"data": page, "has_more": has_more, "next_cursor": page[-1].name if has_more else None})


@_for_admins
async def one_key(call: Call, keys: KeyManager) -> Response:
    """Every request below the path of a key."""
    name, part = _target(call)
    actions = _ACTIONS[part]
    method = "GET" if call.request.method == "HEAD" else call.request.method
    if method not in actions:
        allowed = ", ".join(actions)
        raise ApiError(405, "invalid_request", f"This path takes {allowed}.", headers={"Allow": allowed})
    return await actions[method](call, keys, name)


async def _get(call: Call, keys: KeyManager, name: str) -> Response:
    call.query()
    return json_response(await _run(call, keys.get, name))


async def _update(call: Call, keys: KeyManager, name: str) -> Response:
    if body := await _body(call):
        await _run(call, keys.update, name, **body)
    return await _get(call, keys, name)


async def _delete(call: Call, keys: KeyManager, name: str) -> Response:
    call.query()
    await _run(call, keys.delete, name)
    return Response(status_code=204)


async def _rotate(call: Call, keys: KeyManager, name: str) -> Response:
    secret = await _run(call, keys.rotate, name, **await _body(call, ["grace"]))
    return json_response({**asdict(await _run(call, keys.get, name)), "secret": secret})


async def _set_webhook(call: Call, keys: KeyManager, name: str) -> Response:
    url = (await _body(call, ["url"])).get("url")
    if url is None:
        raise bad_parameter("url", "Required. DELETE removes a webhook.")
    return json_response({"url": url, "secret": await _run(call, keys.set_webhook, name, url)})


async def _remove_webhook(call: Call, keys: KeyManager, name: str) -> Response:
    call.query()
    await _run(call, keys.set_webhook, name, None)
    return Response(status_code=204)


# By what follows the key's name in the path, and then by method.
_ACTIONS = {
    "": {"GET": _get, "PATCH": _update, "DELETE": _delete},
    "rotate": {"POST": _rotate},
    "webhook": {"PUT": _set_webhook, "DELETE": _remove_webhook},
}
METHODS = [*dict.fromkeys(method for actions in _ACTIONS.values() for method in actions)]
