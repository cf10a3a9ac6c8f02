import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spaces_core import documents
from spaces_core.documents import parse_json, read_file
from spaces_core.errors import LayoutError, LimitError, ProtocolError
from spaces_core.limits import MAX_DEPTH, MAX_JSON_VALUES, check_shape
from tests.caps import capped

TRICKY = st.text('[]{}",\\\x01\xffa', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | TRICKY,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3),
    max_leaves=8,
)


def depth_of(value):
    if not isinstance(value, (list, dict)):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.integers(1, 9))
def test_the_limit_on_depth_is_exact_whatever_the_strings_hold(value, encoding, block):
    for _ in range(MAX_DEPTH - depth_of(value)):
        value = [value]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "_BLOCK", block)
        text = json.dumps(value, ensure_ascii=False)
        assert parse_json(text.encode(encoding), "It", ProtocolError) == value
        with pytest.raises(LimitError, match="It is nested more than 100 levels"):
            parse_json(f"[{text}]".encode(encoding), "It", ProtocolError)


@pytest.mark.parametrize("text", [b"", b"{", b"\xff\xfe\xfd", b'"\xc3"', b"1" * 5000])
def test_what_is_not_json_raises_the_error_of_the_caller(text):
    with pytest.raises(ProtocolError, match="It is not valid JSON"):
        parse_json(text, "It", ProtocolError)


def test_documents_past_a_limit_are_refused_quickly(tmp_path):
    def refuse():
        with open(tmp_path / "large", "wb") as file:
            file.truncate(8 << 30)
        for path in (tmp_path / "large", Path("/dev/zero")):
            with pytest.raises(LimitError, match="the limit is 67,108,864"):
                read_file(path)
        with pytest.raises(LimitError, match="nested"):
            parse_json(b"[" * 10**7, "It", ProtocolError)
        with pytest.raises(LimitError, match="values"):
            parse_json(b"[" + b"{}," * MAX_JSON_VALUES + b"0]", "It", ProtocolError)
        os.mkfifo(tmp_path / "pipe")
        return read_file(tmp_path / "pipe")

    assert capped(refuse) == b""


def test_the_caps_stop_a_call():
    with pytest.raises(MemoryError):
        capped(lambda: len(bytearray(1 << 30)))
    with pytest.raises(pytest.fail.Exception, match="CPU time"):
        capped(lambda: sum(range(10**12)), seconds=0)


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ([0, 10**30], LimitError),
        ([0, 2**62, 2**62], LimitError),
        ([1] * 100_000, LimitError),
        ([2, -1], LayoutError),
        ([2.0], LayoutError),
        (None, LayoutError),
    ],
    ids=range(6),
)
def test_a_shape_that_no_tensor_can_have_is_refused(shape, error):
    assert check_shape([0, 2**58], "'w'") == (0, 2**58)
    with pytest.raises(error, match="'w'"):
        check_shape(shape, "'w'")
