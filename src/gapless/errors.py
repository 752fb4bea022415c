"""The errors that Gapless raises. Each names the thing and the reason, and hints at the way out."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class GaplessError(Exception):
    """Something failed, and will fail again until its cause is mended."""

    exit_code = 3

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __reduce__(self) -> tuple[object, ...]:  # so that it crosses processes, whatever a subclass's arguments are
        return Exception.__new__, (type(self), *self.args), vars(self)

    def __str__(self) -> str:
        return f"{self.message} {self.hint}" if self.hint else self.message


class ConfigError(GaplessError):
    """A setting or an argument is wrong."""

    exit_code = 2


class TryAgainError(GaplessError):
    """Something is busy or out of reach. The same call may succeed later."""

    exit_code = 75


def all_of(errors: Sequence[ConfigError]) -> ConfigError:
    """One error with a line for each, so that nobody has to mend them one start at a time."""
    return ConfigError("\n".join([*map(str, errors[:-1]), errors[-1].message]), errors[-1].hint)


def nearest(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """A hint for a mistyped name. If none is close, it says `otherwise`, or lists them all."""
    from difflib import get_close_matches

    by_lower = {choice.lower(): choice for choice in known}
    if close := get_close_matches(name.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[close[0]]!r}?"
    if otherwise:
        return otherwise
    return f"Choose from: {', '.join(map(repr, by_lower.values()))}." if by_lower else "There are none to choose from."


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the import of an optional part."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{purpose} needs the package {error.name!r}, which is not installed.",
            hint=f"Install Gapless with the extra [{extra}] or [all].",
        ) from None
