"""The whole start-up, against what vLLM did on a real H100."""

import pytest
from rehearsing import NEWEST, OLDEST, run, text_of
from startup_cases import CASES

from vmend.deployment import Deployment

GIB = 1 << 30
# That H100 had no FlashInfer, with which vLLM picks another MoE kernel on 0.35.0.
AS_ON_THE_H100 = {("memory-deepseek-mla-6b-1", NEWEST): ("--moe-backend", "triton")}
# With FlashInfer, 0.24.0 also sets a workspace aside for MLA.
WORKSPACES = {("memory-deepseek-mla-6b-1", OLDEST): 128 << 20}
# It failed there only for its transformers, which a cached release does not have.
NEEDS_OLDER_TRANSFORMERS = {"arch-Gemma4ForCausalLM"}
# It lacks less than the count may be off by, so that is only a warning.
TOO_CLOSE_TO_BE_SURE = {"predicted-whole-llama-8b-eager-0.99"}
RUNS = [
    pytest.param(case, release, case[key], id=f"{case['name']}-{release}")
    for release, key in ((OLDEST, "h100"), (NEWEST, "h100_0.35.0"))
    for case in CASES
    if key in case and case["name"] not in NEEDS_OLDER_TRANSFORMERS
]


@pytest.mark.parametrize(("case", "release", "h100"), RUNS)
def test_the_start_up_ends_as_on_the_h100(shallow, startup, case, release, h100):
    args = (*case["args"], *AS_ON_THE_H100.get((case["name"], release), ()))
    checker = shallow(release, **case.get("settings", {}))
    with checker.open(Deployment(case["model"], args, case.get("env", {}), startup)) as subject:
        report = checker.report(subject)
    ran_out = h100.get("error", "").startswith("OutOfMemoryError")
    assert any(finding.code == "out-of-memory" for finding in report.findings) == ran_out
    if h100["outcome"] == "failed":
        assert report.verdict == ("ok" if case["name"] in TOO_CLOSE_TO_BE_SURE else "crashes")
        return
    assert [text_of(error) for error in report.errors] == []
    assert set(report.stages.values()) == {"passed"}, [*map(text_of, report.findings)]
    if h100.get("attention"):
        assert set(report.kernels.attention) == set(h100["attention"])
    if not h100.get("kv_tokens"):
        return
    memory = report.memory
    per_token = memory.kv_bytes / memory.kv_tokens
    low, high = memory.kv_tokens_range
    assert low <= h100["kv_tokens"] <= high
    assert (high - low) * per_token <= 2.5 * GIB
    counted = memory.kv_tokens + WORKSPACES.get((case["name"], release), 0) / per_token
    eager = 0.01 if release == OLDEST else 0.02
    assert counted == pytest.approx(
        h100["kv_tokens"], rel=eager if "--enforce-eager" in args else 0.05
    )
    parts = ("weight", "activation", "graph", "other", "kv")
    assert sum(getattr(memory, f"{part}_bytes") for part in parts) == memory.budget_bytes


def test_a_kv_connector_is_left_out_and_fails_nothing(shallow, startup):
    connector = '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'
    report = run(
        shallow(NEWEST), "llama-base-bf16", "--kv-transfer-config", connector, base=startup
    )
    assert set(report.stages.values()) == {"passed"}
    assert "the KV connector" in report.not_checked
