"""gpt-oss-expert-names: a gpt-oss in BF16, against transformers.

Its server would download a vocabulary, so the engine runs in a script: python -m gpu.gpt_oss MODEL
"""

import json
import sys
from collections.abc import Iterator
from functools import partial

import torch

from gpu import models
from gpu.claims import Claim, Fault
from gpu.lab import (
    EAGER,
    MENDED,
    SMALL,
    SMALL_LLM,
    VMEND,
    Lab,
    card,
    choice_in,
    result_in,
    side_by_side,
)

FAULT = Fault("gpt-oss-expert-names")
TOKENS = [(37 * at) % 500 for at in range(64)]
TOLERANCE = 0.05  # of the mean log-probability's error; a model without its experts is off by 0.6


def run(lab: Lab) -> Iterator[Claim]:
    with lab.building:
        model = models.gpt_oss()
    folder = lab.folder / "gpt-oss"
    models.save(folder, json.loads(model.config.to_json_string()), model.state_dict())
    script = [sys.executable, "-m", "gpu.gpt_oss", folder]
    jobs = {"stock": script}
    if FAULT.present:
        jobs["patched"] = [*VMEND, "run", "--patch", FAULT.patch, "--", *script]
    jobs["plan"] = [*MENDED, folder, "--dry-run", *SMALL, *EAGER]
    with card(lab.folder):
        logs = side_by_side(
            **{name: partial(lab.run, f"gpt-oss-{name}", job) for name, job in jobs.items()}
        )
    choice = choice_in(logs["plan"])
    yield Claim(FAULT.served, bool(choice["plan"]) and choice["patches"] == FAULT.cure, choice)
    if FAULT.present:
        stock = result_in(logs["stock"])
        yield Claim("stock vLLM dies", "KeyError" in stock.get("error", ""), stock)
    working = "patched" if FAULT.present else "stock"
    text, seen = f"{working} vLLM: the log-probabilities of transformers", result_in(logs[working])
    if "error" in seen:
        yield Claim(text, False, seen)
        return
    error = (torch.tensor(seen["logprobs"]) - expected_logprobs(model)).abs().mean().item()
    yield Claim(text, error <= TOLERANCE, {"mean_error": round(error, 4)})


@torch.no_grad()
def expected_logprobs(model: torch.nn.Module) -> torch.Tensor:
    logits = model.float()(torch.tensor([TOKENS])).logits[0]
    return logits.log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]


def main(model: str) -> None:
    from vllm import LLM, SamplingParams

    engine = LLM(model, skip_tokenizer_init=True, dtype="bfloat16", **SMALL_LLM)
    asked = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    [output] = engine.generate({"prompt_token_ids": TOKENS}, asked)
    scored = zip(TOKENS[1:], output.prompt_logprobs[1:], strict=True)
    print("\nRESULT", json.dumps({"logprobs": [top[t].logprob for t, top in scored]}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
