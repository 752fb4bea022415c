"""A configured table as the styles see it: whether the store may be served, and how parameters select its rows."""

from email.utils import formatdate

from gapless.api.request.errors import ApiError, unavailable
from gapless.api.request.query import Query
from gapless.clock import SECOND
from gapless.config import Config
from gapless.config.spec import Layout, Spec, allows
from gapless.db import is_postgres
from gapless.reading.filters import objection
from gapless.store.facets import wanted_facet
from gapless.store.model import Selection, State


class Served:
    def __init__(self, config: Config, name: str, last_served: Spec | None = None) -> None:
        """Rows that were rendered under `last_served` are what this server showed until these settings came."""
        self._last_served = last_served
        self.name = name
        self.table = config.tables[name]
        self.spec = Spec.of(config, name)
        self.listed_name = config.listed_name(name)
        self.filters = {self.table.field_of(column): column for column in self.table.filters}
        self._booleans_are_integers = not is_postgres(config.source)

    def safe_layout(self, state: State) -> Layout | None:
        """None unless the rows are there, and were rendered under settings that show no more than ours would."""
        layout, spec = state.layout, state.spec
        if not (layout and spec) or spec == self.spec:
            return layout
        is_being_replaced = spec == self._last_served and not state.fault
        safe = (
            self.spec.has_rules_of(spec)
            and (layout.key or not self.spec.needs_key)
            and all(c.field not in self.spec.reserved for c in layout.columns)
            and (is_being_replaced or self._hides_nothing_of(spec, layout))
        )
        return layout if safe else None

    def _hides_nothing_of(self, spec: Spec, layout: Layout) -> bool:
        """A field obeys the rules of the tables that it reads. Only the source knows which those are, so all count."""
        has_fields = any(column.origin for column in layout.columns)
        with_new_rules = {name for name, owner in self.spec.owners.items() if owner != spec.owners.get(name)}
        if has_fields and with_new_rules - {self.name}:
            return False
        return all(allows(self.spec, column) for column in layout.columns)

    def last_served(self, state: State | None) -> Spec | None:
        """For the next settings, by the table's state if that is known."""
        return state.spec if state and self.safe_layout(state) else self._last_served

    def layout(self, state: State) -> Layout:
        if layout := self.safe_layout(state):
            return layout
        raise unavailable(f"Table '{self.table.api_name}' is not ready yet. Please retry.")

    def conditions(self, query: Query) -> dict[str, str]:
        """The parameters that narrow a list. A cursor is good only with the same ones."""
        return {name: query[name] for name in (*sorted(self.filters), "start_date", "end_date") if name in query}

    def selection(self, state: State, query: Query) -> Selection:
        layout, selection = self.layout(state), Selection()
        indexed = state.spec or self.spec
        for field, name in self.filters.items():
            if field in query:
                column = layout.column(name)
                if not column or name not in indexed.filters:
                    raise unavailable(f"The filter '{field}' is not ready yet. Please retry.")
                # Such a value would match no row, and that would look like an answer.
                if reason := objection(query[field], column, booleans_are_integers=self._booleans_are_integers):
                    raise ApiError(400, "invalid_request", f"{field}: {reason}", param=field)
                selection.equal[indexed.filters.index(name)] = wanted_facet(query[field], column.type)
        if self.spec.date_column and ("start_date" in query or "end_date" in query):
            if indexed.date_column != self.spec.date_column:
                raise unavailable("The date filters are not ready yet. Please retry.")
            least, greatest = query.date("start_date") or b"0000", query.date("end_date") or b"9999-99"
            selection.between = len(indexed.filters), least, greatest
        return selection


def as_of(state: State) -> dict[str, str]:
    """Clients start to follow changes from a list's Date, so it is the horizon and never the clock.

    A time past the horizon would skip changes. One before it may be below the floor, as after an expiry.
    It is for first pages only, which bring the horizon up to date. Otherwise it would tell when any owner last wrote.
    """
    return {"Date": formatdate(state.horizon // SECOND, usegmt=True)}
