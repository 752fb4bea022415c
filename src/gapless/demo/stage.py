"""Sets up the shop, its server and both copies in a temporary folder, and keeps them all at work."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from gapless.access.keys import api_keys
from gapless.config import read_config
from gapless.db.sqlite import translating
from gapless.demo import score, shop
from gapless.demo.poller import Poller
from gapless.demo.server import serving
from gapless.errors import TryAgainError
from gapless.mirroring import mirror
from gapless.store import open_store

POLL_EVERY = 1.0  # seconds, for the mirror and the poller alike
# For the console: one customer syncs now and then, and another has synced once and stopped.
STEADY, STOPPED = "globex", "initech"
_STEADY_EVERY = 10.0  # seconds
_LINES_AND_ORDERS = ("SELECT id, order_id FROM lines", "SELECT id FROM orders")


class Stage:
    def __init__(self, folder: Path, url: str, secrets: dict[str, str]) -> None:
        self.folder, self.url, self.secrets = folder, url, secrets
        self.source, self.copy = folder / "shop.db", folder / "copy.db"
        self.writers = shop.Writers(self.source)
        self.mirrored = 0  # rows added, changed or removed
        # The lines that each copy has had without their order, at the end of any of its turns.
        self.mirror_orphans: set[int] = set()
        self.poller_orphans: set[int] = set()
        self._pollers = {table: Poller(self.source, table) for table in shop.TABLES}

    def mirror(self) -> None:
        result = mirror(self.url, self.copy, api_key=self.secrets["warehouse"], together=True)
        self.mirrored += result.added + result.changed + result.removed
        lines, orders = (score.read(self.copy, query) for query in _LINES_AND_ORDERS)
        self.mirror_orphans |= score.lines_with_no_order(lines, orders)

    def mirror_as(self, customer: str) -> None:
        mirror(self.url, self.folder / f"{customer}.db", api_key=self.secrets[customer])

    def poll(self) -> None:
        for poller in self._pollers.values():
            poller.poll()
        self.poller_orphans |= score.lines_with_no_order(self._pollers["lines"].rows, self._pollers["orders"].rows)

    def busy(self, pause: float = 0, *, with_customer: bool = False) -> AbstractContextManager[threading.Event]:
        """Write and copy in the background, with this pause between writes. A failure sets the event."""
        writing = [(writer, pause) for writer in self.writers.all()]
        customer = [(lambda: self.mirror_as(STEADY), _STEADY_EVERY)] if with_customer else []
        return _repeating([*writing, *customer, (self.mirror, POLL_EVERY), (self.poll, POLL_EVERY)])

    def scores(self) -> Iterator[score.Score]:
        """The poller is asked only for rows. Gapless must also have the right lines inside each order."""
        live = "SELECT * FROM {} WHERE deleted_at IS NULL"
        rows = {table: score.read(self.source, live.format(table)) for table in shop.TABLES}
        objects = {**rows, "orders": score.with_lines(rows["orders"], rows["lines"])}
        for table, poller in self._pollers.items():
            ours = score.compare(objects[table], score.read_mirrored(self.copy, table))
            yield score.Score(table, len(rows[table]), ours, score.compare(rows[table], poller.rows))


@contextmanager
def set_up() -> Iterator[Stage]:
    with TemporaryDirectory(prefix="gapless-demo-") as name, translating("the demo's database"):
        folder = Path(name)
        shop.create(folder / "shop.db")
        (folder / "gapless.toml").write_text(files(__package__).joinpath("gapless.toml").read_text())
        secrets = _create_keys(folder / "gapless.toml")
        with serving(folder) as url:
            yield Stage(folder, url, secrets)


def _create_keys(path: Path) -> dict[str, str]:
    config = read_config(path)
    with closing(open_store(config.store)) as store:
        made = [
            api_keys.create(store, "warehouse", raw=True),
            api_keys.create(store, "console", raw=True),
        ]
        made += [
            api_keys.create(
                store,
                customer,
                owners={"customer": customer},
                scopes=["messages:read", "orders:read"],
                categories=["operations"],
                rate_limit=api_keys.DEFAULT_RATE_LIMIT,
            )
            for customer in ("acme", STEADY, STOPPED)
        ]
    return {key.name: secret for key, secret in made}


@contextmanager
def _repeating(steps: list[tuple[Callable[[], None], float]]) -> Iterator[threading.Event]:
    """Repeat each step after its pause, in a thread of its own. A failure stops all, and is raised after the block."""
    stop = threading.Event()

    def repeat(step: Callable[[], None], pause: float) -> None:
        try:
            while not stop.wait(pause):
                with suppress(TryAgainError):  # on a busy machine the server can fall behind for a turn
                    step()
        finally:
            stop.set()

    with ThreadPoolExecutor(len(steps)) as threads:
        try:
            running = [threads.submit(repeat, step, pause) for step, pause in steps]
            yield stop
        finally:
            stop.set()
    for thread in running:
        thread.result()
