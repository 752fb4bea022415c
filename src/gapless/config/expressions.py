"""What can be seen in a user's SQL expression without running it: the names that it uses, and what it must not do."""

import re
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

_TOKEN = re.compile(
    r"""
      (?P<comment> --[^\n]* | /\*.*?\*/ )
    | (?P<text> [eE]'(?:[^'\\]|\\.|'')*+' | '(?:[^']|'')*+' | \$(?P<tag>\w*)\$.*?\$(?P=tag)\$ )
    | (?P<quoted> "(?:[^"]|"")*+" | `(?:[^`]|``)*+` )
    | (?P<word> [\w\x80-\U0010ffff][\w$\x80-\U0010ffff]* )
    | (?P<symbol> :: | [<>!=]= | <> | \S )
    """,
    re.VERBOSE | re.DOTALL,
)

_OTHER_TABLE = "reads another table"
_CLOCK = "reads the clock"
_NOT_ONE = "is not one expression"

_CLOCK_WORDS = {"current_timestamp", "current_date", "current_time", "localtime", "localtimestamp"}
_CLOCK_TEXTS = {"now", "today", "tomorrow", "yesterday"}
_CLOCK_CALLS = {"now", "clock_timestamp", "statement_timestamp", "transaction_timestamp", "timeofday"}
# Each of these reads the clock when it has fewer arguments than this.
_CLOCK_BY_DEFAULT = {"date": 1, "time": 1, "datetime": 1, "julianday": 1, "unixepoch": 1, "strftime": 2, "age": 2}
_PRECISIONS = (["subsec"], ["subsecond"])  # arguments that SQLite also takes in the place of a time
_RANDOM_CALLS = {"random", "randomblob", "gen_random_uuid", "nextval"}


class Token(NamedTuple):
    kind: str  # text, quoted, word or symbol
    value: str  # in lower case, and without its quotes
    start: int
    end: int

    def is_symbol(self, symbol: str) -> bool:
        return self.kind == "symbol" and self.value == symbol

    @property
    def is_name(self) -> bool:
        return self.kind in ("word", "quoted")


_NOTHING = Token("symbol", "", 0, 0)


def tokens(sql: str) -> list[Token]:
    found = []
    for match in _TOKEN.finditer(sql):
        kind, value = match.lastgroup or "", match[0].lower()
        if kind in ("text", "quoted"):
            value = value[1:-1].replace(value[0] * 2, value[0])
        if kind != "comment":
            found.append(Token(kind, value, *match.span()))
    return found


def arguments(found: list[Token], opening: int) -> list[list[Token]]:
    """What stands between the commas of the bracket that opens at this place."""
    parts: list[list[Token]] = [[]]
    depth = 0
    for token in found[opening + 1 :]:
        depth += token.is_symbol("(") - token.is_symbol(")")
        if depth < 0:
            break
        if depth == 0 and token.is_symbol(","):
            parts.append([])
        else:
            parts[-1].append(token)
    return parts if parts[0] else []


def functions_in(sql: str) -> list[str]:
    """Each name that a bracket follows."""
    found = tokens(sql)
    return [name.value for name, after in pairwise(found) if after.is_symbol("(")]


def columns_in(sql: str, table: str, columns: Collection[str]) -> list[str]:
    """The columns that an expression may read. One too many costs a little work; one too few would lose changes."""
    if reads_whole_row(sql, table, columns):
        return list(columns)
    names = {token.value for token in tokens(sql) if token.is_name}
    names |= {name.lower() for name in re.findall(r"\[([^\]]*)\]", sql)}  # SQLite's other way to quote
    return [column for column in columns if column.lower() in names]


def reads_whole_row(sql: str, table: str, columns: Collection[str]) -> bool:
    """As in to_jsonb(orders), or to_jsonb(orders.*)."""
    found, table, known = tokens(sql), table.lower(), {column.lower() for column in columns}
    for token, then, after in zip(found, [*found[1:], _NOTHING], [*found[2:], _NOTHING, _NOTHING], strict=False):
        if token.kind == "text" or token.value != table or then.is_symbol("("):
            continue
        if (after.value if then.is_symbol(".") else table) not in known:
            return True
    return False


def unqualified(sql: str, table: str) -> str:
    """The expression with `cents` in the place of each `lines.cents`."""
    for name, dot in reversed(list(pairwise(tokens(sql)))):
        if name.kind != "text" and name.value == table.lower() and dot.is_symbol("."):
            sql = sql[: name.start] + " " + sql[dot.end :]
    return sql


def dotted_names(sql: str) -> list[list[Token]]:
    """Each run of two or more names with dots between them, unless it names a function, a type or a collation."""
    found, runs, place = [_NOTHING, *tokens(sql), _NOTHING, _NOTHING], [], 1
    while place < len(found) - 2:
        before, run = found[place - 1], [found[place]]
        while run[-1].is_name and found[place + 1].is_symbol(".") and found[place + 2].is_name:
            place += 2
            run.append(found[place])
        place += 1
        is_no_value = before.value in (".", "::", "as", "collate") and before.kind in ("symbol", "word")
        if len(run) > 1 and not (is_no_value or found[place].is_symbol("(") or sql[run[0].start].isdigit()):
            runs.append(run)
    return runs


def may_follow_paths(sql: str | None, table: str) -> bool:
    """Whether it has a dotted name that is not just a column of its own table, as `orders.total` is."""
    own = table.rpartition(".")[2].lower()
    return any(run[-2].value != own or len(run) > 2 for run in dotted_names(sql or ""))


def objection(sql: str) -> str | None:
    """Why an expression could change with no write to its row, or could break out of the query around it."""
    found = tokens(sql)
    openers: list[Token] = []  # what stands before each bracket that is open: a function's name, say
    for place, token in enumerate(found):
        before = found[place - 1] if place else _NOTHING
        after = found[place + 1] if place + 1 < len(found) else _NOTHING
        within = openers[-1].value if openers else ""
        if token.is_symbol(";") or (token.is_symbol(")") and not openers):
            return _NOT_ONE
        if token.is_symbol("("):
            openers.append(before)
        elif token.is_symbol(")"):
            openers.pop()
        elif token.kind == "text" and token.value in _CLOCK_TEXTS:
            is_a_label = before.value in ("=", "==", "<>", "!=", "then", "else") or within == "in"
            if after.is_symbol("::") or not is_a_label:
                return _CLOCK
        elif token.kind == "word":
            # In SQLite, `id IN others` reads the table of that name.
            names_a_table = token.value == "in" and not after.is_symbol("(") and within != "position"
            if names_a_table or token.value in ("select", "table"):
                return _OTHER_TABLE
            if token.value in _CLOCK_WORDS:
                return _CLOCK
            if after.is_symbol("(") and (reason := _objection_to_call(found, place)):
                return reason
    return None if found and not openers else _NOT_ONE


def _objection_to_call(found: list[Token], place: int) -> str | None:
    name = found[place].value
    if name in _RANDOM_CALLS:
        return "gives another value each time"
    if name in _CLOCK_BY_DEFAULT:
        given = [part for part in arguments(found, place + 1) if [token.value for token in part] not in _PRECISIONS]
        return _CLOCK if len(given) < _CLOCK_BY_DEFAULT[name] else None
    return _CLOCK if name in _CLOCK_CALLS else None
