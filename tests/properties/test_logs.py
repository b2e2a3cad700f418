"""Logs: noise and interleaving leave the cause alone, and damage never raises."""

import json
from contextlib import suppress

from generated import damaged
from hypothesis import given
from hypothesis import strategies as st
from server_logs import (
    BUSY,
    COLLECTORS,
    errors,
    in_workers,
    logged,
    opening,
    read,
    real_logs,
    traceback,
)

from vmend.deployment import Flags
from vmend.errors import InputError

CRASHES = [
    log[log.index("Traceback") :] for log in real_logs("engine").values() if "Traceback" in log
]
SERVED = [
    opening(max_num_seqs=8, hf_overrides={"a": [1]}) + in_workers(each, 1) for each in CRASHES
]
OTHERS = [
    *BUSY.splitlines(keepends=True)[-2:],
    "Loading safetensors checkpoint shards:  50% Completed | 1/2\r",
    "[rank1]:[W1225 15:00:00.1 ProcessGroupNCCL.cpp:1575] Warning: not destroyed\n",
    logged("(Worker_TP1 pid=9) ", traceback("ImportError: no DeepGEMM", "a.py:f"), "WARNING"),
]
PIECES = [b"\n", b"\r", b"\0", b"\xff", b"\x1b[", b"'", b"{", b"<", b"9" * 5000, b'\n{"log":1}\n']
PIECES += [b"\nTraceback (most recent call last):\n", b"\nnon-default args: {'config': 1}\n"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("a <>'\"\\:é\n)", max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a<'"), inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from(SERVED), st.sampled_from(list(COLLECTORS)), st.data())
def test_lines_of_other_writers_change_no_cause(log, collector, data):
    lines = [f"{line}\n" for line in log.split("\n")[:-1]]
    last = next(at for at, line in enumerate(lines) if "EngineCore failed" in line)
    for other in data.draw(st.lists(st.sampled_from(OTHERS), max_size=8)):
        lines.insert(data.draw(st.integers(2, last)), other)
    report = read(COLLECTORS[collector]("".join(lines)))
    assert errors(report) == errors(read(log))
    assert report.command == read(log).command


@given(st.dictionaries(st.text("ab", min_size=1), JSON, min_size=1))
def test_a_json_flag_survives(value):
    assert Flags(read(opening(hf_overrides=value)).args).get("hf-overrides") == value


@given(damaged(st.sampled_from(SERVED).map(str.encode), st.sampled_from(PIECES)))
def test_a_damaged_log_gives_a_report_or_a_refusal(log):
    with suppress(InputError):
        document = json.loads(json.dumps(read(log).to_dict()))
        has_error = any(each["severity"] == "error" for each in document["findings"])
        assert (document["verdict"] == "crashes") == has_error
