"""Fits a table's settings to the columns that it has, and refuses those that do not fit."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gapless.config.spec import Column, ColumnType, FieldSpec, Layout, Spec, Spelling
from gapless.errors import ConfigError, all_of, nearest


class MisfitError(ConfigError):
    """A part of a table's settings does not fit the database. Whoever catches it says which part."""


def lay_out(
    spec: Spec, found: Mapping[str, ColumnType], primary_key: Sequence[str], fields: Sequence[Column]
) -> Layout:
    """Fit a spec to the columns that its table has now.

    A missing `hidden` column stops the table like any other: it may have been renamed, and must stay unpublished.
    """
    if spec.is_memberships:  # it holds the owner's column, and whatever the key is
        spec = replace(spec, table=spec.relation, columns=[*(spec.columns or ()), *(spec.pk or primary_key)])
    indexed = filter(None, (*spec.filters, spec.date_column, spec.ordered_by))
    named = (*(spec.pk or ()), *(spec.columns or ()), *spec.hidden, *spec.rename)
    field_names = {field.name for field in fields}
    or_fields = [name for name in (*indexed, *spec.prefixes, *spec.strings) if name not in field_names]
    require_columns(spec.table, (*named, *or_fields), found, field_names)

    try:
        published = _published(spec, found, fields)
    except MisfitError as error:
        raise ConfigError(f"In table {spec.table!r}, {error.message}.", error.hint) from None
    columns = {column.name: column for column in published if not column.origin}
    key = list(dict.fromkeys(spec.pk or primary_key))
    if not published:
        hint = "List them in `columns`." if any(map(spec.is_later, found)) else "Hide fewer, or remove the table."
        raise ConfigError(f"Table {spec.table!r} publishes no column.", hint)
    if spec.needs_key and not key:
        raise ConfigError(
            f"Table {spec.table!r} has no primary key, so a row feed could not tell its rows apart.",
            hint='Name its unique columns with pk = ["…"], or remove the feed.',
        )
    for name in key:
        if spec.is_later(name):
            raise ConfigError(
                f"The key of table {spec.table!r} has the column {name!r}, which came later, and so is private.",
                hint='To publish it, name the key with pk = ["…"].',
            )
        if name not in columns:
            raise ConfigError(
                f"Table {spec.table!r} does not publish its key column {name!r}.",
                hint='Publish it, or name other unique columns with pk = ["…"].',
            )
    _refuse_clashes(spec, published)
    return Layout(published, [columns[name] for name in key])


def lay_out_object(spec: FieldSpec, found: Mapping[str, ColumnType], fields: Sequence[Column]) -> list[Column]:
    """The same for a parent or a child.

    Its columns come in the order of the settings. A migration that rebuilds a table may change the table's own order,
    and that must not make every object look new.
    """
    known = [*(spec.columns or ()), *(field.name for field in fields)]
    for name in (*spec.rename, *spec.prefixes, *spec.strings):
        if name not in known:
            raise MisfitError(f"it renames or spells {name!r}, which it does not publish", nearest(name, known))
    published = _published(spec, {name: found[name] for name in spec.columns or ()}, fields)
    for name, times in Counter(column.field for column in published).items():
        if times > 1:
            raise MisfitError(f"it would publish {name!r} twice", "Rename one, or take it out of `columns`.")
    return published


def _published(spec: Spec | FieldSpec, found: Mapping[str, ColumnType], fields: Sequence[Column]) -> list[Column]:
    columns = [Column(name, spec.rename.get(name, name), found[name]) for name in found if spec.publishes(name)]
    # Where a renamed column and a field share a name, settings mean the column.
    taken = {column.name for column in columns}
    return [*(spelled(c, spec) for c in columns), *(f if f.name in taken else spelled(f, spec) for f in fields)]


def spelled(column: Column, spec: Spec | FieldSpec, name: str | None = None) -> Column:
    """The column as `prefixes` and `strings` would have it. They apply to each of a list of values."""
    name = name or column.name
    if name not in spec.prefixes and name not in spec.strings:
        return column
    if column.shape == "values":
        return replace(column, members=(spelled(column.members[0], spec, name),))
    if column.type == "json":
        raise MisfitError(f"{name!r} is in `prefixes` or `strings`, but is not one number or text")
    if column.spelling:
        raise MisfitError(f"{name!r} is in `prefixes` or `strings`, and has its own too", "Keep one of them.")
    return replace(column, type="text", spelling=Spelling(spec.prefixes.get(name, ""), column.type))


def require_columns(table: str, names: Iterable[str], found: Iterable[str], also_suggest: Iterable[str] = ()) -> None:
    known = list(found)
    errors = [
        ConfigError(f"Table {table!r} has no column {name!r}.", hint=nearest(name, [*known, *sorted(also_suggest)]))
        for name in dict.fromkeys(names)
        if name not in known
    ]
    if errors:
        raise all_of(errors)


def _refuse_clashes(spec: Spec, columns: Iterable[Column]) -> None:
    if len(set(spec.reserved)) < len(spec.reserved):
        raise ConfigError(f"The changed_field of table {spec.table!r} is a field that its feeds already add.")
    taken = dict.fromkeys(spec.reserved, "a field that its feed adds")
    for column in columns:
        if column.field in taken and column.origin:
            raise ConfigError(
                f"Field {column.name!r} of table {spec.table!r} has a name that is {taken[column.field]}.",
                hint="Give it another, or hide or rename the column.",
            )
        if column.field in taken:
            hint = f'Hide it, or publish it under another name: rename = {{ "{column.name}" = "…" }}.'
            if column.field in spec.reserved and column.field not in ("deleted", "object"):
                hint = 'Give the feed\'s own field another name: changed_field = "changed_at".'
            raise ConfigError(
                f"Column {column.name!r} of table {spec.table!r} would be published as {column.field!r}, "
                f"which is {taken[column.field]}.",
                hint,
            )
        taken[column.field] = f"also column {column.name!r}"
