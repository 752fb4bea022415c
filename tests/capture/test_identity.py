"""Keys as bytes: they sort as their values do, and give their JSON back."""

import json
from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from gapless.store.row_keys import decode_json, encode_key, encode_part, encode_parts, key_json

_EDGES = st.builds(
    lambda bits, step, sign: sign * (2**bits + step),
    st.sampled_from([0, 8, 56, 64, 72]),
    st.integers(-1, 1),
    st.sampled_from([1, -1]),
)
NUMBERS = st.one_of(
    st.integers().map(str),
    _EDGES.map(str),
    st.floats(allow_nan=False, allow_infinity=False).map(repr),
    st.builds("{}.{}".format, st.integers(-2, 2) | _EDGES | st.just("-0"), st.text("0159", min_size=1, max_size=40)),
)
TEXTS = (st.text() | st.text("\x00\x01aÿ")).map(lambda text: json.dumps(text, ensure_ascii=False))
ANY = NUMBERS | TEXTS | st.sampled_from(["true", "false", "[]", '[1.50,"\\u0000",null]', '{"a":{}}'])


def key(*parts):
    return encode_key(decode_json(part) for part in parts)


@given(st.lists(ANY, min_size=1, max_size=4))
def test_a_key_gives_back_the_json_that_it_was_made_from(parts):
    assert key_json(key(*parts)).decode() == (parts[0] if len(parts) == 1 else f"[{','.join(parts)}]")


@given(_EDGES, st.lists(st.integers(-2, 2) | st.just(0.5), max_size=4), st.lists(st.booleans(), max_size=1))
def test_a_batch_of_values_is_encoded_as_each_would_be(middle, steps, others):
    values = [decode_json(str(middle + step)) for step in steps] + others

    assert encode_parts(values) == list(map(encode_part, values))


@given(st.lists(st.tuples(NUMBERS, ANY), min_size=2, max_size=30))
def test_numbers_sort_by_value_whatever_follows_them(keys):
    values = [Decimal(number) for number, _ in sorted(keys, key=lambda parts: key(*parts))]

    assert values == sorted(values)


@given(st.lists(st.tuples(TEXTS, st.integers()), min_size=2, max_size=30))
def test_text_sorts_by_bytes_and_then_by_the_next_column(keys):
    by_key = sorted(keys, key=lambda parts: key(parts[0], str(parts[1])))

    assert by_key == sorted(keys, key=lambda parts: (json.loads(parts[0]).encode(), parts[1]))
