"""A disk for a site's store that a test can fill."""

import contextlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@contextlib.contextmanager
def small_disk(site, megabytes):
    """Puts the store on a small disk that only the site's commands see. Yields the path of a file to fill it with."""
    (folder := site.folder / "gapless-store").mkdir()
    mount = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && echo mounted && cat'
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder]
    with contextlib.ExitStack() as stack:
        try:
            disk = stack.enter_context(subprocess.Popen(unshare, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        except FileNotFoundError:
            pytest.skip("a disk of the test's own needs Linux's unshare")
        if not disk.stdout.readline():
            pytest.skip("this system lets no user make a mount namespace")
        enter = [
            "nsenter",
            f"--target={disk.pid}",
            "--user",
            "--mount",
            "--preserve-credentials",
            f"--wd={site.folder}",
        ]
        site.command = [*enter, *site.command]
        yield Path(f"/proc/{disk.pid}/root{folder}/filler")
        site.kill()


@contextlib.contextmanager
def kept_full(filler):
    """As another program would, take whatever space comes free."""
    done = threading.Event()

    def fill():
        with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def keep_filling():
        while not done.wait(0.005):
            fill()

    fill()
    with ThreadPoolExecutor() as threads:
        threads.submit(keep_filling)
        try:
            yield
        finally:
            done.set()
    filler.unlink()
