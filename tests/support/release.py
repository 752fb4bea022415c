"""Gapless 0.1.0, taken from the repository's history."""

import subprocess
import sys
from pathlib import Path

COMMIT = "86b3a35"


def release_command(folder):
    """The command that runs it, with this environment's libraries. None if this copy has no such history."""
    archive = subprocess.run(["git", "archive", COMMIT, "src"], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        return None
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return ["env", f"PYTHONPATH={folder / 'src'}", sys.executable, "-m", "gapless"]
