"""The machine and the versions that a run had."""

import json
import os
import platform
import re
import subprocess
from datetime import date
from importlib.metadata import distributions
from pathlib import Path

import apsw

from bench.lab import ROOT, TOOLS
from bench.measuring import command
from bench.peers import zero
from support import mysql
from support.postgres import find_tools


def describe(lab):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    filesystem = command("df", "--output=fstype", lab.home).output.split()[-1]
    engines = [f"SQLite {apsw.sqlite_lib_version()}"]
    if tools := find_tools():
        engines.append(f"PostgreSQL {command(tools / 'postgres', '--version').output.split()[2]}")
    for name, engine in (("MySQL", "mysql"), ("MariaDB", "mariadb")):
        if program := mysql.find_server(engine):
            version = re.search(r"Ver ([\d.]+)", command(program, "--version").output)
            engines.append(f"{name} {version[1]}")
    peers = _versions(TOOLS / "peers", "datasette", "dlt", "sqlite-utils", "requests")
    for name in ("CouchDB", "Gitea"):
        for record in TOOLS.parent.glob(f".venv-vendors/*/conda-meta/{name.lower()}-*.json"):
            peers.append(f"{name} {json.loads(record.read_text())['version']}")
    peers += zero.versions()
    return {
        "Date": date.today().isoformat(),
        "Commit": _commit(),
        "Machine": f"{os.cpu_count()} cores of {processor[1] if processor else platform.machine()}, "
        f"{memory:.0f} GiB, {platform.system()}, {filesystem}",
        "Gapless": ", ".join(
            [
                f"Python {platform.python_version()}",
                *_versions(TOOLS / "gapless", "gapless", "granian", "duckdb"),
                *engines,
            ]
        ),
        "Peers": ", ".join(peers),
    }


def _commit():
    """With "-dirty" if Gapless or the benchmark has changes that are not committed."""

    def git(*args):
        return subprocess.run(["git", *args], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    dirty = git("status", "--porcelain", "src", "bench")
    return (git("rev-parse", "--short", "HEAD") or "unknown") + ("-dirty" if dirty else "")


def _versions(environment, *names):
    folders = list(map(str, environment.glob("lib/*/site-packages")))
    return [f"{name} {found.version}" for name in names for found in distributions(name=name, path=folders)]
