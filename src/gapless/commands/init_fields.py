"""The fields that `gapless init` suggests: one for each foreign key, from each of its ends."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gapless.source.plan import Relation

_FEED_FIELDS = ("deleted", "updated_at", "changed_at")
_COLUMNS_SHOWN = 3


class Example(NamedTuple):
    name: str
    step: str  # parent or children
    foreign_key: str
    columns: list[str]


def field_examples(relations: Mapping[str, Relation], hidden: Mapping[str, list[str]]) -> dict[str, list[Example]]:
    """For each table. No example reaches a table that is not in `relations`, or shows a `hidden` column."""
    # A foreign key names its parent with a schema in PostgreSQL, and in any case in SQLite.
    by_spelling = {relation.sql.replace('"', "").lower(): name for name, relation in relations.items()}
    examples: dict[str, list[Example]] = defaultdict(list)

    def add(table: str, name: str, step: str, foreign_key: str, other: str, leaving_out: str = "") -> None:
        columns = [column for column in relations[other].columns if column not in (*hidden[other], leaving_out)]
        taken = {*relations[table].columns, *_FEED_FIELDS, *(example.name for example in examples[table])}
        while name in taken:
            name += "_object" if step == "parent" else "_list"
        if columns and relations[other].watchable:
            examples[table].append(Example(name, step, foreign_key, columns[:_COLUMNS_SHOWN]))

    links = [
        (child, column, parent)
        for child, relation in relations.items()
        for column, reference in sorted(relation.references.items())
        if column == reference.columns[-1]  # a key of several columns may go by each
        if (parent := by_spelling.get(reference.to.lower())) and column not in hidden[child]
    ]
    for child, column, parent in links:
        add(child, re.sub(r"(?<=.)(_id|Id|_ID)$", "", column), "parent", column, parent)
    for child, column, parent in links:
        add(parent, child.rpartition(".")[2], "children", f"{child}.{column}", child, leaving_out=column)
    return examples
