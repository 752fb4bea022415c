"""The tables that a sync or a shape asks for: their names, and what of each the caller may see."""

from collections.abc import Sequence
from dataclasses import dataclass

from gapless.access.rules import permissions
from gapless.access.rules.grants import Grant
from gapless.api.request.call import Call
from gapless.api.request.errors import ApiError
from gapless.api.request.query import Query
from gapless.api.styles.served import Served
from gapless.store.model import Selection, State


@dataclass(slots=True)
class Wanted:
    """One table of a request."""

    name: str  # as the client calls it
    served: Served
    grant: Grant
    filters: dict[str, str]

    @property
    def identity(self) -> list[object]:
        """All that decides which rows it has. A checkpoint or a cursor is good only for the same."""
        return [self.served.name, self.grant.identity, sorted(self.filters.items())]

    def selection(self, state: State) -> Selection:
        return self.served.selection(state, Query.of(self.filters))


class Directory:
    """Finds a table by the name that discovery shows to the caller."""

    def __init__(self, tables: Sequence[Served]) -> None:
        self._by_name: dict[str, list[Served]] = {}  # the tables that some caller may mean by each name
        for served in tables:
            self._by_name.setdefault(served.listed_name, []).append(served)
        for served in tables:
            if served.name != served.listed_name:
                self._by_name.setdefault(served.name, []).append(served)

    def admit(self, call: Call, name: str, parameter: str) -> Wanted:
        """An unknown table is refused just as a closed one is, so that the answer does not show which there are."""
        for served in self._by_name.get(name, ()):
            is_meant = permissions.sync_name(call.key, call.service.config, served.name) == name
            if is_meant and permissions.may_read(call.key, served.name, served.table):
                return Wanted(name, served, call.admit(served.name, "sync"), filters={})
        message = f"This key may not read a table called '{name[:200]}'. /_gapless/feeds lists those that it may."
        raise ApiError(403, "not_permitted", message, param=parameter)
