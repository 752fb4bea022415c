"""Whose each row is, and which rows count as deleted: for a table itself, and for those that its fields read.

A field must not show what the other table's own feed hides. So it takes on that table's `deleted_when` and
`deleted_with`, and keeps to the rows of the object's owner.
"""

from functools import cached_property

from gapless.config.spec import Deletion, Owner, Spec
from gapless.source.joins import Node, Tree
from gapless.source.layout import MisfitError
from gapless.source.plan import Join, Scalar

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
    spelled = parent.look_up(owner_of(parent, [parent.route[-1].column]))
    return own._replace(sql=f"COALESCE({spelled.sql}, {own.sql})")


class Visibility:
    def __init__(self, tree: Tree, spec: Spec) -> None:
        self._tree = tree
        self._spec = spec

    def parent_lives(self, node: Node, foreign_key: str, *, chain: tuple[Node, ...] = ()) -> str:
        """The condition under which a row is not deleted with its parent. A row with a null foreign key has none."""
        parent, chain = node.parent(foreign_key), (*chain, node)
        if chain[0] is self._tree.root:
            parent.tap.hiding.append(parent.route)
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
        return f"({node.column(foreign_key).sql} IS NULL OR {exists})"

    def restrict(self, node: Node) -> list[Deletion | Owner]:
        """Keep a parent or children to what their own feed shows the object's reader. Returns the rules it took."""
        taken: list[Deletion | Owner] = []
        if (deletion := self._tree.setting(node.relation, self._spec.deletions)) and self._delete(node, deletion):
            taken.append(deletion)
        if (owner := self._tree.setting(node.relation, self._spec.owners)) and self._keep_to_owner(node, owner):
            taken.append(owner)
        return taken

    def _delete(self, node: Node, deletion: Deletion) -> bool:
        join = node.route[-1]
        # Children that go with the very row that lists them need no check.
        with_parent = None if join.to_children and deletion.with_parent == join.column else deletion.with_parent
        try:
            if deletion.when:
                node.leave_out(deletion.when)
            if with_parent:
                node.require(self.parent_lives(node, with_parent))
        except MisfitError as error:
            raise MisfitError(error.message, f"{error.hint or ''} {_ALL_ROWS}".lstrip()) from None
        return bool(deletion.when or with_parent)

    def _keep_to_owner(self, node: Node, owner: Owner) -> bool:
        to_children, ours = node.route[-1].to_children, self._spec.owners.get(self._spec.table)
        if not ours or ours.name != owner.name:
            if not to_children:  # the object itself names this one row, as an issue does its author
                return False
            raise MisfitError(
                f"the rows of {node.name!r} have the owner {owner.name!r}, and this table's do not",
                _ALL_ROWS,
            )
        paths = [ours.path]
        for join in node.route:
            paths = [same for path in paths for same in _from_next(path, join)]
        if owner.path in paths:  # it could have no other owner
            return False
        theirs = self._comparable(owner_of(node, owner.path))
        # A parent with no owner is one that all may use, such as a built-in category.
        allowed = [self._owner] if to_children else [self._owner, self._tree.catalog.no_bytes]
        node.require(f"{theirs} IN ({', '.join(allowed)})")
        return True

    @cached_property
    def _owner(self) -> str:
        return self._comparable(owner_of(self._tree.root, self._spec.owner_path))

    def _comparable(self, owner: Scalar) -> str:
        catalog = self._tree.catalog
        return f"COALESCE({catalog.owner_bytes(owner).sql}, {catalog.no_bytes})"


def _from_next(path: _Path, join: Join) -> list[_Path]:
    """The paths that lead to the same value from the other end of a join."""
    same = [[join.column]] if path == [join.from_column] else []
    if join.to_children:
        return [*same, [join.column, *path]]
    return [*same, path[1:]] if path[1:] and path[0] == join.from_column else same
