"""safetensors headers: we accept what the library accepts, and read the same tensors."""

import json
import math

import pytest
from generated import damaged, with_a_value_replaced
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize

from vmend.checkpoint.header import parse_shard, read_header
from vmend.knowledge.dtypes import DTYPE_BITS

DTYPES = ["F32", "BF16", "U8", "F8_E4M3", "I64", "BOOL", "F4"]
ODD = st.sampled_from([-1, 0, 1, True, False, 1.0, 2**63, 2**64, "", "1", "F32", None, {}])
PIECES = [b"-0", b"1e0", b"\\u0000", b"\\ud800", b" ", b"\0", b"\xff", b",", b'"x":1,', b"0", b"["]
PIECES += [b'"dtype":"U8",', b'"shape":[0],', b'"__metadata__":{},', b'"x":1e999,', b"9" * 5000]


@st.composite
def headers(draw):
    header, end = {}, 0
    for name in draw(st.lists(st.text("aé😀 .", max_size=2), max_size=3, unique=True)):
        dtype = draw(st.sampled_from(DTYPES))
        shape = draw(st.lists(st.sampled_from([1, 0, 2]), max_size=3))
        size = math.prod(shape) * DTYPE_BITS[dtype] // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    return header | draw(st.sampled_from([{}, {"__metadata__": {"format": "pt"}}])), end


def assert_agrees(text, size):
    raw = len(text).to_bytes(8, "little") + text + bytes(at % 256 for at in range(size))
    shard = parse_shard("a", len(raw), read_header(lambda start, end: raw[start:end], len(raw)))
    try:
        theirs = {n: (t["dtype"], t["shape"], bytes(t["data"])) for n, t in deserialize(raw)}
    except SafetensorError:
        theirs = None
    ours = {n: (t.dtype, [*t.shape], raw[t.start : t.end]) for n, t in shard.tensors.items()}
    assert (None if shard.problem else ours) == theirs, text


@given(headers(), st.sampled_from([0, 0, -1, 1]))
def test_a_header_with_too_much_or_too_little_data(made, more):
    assert_agrees(json.dumps(made[0], ensure_ascii=False).encode(), max(made[1] + more, 0))


@given(headers(), st.data())
def test_a_header_with_an_odd_value(made, data):
    header = data.draw(with_a_value_replaced(made[0], ODD | st.lists(ODD, max_size=3)))
    assert_agrees(json.dumps(header).encode(), made[1])


@given(headers(), st.data())
def test_a_header_with_damaged_bytes(made, data):
    text = st.just(json.dumps(made[0], separators=(",", ":")).encode())
    assert_agrees(data.draw(damaged(text, st.sampled_from(PIECES))), made[1])


ONE = '"dtype":"U8","shape":[1],"data_offsets":[0,1]'


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ('{"__metadata__":{},"__metadata__":{}}', 0),
        ('{"__metadata__":{"a":"1","a":"-:"}}', 0),
        ('{"a":{"dtype":"U8",ONE}}', 1),
        ('{"a":{"x":1e999,ONE}}', 1),
        ('{"a":{"x":-1.5,ONE},"a":{ONE}}', 1),
        ('{"a":{"dtype":"U8","shape":[-0],"data_offsets":[0,0]}}', 0),
        ('{"a":{ONE},"b":{"dtype":"U8","shape":[true],"data_offsets":[1,2]}}', 2),
        ('{"a":{"dtype":"U8"},"a":{ONE}}', 1),
        ('{"a":["U8",[1],[0,1]]}', 1),
    ],
)
def test_where_pythons_json_and_rusts_differ(text, size):
    assert_agrees(text.replace("ONE", ONE).encode(), size)
