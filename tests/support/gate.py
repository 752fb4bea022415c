"""Holds a PostgreSQL statement in mid-flight for as long as a test likes."""

from support.site import eventually

# A sequence ignores snapshots, and waiting for one is not subject to `lock_timeout`.
_FUNCTION = """
    CREATE FUNCTION gate() RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
        WHILE NOT (SELECT is_called FROM public.gate_opened) LOOP PERFORM pg_sleep(0.02); END LOOP;
        RETURN true;
    END $$
"""


class Gate:
    """The SQL function gate() returns true, but not before `open` is called."""

    def __init__(self, database):
        self._database = database
        database.execute("CREATE SEQUENCE gate_opened", _FUNCTION)

    def wait_for_a_statement(self):
        def one_waits():
            assert self._database.query(
                "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
            )

        eventually(one_waits)

    def open(self):
        self._database.execute("SELECT nextval('gate_opened')")
