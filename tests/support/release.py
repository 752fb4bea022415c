"""Gapless's releases, taken from the repository's history."""

import subprocess
import sys
from pathlib import Path

COMMITS = {"0.1.0": "86b3a35", "0.2.0": "66e19e1"}


def release_command(folder, version="0.1.0"):
    """The command that runs one, with this environment's libraries. None if this copy has no such history."""
    repository = Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", COMMITS[version], "src"], cwd=repository, capture_output=True)
    if archive.returncode:
        return None
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return ["env", f"PYTHONPATH={folder / 'src'}", sys.executable, "-m", "gapless"]
