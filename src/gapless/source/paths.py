"""Lets an expression follow foreign keys, as in `NOT repo_id.is_private`.

Each parent on the way is joined to the expression's table, and offers its values under names that no user's column
has. Such a name takes the place of each path, and the rest of the expression reaches the database as it was typed.

They are outer joins, so a path that leads nowhere is null. Subqueries would do that too. But SQLite would forget their
collation, and MySQL would compute them for the whole table in order to read one row.
"""

from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from gapless.config.expressions import Token, dotted_names, tokens
from gapless.db import quote
from gapless.source.layout import MisfitError

if TYPE_CHECKING:
    from gapless.source.joins import Node, Tree

MAX_JOINS = 40  # MySQL joins at most 61 tables, and the owners need some too

Restrict = Callable[["Node"], object]  # keeps a node to the rows that the reader may see


class Compiled(NamedTuple):
    sql: str
    names: list[str]  # that stand for its paths
    hidden: str  # if it is not empty: holds for a row whose paths reach a parent that the reader must not see


class _Step:
    """One parent."""

    def __init__(self, node: "Node") -> None:
        self.node = node
        self.on = ""
        self.next: dict[str, _Step] = {}  # by foreign key
        self._offered: dict[str, str] = {}

    def offer(self, value: str) -> str:
        """The name under which the expression sees a value of this parent."""
        return self._offered.setdefault(value, f"gapless_{self.node.alias}_{len(self._offered)}")

    def column(self, name: str) -> str:
        return self.offer(self.node.column(name).sql)

    def join(self) -> str:
        offered = ", ".join(f"{value} AS {name}" for value, name in self._offered.items())
        return f" LEFT JOIN (SELECT {offered} FROM {self.node.rows()}) AS gapless_{self.node.alias} ON {self.on}"

    def hidden(self) -> str:
        node = self.node
        reasons = [*(f"({condition}) IS NOT TRUE" for condition in node.required), _any_hidden(self.next)]
        if not (reason := " OR ".join(filter(None, reasons))):
            return ""
        return f"EXISTS (SELECT 1 FROM {node.rows()} WHERE {node.link} AND ({reason}))"


def _any_hidden(steps: dict[str, _Step]) -> str:
    return " OR ".join(filter(None, (step.hidden() for step in steps.values())))


class Paths:
    """Those of all the expressions on one node."""

    def __init__(self, node: "Node", tree: "Tree") -> None:
        self._node = node
        self._tree = tree
        self._steps: list[_Step] = []  # each comes after those that it needs
        # The first steps that conditions share. Those of `Tree.deleting` are apart, since it must see each route taken.
        self._shared: dict[bool, dict[str, _Step]] = {False: {}, True: {}}

    def joins(self) -> str:
        """For FROM, after the node's table under its own name."""
        return "".join(step.join() for step in self._steps)

    def compile(self, sql: str, restrict: Restrict | None = None) -> Compiled:
        first = {} if restrict else self._shared[self._tree.is_deleting]
        compiled, copied, names = "", 0, []
        for start, (*foreign_keys, last) in self._paths_in(sql):
            step, following = None, first
            for token in foreign_keys:
                name = _meant(sql, token, (step.node if step else self._node).names)
                if name not in following:
                    following[name] = self._add(step, name, restrict)
                step = following[name]
                following = step.next
            assert step
            names.append(step.column(_meant(sql, last, step.node.names)))
            compiled, copied = f"{compiled}{sql[copied:start]} {names[-1]} ", last.end
        return Compiled(compiled + sql[copied:], names, _any_hidden(first) if restrict else "")

    def _add(self, before: _Step | None, foreign_key: str, restrict: Restrict | None) -> _Step:
        if len(self._steps) >= MAX_JOINS:
            raise MisfitError(
                f"the expressions on {self._node.name!r} follow more than {MAX_JOINS} foreign keys in all",
                "Compute some of them in a field that has a `parent`.",
            )
        step = _Step((before.node if before else self._node).parent(foreign_key))
        join = step.node.route[-1]
        if restrict:
            restrict(step.node)
        step.on = join.condition(before.column if before else quote, step.column)
        if join.when:
            holds = before.offer(before.node.holds(join.when)) if before else f"({self.compile(join.when).sql}\n)"
            step.on += f" AND {holds}"
        self._steps.append(step)
        return step

    def _paths_in(self, sql: str) -> Iterator[tuple[int, list[Token]]]:
        """Where each path starts, and its names. Other dotted names are the database's to understand."""
        node, runs = self._node, dotted_names(sql)
        found = tokens(sql)
        # Only with `poll` may there be a subquery. Its tables and their aliases stand somewhere with no dot after.
        dotted = {token for run in runs for token in run[:-1]}
        has_subquery = any(token.kind == "word" and token.value == "select" for token in found)
        aliases = {token.value for token in found if token.is_name and token not in dotted} if has_subquery else ()
        for run in runs:
            path = run
            if run[0].value == node.bare_name:
                path = run[1:]
            elif run[1].value == node.bare_name and _meant(sql, run[0], node.names) not in node.references:
                path = run[2:]  # after a schema
            if len(path) > 1 and path[0].value not in aliases and _meant(sql, path[0], node.names) in node.names:
                yield run[0].start, path


def _meant(sql: str, token: Token, known: Collection[str]) -> str:
    """The name as it is declared. As in SQL, it may be typed in another case."""
    typed = sql[token.start : token.end]
    if token.kind == "quoted":
        typed = typed[1:-1].replace(typed[0] * 2, typed[0])
    elif token.value in known:
        return token.value
    return typed if typed in known else next((name for name in known if name.lower() == token.value), typed)
