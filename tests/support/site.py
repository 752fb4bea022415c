"""A folder with a configuration, and the `gapless` processes started in it."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time

import httpx2

from support.ports import free_port

GAPLESS = [sys.executable, "-m", "gapless"]


def eventually(check, seconds=60):
    """Repeat `check` until it stops raising AssertionError, and return its result."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(pause)
            pause = min(1.5 * pause, 0.1)


def kill(process):
    """`kill -9` a process that `Site.spawn` started, and its workers."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Site:
    def __init__(self, folder, source, store="gapless-store"):
        self.folder, self.source, self.store = folder, source, store
        self.config = folder / "gapless.toml"
        self.log = folder / "server.log"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx2.Client(base_url=self.url, timeout=70, verify=False, trust_env=False)
        self.command = GAPLESS
        self.env = {}
        self.server = None
        self._names = (f"key{n}" for n in itertools.count(1))

    def configure(self, text):
        self.config.write_text(f"source = {json.dumps(self.source.url)}\nstore = {json.dumps(self.store)}\n{text}")
        return self

    def spawn(self, *args, key="", **popen):
        env = {**os.environ, "GAPLESS_API_KEY": key, "NO_COLOR": "1", "COLUMNS": "200", **self.env}
        command = [*self.command, *map(str, args)]
        return subprocess.Popen(command, cwd=self.folder, env=env, text=True, start_new_session=True, **popen)

    def run(self, *args, key="", code=0, timeout=120):
        """Run a command to its end, and expect this exit code (None for any)."""
        process = self.spawn(*args, key=key, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            kill(process)
        assert "Traceback" not in err, err
        assert code in (None, process.returncode), f"exit {process.returncode}: {out}{err}"
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def start(self, *args, lifetime=600, until=200):
        """Start `gapless serve` and wait `until` its health has that status. It is killed after `lifetime` seconds."""
        with self.log.open("a") as log:
            self.server = self.spawn("serve", "--port", self.port, *args, stdout=log, stderr=log)
        self._watchdog = threading.Timer(lifetime, kill, [self.server])
        self._watchdog.daemon = True
        self._watchdog.start()
        while self.server.poll() is None:
            with contextlib.suppress(httpx2.TransportError):
                if self.http.get("/_gapless/health").status_code == until:
                    return self
            time.sleep(0.05)
        raise AssertionError(f"the server did not come up:\n{self.log.read_text()[-3000:]}")

    def kill(self):
        if self.server:
            self._watchdog.cancel()
            kill(self.server)
            self.server = None

    def close(self):
        self.kill()
        self.http.close()

    def key(self, *flags, name=None, limit="none"):
        return self.run("key", "create", name or next(self._names), *flags, "--rate-limit", limit).stdout.strip()

    def get(self, path, key, headers=None, **params):
        auth = {"X-API-Key": key} if key else {}
        return self.http.get(path, params=params or None, headers={**auth, **(headers or {})})
