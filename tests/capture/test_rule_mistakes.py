"""A mistake in `visible_to` is refused at start, with its place and the way on."""

import pytest

from gapless.errors import ConfigError
from support.open_mail import create

SENDER = '{ owner_column = "sender" }'
TABLE = '[references]\n"mail.box" = "boxes.id"\n[tables.mail]\n'

# The second of a table's rules, and what is said of it.
RULES = {
    '{ owner_colum = "box" }': r"'owner_colum' in item 2 of `visible_to` in \[tables.mail\].*mean 'owner_column'",
    '"box"': r"visible_to\[1\]",
    '{ when = "secret = 0" }': "Rule 2 .* either an `owner_column` or everyone = true",
    '{ everyone = true, owner_column = "box" }': "Rule 2 .* and not both",
    '{ everyone = true, owner = "user_id" }': "Rule 2 .* has an `owner` but no `owner_column`",
    '{ owner_column = "box." }': "rule 2 .* is incomplete",
    '{ owner_column = "box", owner = "a=b" }': "rule 2 .* equals sign",
    '{ owner_column = "box.id" }': "Rule 2 .* could be any table's",
    '{ everyone = true, when = "secret < current_date" }': "Rule 2 .* reads the clock",
    '{ everyone = true, when = "box IN (SELECT 1)" }': "Rule 2 .* reads another table",
    '{ everyone = true, when = "1 = 1) OR (1 = 1" }': "Rule 2 .* is not one expression",
    SENDER: "Rule 2 .* is the same as rule 1",
    ", ".join([SENDER] * 8): "has 9 rules",
}
MISFITS = {
    '{ owner_column = "recipent" }': "owner_column in rule 2 .* 'mail'.*Did you mean 'recipient'",
    '{ owner_column = "bx.is_public" }': "owner_column in rule 2 .*Did you mean 'box'",
    '{ everyone = true, when = "secrett = 0" }': "`when` in rule 2 .*Did you mean 'secret'",
    '{ everyone = true, when = "box.is_publik = 1" }': "`when` in rule 2 .*Did you mean 'is_public'",
    '{ everyone = true, when = "max(secret) = 1" }': "`when` in rule 2",
}
SHOWN = f'visible_to = [{SENDER}, {{ everyone = true, when = "box.is_public = 1 AND secret = 0" }}]\n'
TABLES = {
    "visible_to = []": "has 0 rules",
    f"visible_to = {SENDER}": r"`visible_to` in \[tables.mail\] is a list",
    f'{SHOWN}owner_column = "box"': "both `visible_to` and an `owner_column`",
    f"{SHOWN}shared = true": "`shared` and has a `visible_to`",
    f'{SHOWN}watermark.writable = ["sender"]': "'sender' of 'mail' cannot be writable, since rule 1",
    f'{SHOWN}watermark.writable = ["secret"]': "'secret' of 'mail' cannot be writable, since rule 2",
    f'{SHOWN}watermark.writable = ["box"]': "'box' of 'mail' cannot be writable, since rule 2",
    f'{SHOWN}[tables.boxes.watermark]\nwritable = ["is_public"]': "'is_public' of 'boxes' cannot be writable",
    f'{SHOWN}[tables.v2]\nfrom = "mail"\nwatermark.writable = ["secret"]': "'secret' of 'mail' cannot be writable",
    'owner_column = "box"\n[tables.sent]\nfrom = "mail"\nowner_column = "sender"\nwatermark.writable = ["box"]': (
        "'box' of 'mail' cannot be writable, since the owner_column of table 'mail'"
    ),
}


def test_each_mistake_is_named(source, rig):
    create(source)
    in_rules = {f"visible_to = [{SENDER}, {rule}]": said for rule, said in (RULES | MISFITS).items()}
    for settings, said in (in_rules | TABLES).items():
        with pytest.raises(ConfigError, match=f"(?s){said}"):
            rig.start(TABLE + settings)
