"""Numbers as accountants write them: with a currency, a minus at the end, or brackets for a minus."""

import re
from typing import NamedTuple

_CODES = (
    "USD EUR GBP JPY CHF CAD AUD NZD CNY RMB HKD SGD TWD KRW INR IDR MYR THB PHP VND SEK NOK DKK ISK PLN CZK HUF RON "
    "BGN RSD UAH RUB TRY ILS AED SAR QAR EGP ZAR NGN KES BRL MXN ARS CLP COP PEN"
)
_SYMBOL = r"[A-Z]{0,3}[$£¥￥฿\u20a0-\u20c0]"  # as in US$; the range has € and most others
_CURRENCY = re.compile("|".join([_SYMBOL, *_CODES.split(), r"(?:kr|Fr|Rs)\.?|zł|Kč|Ft|lei|円|元"]))
_SAME = {"EUR": "€", "GBP": "£"}
_PARTS = re.compile(
    r"(?P<before>\D{0,12}?)"
    r"(?P<digits>(?:(?<![A-Za-z])[.,])?[0-9](?:[0-9.,'\u2019\s]{0,400}[0-9])?)"
    r"(?P<whole>[.,][-\u2013]{1,2})?"  # 12,- is twelve with no cents, and not minus twelve
    r"(?P<after>\D{0,12})"
)
_SIGNS = {"n": "", "+n": "", "n+": "", "-n": "-", "n-": "-", "(n)": "-"}


class Amount(NamedTuple):
    number: str  # with its own marks, and a minus in front if it is negative
    currency: str | None


def split_amount(text: str) -> Amount | None:
    """None if anything but one currency and one sign stands around the digits."""
    if not (parts := _PARTS.fullmatch(text.replace("\N{MINUS SIGN}", "-"))):
        return None
    around = f"{parts['before']}n{parts['after']}"
    currency = found[0] if (found := _CURRENCY.search(around)) else None
    sign = _SIGNS.get("".join(around.replace(currency or "", "", 1).split()))
    if sign is None:
        return None
    cents = f"{parts['whole'][0]}0" if parts["whole"] else ""
    return Amount(f"{sign}{parts['digits']}{cents}", _SAME.get(currency or "", currency))
