"""The tables that a sync or a shape asks for: their names, and what of each the caller may see."""

from collections.abc import Sequence
from dataclasses import dataclass

from gapless.access import permissions
from gapless.access.grants import Grant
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
        self._listed: dict[str, list[Served]] = {}
        for served in tables:
            self._listed.setdefault(served.listed_name, []).append(served)
        self._by_table_name = {served.name: served for served in tables}

    def name_of(self, call: Call, served: Served) -> str:
        return served.listed_name if len(self._open_to(call, served.listed_name)) == 1 else served.name

    def admit(self, call: Call, name: str, parameter: str) -> Wanted:
        """An unknown table is refused just as a closed one is, so that the answer does not show which there are."""
        found = self._open_to(call, name)
        if len(found) != 1:
            served = self._by_table_name.get(name)
            found = [served] if served and served in self._open_to(call, served.listed_name) else []
        if not found or self.name_of(call, found[0]) != name:
            message = f"This key may not read a table called '{name[:200]}'. /_gapless/feeds lists those that it may."
            raise ApiError(403, "not_permitted", message, param=parameter)
        return Wanted(name, found[0], call.admit(found[0].name, "sync"), filters={})

    def _open_to(self, call: Call, name: str) -> list[Served]:
        return [t for t in self._listed.get(name, ()) if permissions.may_read(call.key, t.name, t.table)]
