"""Refuses fields that make no sense in any database. Those that do not fit this one are found by `source.planner`."""

from collections.abc import Mapping

from gapless.config.expressions import dotted_names, objection
from gapless.config.model import Config, Field, Table
from gapless.config.references import check_reference, is_qualified
from gapless.errors import ConfigError

MAX_DEPTH = 4

_OF_OBJECTS = ("rename", "fields")
_OF_OTHER_ROWS = ("columns", "deleted_when")


def bad_field(table: str, name: str, problem: str, hint: str | None = None) -> ConfigError:
    """A nested field's name is its path, like lines.account."""
    return ConfigError(f"Field {name!r} of table {table!r} {problem}.", hint)


def check_fields(config: Config) -> None:
    for name, given in config.references.items():
        check_reference(name, given)
    for name, table in config.tables.items():
        _check_each(name, table.fields, ())
        _check_uses(name, table)


def _check_each(table: str, fields: Mapping[str, str | Field], above: tuple[str, ...]) -> None:
    for name, given in fields.items():
        path, field = (*above, name), Field.of(given)
        if not name:
            raise bad_field(table, ".".join(path), "has no name")
        if len(path) > MAX_DEPTH:
            raise bad_field(table, ".".join(path), f"is nested more than {MAX_DEPTH} deep")
        _check_field(table, ".".join(path), field)
        _check_each(table, field.fields, path)


def _check_field(table: str, name: str, field: Field) -> None:
    def refuse(problem: str, hint: str | None = None) -> ConfigError:
        return bad_field(table, name, problem, hint)

    if field.parent and field.children:
        raise refuse("has both `parent` and `children`", "Keep one, and nest the other in its `fields`.")
    if field.children and not is_qualified(field.children):
        raise refuse(f"has the children {field.children!r}", 'Name their foreign key too, like "lines.invoice_id".')
    contents = [setting for setting in ("columns", "value", "sql") if getattr(field, setting) is not None]
    if len(contents) > 1:
        raise refuse(f"has both `{contents[0]}` and `{contents[1]}`", "Keep one of them.")
    if not contents or (field.columns == [] and not field.fields):
        raise refuse("does not say what to publish", "Give it `columns`, `value` or `sql`.")

    for setting in _OF_OTHER_ROWS:
        if getattr(field, setting) is not None and not (field.parent or field.children):
            raise refuse(f"has `{setting}`, which goes only with `parent` or `children`")
    if field.all_rows and not (field.parent or field.children or field.value or dotted_names(field.sql or "")):
        raise refuse("has `all_rows`, but reads no other table")
    for setting in _OF_OBJECTS:
        if getattr(field, setting) and field.columns is None:
            raise refuse(f"has `{setting}`, which goes only with `columns`")
    if field.type and not field.sql:
        raise refuse("has `type`, which goes only with `sql`")
    if field.order and (field.sql or not field.children):
        raise refuse("has `order`, which goes only with a list of children")
    if field.columns is None and {*field.prefixes, *field.strings} - {field.value}:
        raise refuse(
            "has `prefixes` or `strings` for a column that it does not publish",
            f"Name {name.rpartition('.')[2]!r} in the `prefixes` or `strings` of the object that holds it.",
        )

    for setting, sql in {"sql": field.sql, "deleted_when": field.deleted_when}.items():
        if sql is not None and (reason := objection(sql)):
            raise refuse(
                f"has a `{setting}` that {reason}",
                "Use its own table's columns, and paths from them like `repo_id.name`. Reach others with `children`.",
            )


def _check_uses(name: str, table: Table) -> None:
    """The settings of a table that may name its fields."""
    named = table.must_publish
    for used in (*named["filters"], *named["date_column"], *named["list_order"]):
        if used in table.fields and not Field.of(table.fields[used]).is_one_value and used not in table.rename:
            raise bad_field(name, used, "is an object or a list, so nothing can be filtered or ordered by it")
    for used in named["writable"]:
        if used in table.fields and used not in table.rename:
            raise bad_field(name, used, "is in `writable`, but only columns can be written")
    for used in named["date_column"]:
        if used in table.prefixes or used in table.strings:
            raise ConfigError(f"The date_column of table {name!r} cannot be in `prefixes` or `strings`.")
