"""`gapless install` and `uninstall`: putting capture into a source with no server running, and taking it out."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from gapless.access.rules.references import lookups
from gapless.commands.check import followed_specs, writable_columns
from gapless.config import Config
from gapless.config.spec import Spec
from gapless.db import is_mysql, is_postgres
from gapless.errors import ConfigError
from gapless.source import open_source
from gapless.source.interface import RoleNeeds, Source, UnreadableError, persistently


def install(config: Config, role: str | None, report: Callable[[str], None]) -> None:
    """Each step commits by itself, and is reported when it has."""
    _check_role(config, role)
    with closing(open_source(config.source)) as source:
        specs, grant = _plan(config, source, role)
        for spec in specs:
            persistently(partial(source.install, spec, None))
            report(f"{spec.table}: {'polled, so it needs nothing' if spec.polled else 'installed'}")
        # Or a table that is no longer published would fill the queue for ever.
        persistently(partial(source.keep_only, specs, (), None))
        if grant:
            persistently(partial(source.grant, grant))
            report(f"Role {role!r} can serve this configuration.")


def install_script(config: Config, role: str | None, *, current_user: bool = False) -> str:
    """SQL that does all that `install` would."""
    _check_role(config, role)
    if current_user and not is_mysql(config.source):
        raise ConfigError("--current-user is only for --sql, with a MySQL source.", hint="Leave it out.")
    with closing(open_source(config.source)) as source:
        options = {"with_account": False} if current_user else {}
        specs, grant = _plan(config, source, role)
        return source.install_script(specs, grant, **options)


def uninstall(config: Config) -> None:
    with closing(open_source(config.source)) as source:
        persistently(source.uninstall)


def _check_role(config: Config, role: str | None) -> None:
    if role is not None and not is_postgres(config.source):
        raise ConfigError("--role is only for a PostgreSQL source.", hint="Leave out --role.")
    if role in ("", "public"):
        raise ConfigError(f"{role!r} is not a role that a server can log in as.", hint="Name the server's own.")


def _plan(config: Config, source: Source, role: str | None) -> tuple[list[Spec], RoleNeeds | None]:
    """The tables to watch, and what the role needs."""
    specs, writable = followed_specs(config), writable_columns(config)
    for spec in specs:  # so that a misfit changes nothing
        with suppress(UnreadableError):  # the server may have a role of its own
            persistently(partial(source.describe, spec))
    grant = RoleNeeds(role, specs, [*lookups(config, source, writable)], writable) if role else None
    return specs, grant
