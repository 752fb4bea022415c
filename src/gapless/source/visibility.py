"""Whose each row is, and which rows count as deleted: for a table itself, and for those that its fields read.

A field must not show what the other table's own feed hides. So it takes on that table's `deleted_when` and
`deleted_with`, and keeps to the rows that every reader of the object may see.
"""

from collections.abc import Sequence
from functools import cache

from gapless.config.readers import NOBODY, Readers, RuleSpec
from gapless.config.spec import Deletion, Owner, Spec
from gapless.source.joins import Node, Tree
from gapless.source.layout import MisfitError
from gapless.source.plan import Catalog, Join, Scalar

_ALL_ROWS = "If whoever reads this table may see all those rows, set all_rows = true on the field."

_Path = list[str]  # foreign keys to follow, then a column


def owner_of(node: Node, path: _Path) -> Scalar:
    """Where `North` and `north` are one value, a foreign key may hold either. The owner is as its parent spells it."""
    column, *rest = path
    if rest:
        parent = node.parent(column)
        return parent.look_up(owner_of(parent, rest))
    own = node.column(column)
    if own.type == "json":
        raise MisfitError(
            f"{column!r} of {node.name!r} is an array or a document, and a row has one owner",
            "Name a column of one value. If several may read a row, give it an owner that has [[members]].",
        )
    if not node.has_other_spellings(column):
        return own
    parent = node.parent(column)
    spelled = parent.look_up(owner_of(parent, [*parent.route[-1].columns]))
    return own._replace(sql=f"COALESCE({spelled.sql}, {own.sql})")


def readers_value(
    readers: Readers, owners: Sequence[Scalar | None], conditions: Sequence[str | None], catalog: Catalog
) -> Scalar:
    """All that `Readers` needs to know of a row, as one value. Each rule has an owner, unless it is for everyone."""

    def only_if(condition: str | None, sql: str) -> str:
        return f"CASE WHEN {condition} THEN {sql} END" if condition else sql

    if not readers.are_named:
        owner = next(filter(None, owners), Scalar("NULL", "any"))
        return owner._replace(sql=only_if(next(iter(conditions), None), owner.sql))
    digits = [catalog.hexadecimal(catalog.owner_bytes(owner).sql) if owner else "''" for owner in owners]
    parts = [f"COALESCE({only_if(*pair)}, '{NOBODY}')" for pair in zip(conditions, digits, strict=True)]
    return Scalar("(" + " || ',' || ".join(parts) + ")", "text", catalog.native_text)


