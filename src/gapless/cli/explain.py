"""`gapless explain`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gapless.cli.common import config_option, say
from gapless.text import printable

if TYPE_CHECKING:
    from gapless.commands.explain import Explanation, RuleOutcome, Step

_MOST_LISTED = 20


@click.command(epilog="Example: gapless explain issues 10 --owner user_id=5")
@click.argument("table", help="A name in the configuration.")
@click.argument("row_id", metavar="ID", help="The row's id, as the API publishes it.")
@click.option("--owner", "owners", metavar="NAME=VALUE", multiple=True, help="An owner that the caller's key has.")
@click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
@config_option
def explain(table: str, row_id: str, owners: Sequence[str], as_json: bool, config: Path) -> None:
    """Say whether a caller sees a row, and by which rule and chain. Without --owner, list the row's readers."""
    import json
    from dataclasses import asdict

    from gapless.commands.explain import explain as explain_row
    from gapless.config import read_config

    result = explain_row(read_config(config), table, row_id, owners)
    if as_json:
        print(json.dumps(asdict(result), indent=2))  # in ASCII, so no name can drive a terminal
        return
    for line in _lines(result, f"row {row_id} of {table}", " ".join(owners)):
        print(printable(line))
    for warning in result.warnings:
        say(f"Warning: {warning}")


def _lines(result: "Explanation", row: str, caller: str) -> Iterator[str]:
    if result.sees is None:
        has_readers = any(outcome.lets_in for outcome in result.rules)
        yield result.reason or (f"The readers of {row}:" if has_readers else f"Only raw keys see {row}.")
    else:
        verdict = f"Yes: {caller} sees {row}." if result.sees else f"No: {caller} does not see {row}."
        yield f"{verdict} {result.reason or ''}".rstrip()
    for number, outcome in enumerate(result.rules, 1):
        yield f"Rule {number}: {outcome.rule}"
        yield f"  {_finding(outcome, has_caller=bool(caller))}"
        yield from (f"    {_link(step)}" for step in outcome.chain or outcome.members)
    if result.belongs_to and not result.sees:
        more = len(result.belongs_to) - _MOST_LISTED
        yield f"The caller is in {', '.join(result.belongs_to[:_MOST_LISTED])}{f' and {more:,} more' * (more > 0)}."


def _finding(outcome: "RuleOutcome", *, has_caller: bool) -> str:
    if not outcome.lets_in:
        return f"It does not hold, since {outcome.why_not}."
    if outcome.members:
        return f"It lets in {outcome.lets_in}, and so its members:"
    if outcome.chain:
        return f"It lets in {outcome.lets_in}, and so the caller:"
    if not has_caller:
        return f"It lets in {outcome.lets_in}."
    return f"It lets in {outcome.lets_in}, {'but not' if outcome.chain is None else 'and so'} the caller."


def _link(step: "Step") -> str:
    return f"{step.member} is in {step.owner}, by {' or '.join(step.tables)}"
