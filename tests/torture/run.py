"""A run: the application writes and the clients follow, step by step, and between stretches of that come upsets.

One thread takes every step, so the source's state at each request is known exactly, and a seed gives the same steps
again. What the servers and the mirror do in the background is not under the seed's control.
"""

import math
import time
from contextlib import suppress
from random import Random

from support.site import eventually
from torture.application import Application
from torture.checkers import Judge, ViolationError
from torture.clients import STYLES, Glance, PutOffError
from torture.history import EVERYONE, MEMBER, OWNERS, READERS, TABLES
from torture.sync_clients import Mirror, Sync
from torture.upsets import UPSETS
from torture.writes import ACCOUNTS

_AWAKE = 3  # clients at a time. The others sleep where they are, even in the middle of a run.
_SYNC_FILTERS = ({}, {}, {"entries": {"account_id": 3}}, {"entries": {"account_id": 4}})


class Torture:
    def __init__(self, source, servers, seed, *, stretch, pace=None, upsets=UPSETS):
        """`stretch` is the mean number of steps between upsets, and `pace` the most to take in a second."""
        self.servers, self.seed, self.random = servers, seed, Random(seed)
        self.judge = Judge(servers.clock, lateness=servers.lateness)
        self.app = Application(source, self.judge, self.random)
        self.clients = [
            style(servers, self.judge, table, reader) for style in STYLES for table in TABLES for reader in READERS
        ]
        self.clients += [Sync(servers, self.judge, reader, filters) for reader in READERS for filters in _SYNC_FILTERS]
        self._glances = {(t, r): Glance(servers, self.judge, t, r) for t in TABLES for r in READERS}
        self._awake = self.random.sample(self.clients, _AWAKE)
        self._stretch, self._interval = stretch, 1 / pace if pace else 0
        self._upsets = upsets
        self._due = 0
        self._foreign_commits = None

    def run(self, seconds=0):
        """Every upset once, and then more until the time is up. Returns the figures."""
        began = time.monotonic()
        try:
            self.servers.start()
            self.recover(self.judge.heals_itself)
            self._round()
            while time.monotonic() < began + seconds:
                self._round(until=began + seconds)
        except ViolationError as violation:
            violation.add_note(f"Seed {self.seed}, step {self.judge.tally['steps']}. The last events:")
            violation.add_note("\n".join(self.judge.journal))
            violation.add_note(f"The servers' logs end:\n{self.servers.logs()[-3000:]}")
            raise
        figures = {"seed": self.seed, "checksum of the writes": self.app.checksum}
        return {**figures, "seconds": round(time.monotonic() - began), **dict(sorted(self.judge.tally.items()))}

    def _round(self, until=math.inf):
        """Each upset in any order. Then the application rests, and every client catches up."""
        self.servers.start_mirror()
        for upset in self.random.sample(self._upsets, len(self._upsets)):
            self.play()
            self.judge.note(f"UPSET {upset.__name__}")
            self.judge.tally[f"upset: {upset.__name__}"] += 1
            upset(self)
            if time.monotonic() > until:
                break
        self.app.end_all()
        self._catch_up()
        # Amid all the other writes, a reader would seldom have a visit with nothing of its own to hear.
        for owner in OWNERS:
            self.app.commit(f"UPDATE accounts SET balance = balance + 1 WHERE company_id = {owner}")
            self.look("accounts")
            self._catch_up()
        self.judge.seldom_slow()

    def _catch_up(self):
        time.sleep(self.judge.lateness)  # so that only the latest state will do
        for client in self.clients:
            with suppress(PutOffError):
                while not client.turn(limit=100):
                    pass

    def play(self, share=1.0):
        """A stretch of ordinary life, or a share of one."""
        for _ in range(round(self._stretch * share * self.random.uniform(0.5, 1.5))):
            time.sleep(max(0, self._due - time.monotonic()))
            self._due = time.monotonic() + self._interval
            self.judge.tally["steps"] += 1
            self._step()
        self.look_at_the_mirror()
        if not self.judge.out_of_reach:
            wrote = self.app.foreign_commits() != self._foreign_commits
            self.judge.does_no_harm("Gapless wrote to a source whose capture was sound" if wrote else None)

    def _step(self):
        # All is drawn first, so that no answer can change what the seed gives next.
        random = self.random
        client, limit = random.choice(self._awake), random.choice((2, 3, 5, 8, 100))
        table, reader, id_ = random.choice(TABLES), random.choice(READERS), random.randrange(ACCOUNTS)
        look = random.random()
        if random.random() < 0.15:
            self._awake[random.randrange(_AWAKE)] = random.choice(self.clients)
        committed = self.app.step()
        if not self.servers.running:
            return
        with suppress(PutOffError):
            if committed and look < 0.2:
                self._glances[table, reader].row(id_)
            elif committed and look < 0.7:
                self.look(table)
            client.turn(limit)

    def look(self, table):
        """Read a whole table in one page."""
        glance = self._glances[table, EVERYONE]
        rows, moment, asked = glance.whole()
        self.judge.fresh_page(glance, rows, moment)
        if table not in self.judge.out_of_reach:
            self.judge.saw_whole(table, rows, asked)

    def look_at_the_mirror(self):
        if tables := self.servers.mirrored():
            self.judge.same_instant(Mirror(), tables, earliest=0, keeps_old_columns=True)

    def recover(self, checker):
        """End an upset. From here on there is no excuse for a stale answer but a slow pass."""
        self.app.touch()
        checker(self._shown)
        eventually(self._memberships_are_fresh)  # their triggers may be the last to be repaired
        self.judge.out_of_reach.clear()
        self._foreign_commits = self.app.foreign_commits()

    def _memberships_are_fresh(self):
        response = self.servers.get(self, MEMBER, "/accounts", limit=1)
        assert response.status_code == 200 and "Gapless-Stale-Since" not in response.headers, response.text

    def _shown(self, table):
        rows, _, asked = self._glances[table, EVERYONE].whole()
        self.judge.saw_whole(table, rows, asked)
        return rows
