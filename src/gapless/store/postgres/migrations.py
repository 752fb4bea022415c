"""Creates the store's schema, and brings it up to this release's format."""

import secrets
from functools import cache
from importlib.resources import files

from gapless.db.postgres import NO_TIME_LIMITS, Connection
from gapless.errors import ConfigError

_LOCK = int.from_bytes(b"gapless!")

# Read committed, so that a server that has waited for the lock sees what the one before it made.
_BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    {NO_TIME_LIMITS}
    SET LOCAL idle_in_transaction_session_timeout = '5s';
    SET LOCAL lock_timeout = 0;
    SELECT pg_advisory_xact_lock({_LOCK})
"""


@cache
def scripts() -> list[str]:
    found = sorted(files(__package__).joinpath("schema").iterdir(), key=lambda script: script.name)
    return [script.read_text("utf-8") for script in found]


def refuse_newer(format_: int) -> None:
    if format_ > len(scripts()):
        raise ConfigError(
            f"The store has format {format_}, and this Gapless reads up to {len(scripts())}.", hint="Upgrade Gapless."
        )


def migrate(db: Connection) -> None:
    """Safe when several servers start at once. A store that is up to date is neither locked nor written."""
    if _format(db) == len(scripts()):
        return
    db.execute(_BEGIN)
    format_ = _format(db)
    # IF NOT EXISTS would need the right to create schemas even where an administrator has made this one.
    if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'gapless_store'").fetchone():
        db.execute("CREATE SCHEMA gapless_store")
    for script in scripts()[format_:]:
        db.execute(script)
    db.execute(
        "INSERT INTO gapless_store.store VALUES ($1, $2, $3) ON CONFLICT (single) DO UPDATE SET format = $3",
        (secrets.token_hex(8), secrets.token_bytes(32), len(scripts())),
    )
    db.execute("COMMIT")


def _format(db: Connection) -> int:
    if not db.execute("SELECT 1 FROM pg_tables WHERE schemaname = 'gapless_store' AND tablename = 'store'").fetchone():
        return 0
    [(format_,)] = db.execute("SELECT format FROM gapless_store.store")
    refuse_newer(format_)
    return int(format_)
