"""Random schemas, fields and writes, and an oracle that builds each object in Python from plain SELECTs."""

import json
from base64 import b64encode
from decimal import Decimal
from hashlib import md5
from typing import NamedTuple

KEYS = range(1, 7)
VALUES = {
    "n": ["NULL", "0", "1", "2", "9007199254740993"],
    "word": ["NULL", "'a'", "'b'", "'c'", "'say \"é\"'"],
    "flag": ["NULL", "true", "false"],
    "real": ["NULL", "0.5", "0.30000000000000004"],
    "gone": ["0", "0", "0", "1"],
    "unused": ["1", "2"],
}
ON_A_ROW = {
    "gone + 10": ("integer", lambda row: row["gone"] + 10),
    "word IS NULL": ("boolean", lambda row: row["word"] is None),
}
ON_CHILDREN = {
    "count(*)": ("integer", len),
    "coalesce(sum(n), 0)": ("integer", lambda rows: sum(row["n"] or 0 for row in rows)),
}
GONE = "gone = 1"


class Table(NamedTuple):
    name: str
    key: str | None  # the type of its column `id`; with none, nothing refers to it
    parents: dict[str, str]  # the table that each foreign key leads to


class World:
    """The table t0 is served, with random fields."""

    def __init__(self, random, engine):
        self.random, self.engine = random, engine
        keys = {
            f"t{n}": random.choice(["integer", "varchar(9)" if engine == "mysql" else "text"]) for n in range(3)
        } | {"t3": None}
        targets = [name for name, key in keys.items() if key]
        self.tables = {
            name: Table(name, key, {f"fk{n}": random.choice(targets) for n in range(2)}) for name, key in keys.items()
        }
        self.tables["t0"].parents["fk0"] = "t1"
        self.tables[random.choice(["t2", "t3"])].parents["fk1"] = "t0"
        self.declared = random.random() < 0.5
        self.root = self._object(self.tables["t0"], depth=0)
        self.root["columns"] = sorted({"id", *self.root["columns"]})
        self.root |= self._maybe(deleted_with="fk0") | self._maybe(deleted_when=GONE)

    def _maybe(self, **settings):
        return settings if self.random.random() < 0.4 else {}

    def _object(self, table, depth):
        columns = self.random.sample([*(["id"] if table.key else []), "n", "word", "flag", "real", "blob", "fk0"], 3)
        count = self.random.randint(2, 5) if depth == 0 else self.random.randint(0, 2) if depth < 4 else 0
        return {
            "columns": columns,
            "fields": {f"f{n}": self._field(table, depth + 1) for n in range(count)},
            **self._maybe(prefixes={columns[0]: "p_"}),
            **self._maybe(strings=[columns[1]]),
            **(self._maybe(rename={columns[2]: "renamed"}) if depth else {}),
        }

    def _path(self, table, ends):
        if self.random.random() < 0.4:
            return self.random.choice(ends)
        foreign_key = self.random.choice(list(table.parents))
        parent = self.tables[table.parents[foreign_key]]
        return f"{foreign_key}.{self._path(parent, ends) if self.random.random() < 0.5 else self.random.choice(ends)}"

    def _field(self, table, depth):
        choose = self.random.choice
        children = [(t, fk) for t in self.tables.values() for fk, parent in t.parents.items() if parent == table.name]
        kind = choose(["path", "sql", "parent", *(["objects", "objects", "values", "aggregate"] if children else [])])
        if kind == "path":
            return self._path(table, ["n", "word", "flag", "blob"])
        if kind == "sql":
            sql = choose(list(ON_A_ROW))
            return {"sql": sql, "type": ON_A_ROW[sql][0]}
        live = self._maybe(deleted_when=GONE) | self._maybe(all_rows=True)
        if kind == "parent":
            foreign_key = choose(list(table.parents))
            return {"parent": foreign_key, **self._object(self.tables[table.parents[foreign_key]], depth), **live}
        child, foreign_key = choose(children)
        field = {"children": f"{child.name}.{foreign_key}", **live}
        if kind == "aggregate":
            sql = choose(list(ON_CHILDREN))
            return field | {"sql": sql, "type": ON_CHILDREN[sql][0]}
        order = self._maybe(order=[choose(["", "-"]) + self._path(child, ["n", "real"])])
        return field | order | ({"value": self._path(child, ["n"])} if kind == "values" else self._object(child, depth))

    @property
    def settings(self):
        references = {
            f"{table.name}.{foreign_key}": f"{parent}.id"
            for table in self.tables.values()
            for foreign_key, parent in table.parents.items()
        }
        tables = {"t0": {**self.root, "watermark": {}, "tombstones": "row"}, "t1": {"deleted_when": GONE}}
        return f"references = {_toml({} if self.declared else references)}\ntables = {_toml(tables)}"

    def schema(self):
        blob = "bytea" if self.engine == "postgres" else "blob"
        later = []
        for table in self.tables.values():
            columns = [f"id {table.key} PRIMARY KEY"] if table.key else []
            columns += ["n bigint", "word text", "flag boolean", '"real" float8', f'"blob" {blob}', "gone int"]
            columns += ["unused int", "code int UNIQUE"]
            for foreign_key, parent in table.parents.items():
                action = self.random.choice(["CASCADE", "SET NULL"])
                reference = f"REFERENCES {parent} (id) ON UPDATE CASCADE ON DELETE {action}"
                inline = reference if self.declared and self.engine == "sqlite" else ""
                columns.append(f"{foreign_key} {self.tables[parent].key} {inline}")
                if self.declared and not inline:
                    later.append(f"ALTER TABLE {table.name} ADD FOREIGN KEY ({foreign_key}) {reference}")
            yield f"CREATE TABLE {table.name} ({', '.join(columns)})"
        yield from later

    def write(self, kinds=("insert", "insert", "update", "update", "update", "update", "delete")):
        """A statement, which may well break a constraint."""
        choose = self.random.choice
        table = choose(list(self.tables.values()))
        values = {column: choose(options) for column, options in VALUES.items()}
        values["blob"] = choose(["NULL", "'\\x00ff'" if self.engine == "postgres" else "x'00ff'"])
        values["code"] = choose(["NULL", "NULL", *map(str, KEYS)])
        values |= {foreign_key: choose(["NULL", *(f"'{key}'" for key in KEYS)]) for foreign_key in table.parents}
        values |= {"id": f"'{choose(KEYS)}'"} if table.key else {}
        some = f"id = '{choose(KEYS)}'" if table.key and self.random.random() < 0.8 else f"fk0 = '{choose(KEYS)}'"
        conflict = choose(["", "", "OR REPLACE", "OR IGNORE"]) if self.engine == "sqlite" else ""
        kind = choose(kinds)
        if kind == "insert":
            names = ", ".join(f'"{name}"' for name in values)
            return f"INSERT {conflict} INTO {table.name} ({names}) VALUES ({', '.join(values.values())})"
        if kind == "delete":
            return f"DELETE FROM {table.name} WHERE {some}"
        changes = ", ".join(
            f'"{name}" = {values[name]}' for name in self.random.sample(list(values), choose([1, 1, 3]))
        )
        return f"UPDATE {conflict} {table.name} SET {changes} WHERE {some}"


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(name)} = {_toml(item)}" for name, item in value.items()) + "}"
    return json.dumps(value)


