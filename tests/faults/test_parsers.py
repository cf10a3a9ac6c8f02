"""Whatever bytes a parser gets, it gives a result that is safe to use, or a typed error."""

import random
from collections import Counter

import pytest
import torch
from hypothesis import given, seed
from hypothesis import strategies as st

from spaces_core.errors import SpacesError
from spaces_core.host import values
from tests.faults.parsers import PARSERS

# Extreme numbers, lengths and containers, as msgpack, protobuf and JSON write them.
TOKENS = [
    *(bytes([byte]) for byte in b'\x00\x01\x7f\x80\x90\x91\xa0\xc0\xc3\xff[]{}",-'),
    *(bytes([head]) + b"\xff" * 8 for head in b"\xcb\xcf\xd3\xdd\xdf"),
    *(b"\xff" * 9 + b"\x01", b"\x91" * 1000, b"[" * 1000, b"null", b"1e999"),
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice([b"", rng.randbytes(1), rng.choice(TOKENS), data[other : other + 8]])
        data[at : at + rng.choice([0, 1, len(new), len(new)])] = new
    return bytes(data)


@pytest.mark.parametrize("name", PARSERS)
def test_changed_bytes_give_a_result_or_a_typed_error(name):
    (parse, samples), rng, outcomes = PARSERS[name], random.Random(name), Counter()
    for sample in samples:
        parse(sample)
    for _ in range(1500):
        data = mutated(rng.choice(samples), rng)
        try:
            parse(data)
            outcomes["taken"] += 1
        except SpacesError:
            outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(f"The parser failed on {data!r}.") from error
    assert len(outcomes) == 2


KEYS = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.binary(max_size=3) | st.just(torch.int8),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2),
    max_leaves=4,
)


@seed(0)
@given(
    st.recursive(
        KEYS | st.floats(allow_nan=False) | st.complex_numbers(allow_nan=False),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
        max_leaves=6,
    )
)
def test_a_plain_value_comes_back_as_it_was(value):
    assert values.unpack(values.encode(value, "v"), "v") == value