class Visibility:
    def __init__(self, tree: Tree, spec: Spec) -> None:
        self._tree = tree
        self._spec = spec
        self._own = cache(lambda path: owner_of(tree.root, [*path]))

    def parent_lives(self, node: Node, foreign_key: str, *, chain: tuple[Node, ...] = ()) -> str:
        """The condition under which a row is not deleted with its parent. A row with a null foreign key has none."""
        parent, chain = node.parent(foreign_key), (*chain, node)
        if any(parent.relation.sql == earlier.relation.sql for earlier in chain):
            raise MisfitError(f"it leads back to {parent.name!r}, and such a chain has no end")
        if not (deletion := self._tree.setting(parent.relation, self._spec.deletions)):
            raise MisfitError(
                f"{foreign_key!r} leads to {parent.name!r}, which has no deleted_when",
                "Configure that table with one, or remove `deleted_with`.",
            )
        if deletion.with_parent:
            parent.require(self.parent_lives(parent, deletion.with_parent, chain=chain))
        exists = f"EXISTS (SELECT 1 FROM {parent.rows(deletion.when)} WHERE {parent.condition})"
        return f"({node.refers_to_nothing(parent)} OR {exists})"

    def restrict(self, node: Node) -> list[Deletion | Owner]:
        """Keep a parent or children to what their own feed shows the object's reader. Returns the rules it took."""
        taken: list[Deletion | Owner] = []
        if (deletion := self._tree.setting(node.relation, self._spec.deletions)) and self._delete(node, deletion):
            taken.append(deletion)
        if (owner := self._tree.setting(node.relation, self._spec.owners)) and self._keep_to_readers(
            node, owner.as_rules
        ):
            taken.append(owner)
        return taken

    def _delete(self, node: Node, deletion: Deletion) -> bool:
        join = node.route[-1]
        # Children that go with the very row that lists them need no check.
        with_parent = None if join.to_children and deletion.with_parent == join.name else deletion.with_parent
        try:
            if deletion.when:
                node.leave_out(deletion.when)
            if with_parent:
                node.require(self.parent_lives(node, with_parent))
        except MisfitError as error:
            raise MisfitError(error.message, f"{error.hint or ''} {_ALL_ROWS}".lstrip()) from None
        return bool(deletion.when or with_parent)

    def _keep_to_readers(self, node: Node, theirs: Sequence[RuleSpec]) -> bool:
        """An object is the same for all its readers, so each of its rules must be matched by one of the node's."""
        ours, before = self._spec.owners.get(self._spec.table), node.condition
        readers, is_plain = Readers(theirs), not (ours and ours.rules)
        for rule in ours.as_rules if ours else [RuleSpec()]:  # whoever reads a table with no owner sees all of it
            is_matched = bool(ours) and any(other.name == rule.name for other in theirs)
            if node.route[-1].to_children and readers.names and not is_matched:  # the list would lack all owners' rows
                raise MisfitError(_other_readers(node.name, rule, readers.names if is_plain else []), _ALL_ROWS)
            if is_matched or readers.may_be_public:
                self._require_reader(node, rule, theirs, is_only_rule=is_plain)
            else:  # the object itself names this parent, as an issue names its author
                _require_any_reader(node, theirs)
        return node.condition != before

    def _require_reader(self, node: Node, rule: RuleSpec, theirs: Sequence[RuleSpec], *, is_only_rule: bool) -> None:
        """Whoever sees the object by this rule must see the node's row."""
        paths = [[*rule.path]]
        for join in node.route:
            paths = [same for path in paths for same in _from_next(path, join)]
        ways = [f"NOT {self._tree.root.holds(rule.when)}"] if rule.when else []  # in which it may be so
        if not (rule.is_public or is_only_rule):
            ways.append(f"{self._own(rule.path).sql} IS NULL")
        for other in theirs:
            if not (other.is_public or other.name == rule.name):
                continue
            terms = [node.holds(other.when)] if other.when else []
            if not (other.is_public or [*other.path] in paths):  # else it could have no other owner
                allowed = [self._comparable(self._own(rule.path))]
                # A parent with no owner is one that all may use, such as a built-in category.
                allowed += [self._tree.catalog.no_bytes] if len(theirs) == 1 and not node.route[-1].to_children else []
                terms.append(f"{self._comparable(owner_of(node, [*other.path]))} IN ({', '.join(allowed)})")
            if not terms:
                return
            ways.append(" AND ".join(terms))
        node.require(f"({' OR '.join(ways)})")

    def _comparable(self, owner: Scalar) -> str:
        catalog = self._tree.catalog
        return f"COALESCE({catalog.owner_bytes(owner).sql}, {catalog.no_bytes})"


def _require_any_reader(node: Node, rules: Sequence[RuleSpec]) -> None:
    """Leave out a row that every rule's `when` hides."""
    if all(rule.when for rule in rules):
        node.require(f"({' OR '.join(node.holds(rule.when) for rule in rules if rule.when)})")


def _other_readers(table: str, ours: RuleSpec, their_owners: list[str]) -> str:
    if their_owners:
        return f"the rows of {table!r} have the owner {' or '.join(map(repr, their_owners))}, and this table's do not"
    readers = "everyone" if ours.is_public else f"the owner {ours.name!r}"
    return f"this table's rows are visible to {readers}, and those of {table!r} have no such rule"


def _from_next(path: _Path, join: Join) -> list[_Path]:
    """The paths that lead to the same value from the other end of a join."""
    same = [[theirs] for ours, theirs in zip(join.from_columns, join.columns, strict=True) if path == [ours]]
    if join.to_children:
        return [*same, [join.name, *path]]
    return [*same, path[1:]] if path[1:] and path[0] == join.name else same
