"""Runs the manual. A `console` block holds commands after "$ ", and the output that they give; … stands for anything.

Each page runs in one shell, in an empty folder with a copy of examples/. A block with a `title` becomes that file.
A page that runs `psql` gets a PostgreSQL server of its own.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.ports import free_port
from support.postgres import Cluster, find_tools
from support.site import kill

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```', re.MULTILINE)
MARK = "--next--"


def steps(page):
    """Each command, and a pattern for its output."""
    for language, title, body in BLOCK.findall(page.read_text()):
        if title:
            yield f"mkdir -p $(dirname {title}) && cat > {title} <<'END'\n{body}END", ""
        elif language == "console":
            for step in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
                command, _, output = step.partition("\n")
                yield command, ".*".join(map(re.escape, output.strip().split("…")))


@pytest.fixture
def postgres_env(page, require):
    if "$ psql" not in page.read_text():
        yield {}
        return
    require(find_tools() and shutil.which("psql"), "this guide uses PostgreSQL and psql")
    cluster = Cluster()
    yield {"PGHOST": "127.0.0.1", "PGPORT": str(cluster.port), "PGUSER": "postgres"}
    cluster.remove()


@pytest.mark.parametrize("page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda p: p.name)
def test_the_commands_on_a_page_do_what_it_shows(page, postgres_env, tmp_path, require):
    require(all(map(shutil.which, ("bash", "curl", "jq", "sqlite3"))), "the guides use bash, curl, jq and sqlite3")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    commands, patterns = zip(*steps(page), strict=True)
    ports = {"8000": str(free_port()), "9000": str(free_port())}  # the server's, and a receiver's
    until_up = "until curl -sfo /dev/null http://127.0.0.1:8000/_gapless/health; do sleep 0.1; done"
    script = f"\necho {MARK}\n".join(commands)
    script = re.sub(r"(gapless serve.*) &$", rf"\1 --port 8000 & {until_up}", script, flags=re.MULTILINE)
    script = re.sub(r"\b(8000|9000)\b", lambda port: ports[port[0]], script)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "NO_COLOR": "1"}
    with (tmp_path / "out").open("w") as out, (tmp_path / "err").open("w") as err:
        command = ["bash", "-eo", "pipefail", "-c", script]
        shell = subprocess.Popen(
            command, cwd=tmp_path, env=env | postgres_env, stdout=out, stderr=err, start_new_session=True
        )
    try:
        assert shell.wait(150) == 0, (tmp_path / "err").read_text()
    finally:
        kill(shell)
    for command, pattern, output in zip(commands, patterns, (tmp_path / "out").read_text().split(MARK), strict=True):
        assert not pattern or re.fullmatch(pattern, output.strip(), re.DOTALL), f"$ {command}\n{output}"


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], page.name
