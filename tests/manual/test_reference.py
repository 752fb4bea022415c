"""The references keep up with the code. `make docs` runs this file to write docs/commands.md anew."""

import re
import subprocess
from pathlib import Path

import msgspec

import gapless
from gapless import config
from gapless.cli.main import app
from gapless.config.model import Api, Load, Members, Webhooks
from support.site import GAPLESS

DOCS = Path(__file__).parents[2] / "docs"
HEAD = """\
# Commands

Generated from `--help` by `make docs`. Results go to stdout; progress and messages go to stderr. Server-side commands
work whether or not a server is running. They take `--config FILE`, by default `GAPLESS_CONFIG` or `gapless.toml`.

| Exit code | Means |
|---|---|
| 0 | Success. |
| 1 | Checked, and it is wrong (`check`, `status`, `verify`, `mirror --probe`). |
| 2 | Bad usage or configuration. |
| 3 | A failure. |
| 75 | Try again later. |
| 130 | Interrupted. |
"""


def helps(command=app, parent=None, name="gapless"):
    context = command.make_context(name, [], parent, resilient_parsing=True, terminal_width=110)
    yield context.command_path, context.get_help()
    for child in getattr(command, "commands", {}):
        yield from helps(command.commands[child], context, child)


def section(path, text):
    """A command's help, less the options that nearly all have, and the list of the commands that follow it."""
    text = re.sub(r"^Commands:\n(  .*\n)+", "", text, flags=re.MULTILINE)
    text = re.sub(r"^(  --help .*|  --config .*|Options:|Positional arguments:)\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"\n{3,}", "\n\n", text.removeprefix("Usage: "))
    return f"\n## {path}\n\n```text\n{text}\n```\n"


def reference():
    return HEAD + "".join(section(path, text) for path, text in helps())


def test_the_command_reference_is_what_help_prints():
    assert (DOCS / "commands.md").read_text() == reference(), "run `make docs`"


def test_every_command_has_an_example():
    assert [path for path, text in helps() if "Example" not in text] == []


def test_version_and_completion_work():
    def output(*args, **env):
        return subprocess.run([*GAPLESS, *args], env=env, capture_output=True, text=True, check=True).stdout.split()

    assert output("--version")[0] == "gapless"
    offered = output(_GAPLESS_COMPLETE="bash_complete", COMP_WORDS="gapless key d", COMP_CWORD="2")
    assert offered == ["plain,delete", "plain,disable"]
    assert output(_GAPLESS_COMPLETE="bash_complete", COMP_WORDS="gapless init sh", COMP_CWORD="2") == ["file,sh"]


def test_every_setting_and_public_name_is_documented():
    models = (config.Config, config.Table, config.WatermarkFeed, config.PositionFeed, config.Jwt, Api, Webhooks)
    settings = {field.encode_name for model in (*models, Members) for field in msgspec.structs.fields(model)}
    sections = {"auth", "tables", "watermark", "position", "api", "webhooks", "members", "load"}
    first_cells = "".join(re.findall(r"^\| (.*?) \|", (DOCS / "load.md").read_text(), re.MULTILINE))
    assert [name for name in Load.__struct_fields__ if f"`{name}`" not in first_cells] == []
    assert {name for name in settings if f"`{name}`" not in (DOCS / "configuration.md").read_text()} == sections
    assert all(getattr(gapless, name) and f"`{name}" in (DOCS / "python.md").read_text() for name in gapless.__all__)


if __name__ == "__main__":
    (DOCS / "commands.md").write_text(reference())
