"""Which handler answers a path. Paths are compared as plain text, since they hold users' names."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial

from starlette.responses import Response

from gapless.api.admin import discovery, keys, openapi, operating
from gapless.api.request.call import Call
from gapless.api.request.errors import ApiError, Wording, as_position, as_problem, as_watermark
from gapless.api.request.service import Service
from gapless.api.styles import by_id, position, shape, sync, table_changes, table_pages, watermark
from gapless.api.styles.served import Served
from gapless.api.styles.sync_tables import Directory
from gapless.config import Config
from gapless.config.spec import Spec

Handler = Callable[[Call], Awaitable[Response]]


@dataclass(frozen=True)
class Route:
    handlers: dict[str, Handler]  # by method
    wording: Wording = as_problem


def not_found() -> ApiError:
    return ApiError(404, "resource_missing", "There is nothing at this path.")


UNKNOWN = Route({})

# These need no key.
OPEN: dict[str, Callable[[Service], Awaitable[Response]]] = {
    "/_gapless/health": discovery.health,
    "/_gapless/console": operating.console,
    "/_gapless/console/": operating.to_console,
}


class Routes:
    def __init__(self, config: Config, last_served: Mapping[str, Spec]) -> None:
        self.tables = tables = [Served(config, name, last_served.get(name)) for name in config.tables]
        self._exact: dict[str, Route] = {}
        self._below = {"/v1/raw/": Route({"GET": table_pages.unknown_raw_table})}
        for served in tables:
            self._add_table(config, served)
        self._add("/v1/changes", table_changes.changes)
        self._add("/v1/catalog", table_changes.catalog)
        self._add("/v1/raw/tables", table_changes.raw_tables)
        directory = Directory(tables)
        self._exact[sync.PATH] = Route({"POST": partial(sync.respond, directory)}, as_watermark)
        self._add(shape.PATH, partial(shape.respond, directory), as_watermark)
        self._add("/_gapless/feeds", partial(discovery.feeds, tables))
        self._exact[keys.PATH] = Route({"GET": keys.list_keys, "POST": keys.create}, as_watermark)
        self._below[f"{keys.PATH}/"] = Route(dict.fromkeys(keys.METHODS, keys.one_key), as_watermark)
        reports = operating.Reports()
        console_data: Handler = partial(operating.console_data, reports)
        self._exact["/_gapless/status"] = Route({"GET": console_data, "POST": console_data}, as_watermark)
        self._add("/_gapless/metrics", partial(operating.metrics, reports))
        self._add("/openapi.json", partial(openapi.describe, tables))

    def _add(self, path: str, get: Handler, wording: Wording = as_problem) -> None:
        self._exact[path] = Route({"GET": get}, wording)

    def _add_table(self, config: Config, served: Served) -> None:
        table = served.table
        self._add(f"/v1/raw/{served.name}", partial(table_pages.page, served, raw=True))
        if table.category:
            self._add(config.table_path(served.name), partial(table_pages.page, served, raw=False))
        if table.watermark:
            self._add(table.watermark.path, partial(watermark.list_rows, served), as_watermark)
            one: dict[str, Handler] = {"GET": partial(by_id.get_row, served), "PATCH": partial(by_id.patch_row, served)}
            self._below[f"{table.watermark.path}/"] = Route(one, as_watermark)
        if feed := table.position:
            self._add(f"{feed.path}/changes", partial(position.changes, served, feed), as_position)
            self._add(f"{feed.path}/{feed.list_name}", partial(position.list_rows, served, feed), as_position)

    def find(self, path: str) -> tuple[Route, str]:
        """The route, and the rest of the path below it."""
        if route := self._exact.get(path) or self._exact.get(path.removesuffix("/")):
            return route, ""
        for prefix, route in self._below.items():
            if path.startswith(prefix):
                return route, path[len(prefix) :]
        return UNKNOWN, ""
