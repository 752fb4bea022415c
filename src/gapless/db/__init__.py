"""What sources, stores and destinations share: quoting, connecting and the translation of driver errors."""

from collections.abc import Container
from itertools import count


def quote(*names: str) -> str:
    """A (qualified) identifier, as every engine reads it (MySQL in the mode that we set)."""
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def literal(text: str) -> str:
    """A string constant, for the places in SQL that take no parameter."""
    return "'" + text.replace("'", "''") + "'"


def free_name(wanted: str, taken: Container[str], max_bytes: int) -> str:
    """A column's name, cut to fit. If it is in `taken`, which is in lower case, it gets a number: `name_2`."""
    stem = wanted.replace("\0", "_").encode() or b"_"
    suffixes = (f"_{number}" if number > 1 else "" for number in count(1))
    names = (stem[: max_bytes - len(end)].decode(errors="ignore") + end for end in suffixes)
    return next(name for name in names if name.lower() not in taken)


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def is_mysql(location: str) -> bool:
    return location.startswith("mysql://")


def is_server(location: str) -> bool:
    return is_postgres(location) or is_mysql(location)


def without_secrets(location: str) -> str:
    """A database's path or URL, fit for a message."""
    scheme, separator, rest = location.partition("://")
    if not separator:
        return location
    credentials, at, address = rest.rpartition("@")
    if "?" in credentials and "/" in credentials:  # the @ may be part of a password= parameter
        credentials, at, address = "", "", credentials.rpartition("@")[2]
    return f"{scheme}://{credentials.partition(':')[0]}{at}{address.partition('?')[0]}"
