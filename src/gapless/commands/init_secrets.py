"""Which tables and columns look as if they hold credentials or sessions. It goes by names, so it is only a guess."""

import re

from gapless.config.spec import ColumnType
from gapless.source.plan import Relation

# Names are compared as lower-case words joined by "_". Django runs a model's words together, as in `socialtoken`.
_SECRET_COLUMN = re.compile(
    r"""
      passw(or)?d | passphrase | passcode | secret(?!ar|ion) | credential
    | token(_|$) | (refresh|access|auth|api|session|oauth)_?tokens
    | (^|_)(pwd|pw|salt|otp|totp|hotp|jwt|cookies?|cvv|cvc)(_|$)
    | ^(user_|hashed_)?(pass|pin)(_hash|_code)?$ | ^(encrypted|crypted|hashed)_ | _(ciphertext|encrypted)$
    | (api|access|auth|private|signing|encryption|session|activation|reset|master|recovery)_?key
    | (recovery|backup|reset|verification|confirmation|activation|auth|authorization|login)_codes?(_|$)
    | (remember|activation|reset|pin|key)_(digest|hash) | session_data | security_stamp
    """,
    re.VERBOSE,
)
# Such a column says something about a secret, and does not hold it.
_ABOUT_A_SECRET = re.compile(
    r"_(at|on|date|time|expires|expiry|count|id|type|name|length|required|enabled|changed|url)$|^(is|has)_"
)
_CAN_HOLD_A_SECRET: set[ColumnType] = {"text", "bytes", "json", "any"}

_SECRET_TABLE = re.compile(
    r"""
      (token|credential|secret|password|passkey|api_?key|jwk|nonce|authenticator)s?$
    | password_?(resets?|history|histories) | (recovery|backup|auth|authorization)_?codes?$
    | (^|_)oauth.*(grant|code|authorization)s?$ | (^|_)(otp|totp|mfa|two_factor|webauthn)(_|$)
    | emailconfirmation$ | ^social_auth_ | ^verifications?$
    | ^(django_)?cache(_table|_locks)?$ | ^solid_cache_entries$
    """,
    re.VERBOSE,
)
# A table of logins, and not one of training sessions.
_LOGIN_SESSIONS = re.compile(
    r"(^|(^|_)(django|users?|auth|login|web|http|php|ci|spring|flask)_?)sessions?(_attributes)?$"
)
_OF_A_LOGIN = {"session_key", "session_data", "sess", "sid", "payload", "token", "session_token", "user_agent"}


def secret_columns(relation: Relation) -> list[str]:
    return [
        name
        for name, type_ in relation.columns.items()
        if type_ in _CAN_HOLD_A_SECRET
        and _SECRET_COLUMN.search(_words(name))
        and not _ABOUT_A_SECRET.search(_words(name))
    ]


def is_secret_table(name: str, relation: Relation) -> bool:
    """Whether to leave out all of it. That includes a table that cannot be served without a secret column."""
    table, secrets = _words(name.rpartition(".")[2]), set(secret_columns(relation))
    if _SECRET_TABLE.search(table) or _LOGIN_SESSIONS.search(table):
        return True
    if "session" in table and not _OF_A_LOGIN.isdisjoint(map(_words, relation.columns)):
        return True
    return secrets == relation.columns.keys() or not secrets.isdisjoint(relation.primary_key)


def _words(name: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()))