class Oracle:
    def __init__(self, world, db):
        self.world, self.rows = world, {}
        for table in world.tables.values():
            names = [*(["id"] if table.key else []), "n", "word", "flag", "real", "blob", "gone", *table.parents]
            found = db.execute(f"SELECT {', '.join(f'{table.name}.{name}' for name in names)} FROM {table.name}")
            self.rows[table.name] = [dict(zip(names, row, strict=True), table=table) for row in found.fetchall()]

    def objects(self):
        return [self._object(row, self.world.root) for row in self.rows["t0"] if self._is_served(row)]

    def _is_served(self, row, *, listed_by=None):
        """Whether its own table's settings leave it in. A child is not asked about the row that lists it."""
        settings = {"t0": self.world.root, "t1": {"deleted_when": GONE}}.get(row["table"].name, {})
        if "deleted_with" in settings and row["fk0"] is not None and listed_by != "fk0":
            parent = self._parent(row, "fk0")
            if parent is None or parent["gone"]:
                return False
        return not ("deleted_when" in settings and row["gone"])

    def _live(self, rows, field, listed_by=None):
        rows = [row for row in rows if row and not ("deleted_when" in field and row["gone"])]
        return [row for row in rows if "all_rows" in field or self._is_served(row, listed_by=listed_by)]

    def _parent(self, row, foreign_key):
        return next((p for p in self.rows[row["table"].parents[foreign_key]] if p["id"] == row[foreign_key]), None)

    def _follow(self, row, path, *, all_rows=False):
        *steps, column = path.split(".")
        for foreign_key in steps:
            row = row and self._parent(row, foreign_key)
            row = row if row and (all_rows or self._is_served(row)) else None
        value = row and row[column]
        if value is None:
            return None
        convert = {"flag": bool, "blob": lambda data: b64encode(data).decode(), "real": lambda f: Decimal(repr(f))}
        return convert[column](value) if column in convert else value

    def _object(self, row, settings):
        made = {}
        for column in settings["columns"]:
            value, prefixes = self._follow(row, column), settings.get("prefixes", {})
            if value is not None and column in (*prefixes, *settings.get("strings", ())):
                value = prefixes.get(column, "") + (json.dumps(value) if isinstance(value, bool) else str(value))
            made[settings.get("rename", {}).get(column, column)] = value
        return made | {name: self._field(row, field) for name, field in settings["fields"].items()}

    def _field(self, row, field):
        if isinstance(field, str):
            return self._follow(row, field)
        if "parent" in field:
            parents = self._live([self._parent(row, field["parent"])], field)
            return self._object(parents[0], field) if parents else None
        if "children" not in field:
            return ON_A_ROW[field["sql"]][1](row)
        table, foreign_key = field["children"].split(".")
        children = [child for child in self.rows[table] if child[foreign_key] == row["id"]]
        children = self._live(children, field, foreign_key)
        if "sql" in field:
            return ON_CHILDREN[field["sql"]][1](children)

        def item(child):
            if "value" in field:
                return self._follow(child, field["value"], all_rows="all_rows" in field)
            return self._object(child, field)

        if "value" in field:  # a link to a row that is left out is left out too
            children = [c for c in children if item(c) == self._follow(c, field["value"], all_rows=True)]
        children.sort(key=lambda child: child["id"] if "id" in child else self._tie_breaker(item(child)))
        for by in field.get("order") or ([field["value"]] if "value" in field else []):
            children.sort(key=lambda child, by=by: self._rank(child, by.lstrip("-")), reverse=by.startswith("-"))
        return list(map(item, children))

    def _tie_breaker(self, item):
        return md5(_text(item)).hexdigest() if self.world.engine == "mysql" else _text(item)

    def _rank(self, row, path):
        """Null is the least of all values in SQLite and MySQL, and the greatest in PostgreSQL."""
        value = self._follow(row, path, all_rows=True)
        return (value is None) == (self.world.engine == "postgres"), value or 0


def _text(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=float).encode()
