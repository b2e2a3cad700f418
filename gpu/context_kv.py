"""One DFlash drafter of a real size, inside an engine: its context K and V, and their cost.

usage: python -m gpu.context_kv FOLDER SCHEME
"""

import json
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from gpu import models
from gpu.dflash import EXCLUDED, RAW_WEIGHTS
from gpu.lab import PROMPTS, SMALL_LLM, card
from gpu.schemes import SCHEMES

# The attention of the public DFlash drafter for Qwen3.6-27B. The MLP plays no part here.
LAYERS, HEADS, KV_HEADS, HEAD_DIM = 5, 32, 8, 128
CONTEXT_TOKENS = (4, 16, 256, 4096)


@torch.inference_mode()
def measure(drafter, weights: dict, config: dict, folder: Path) -> dict:
    with card(folder):
        torch.manual_seed(2)
        states = torch.randn(200, config["hidden_size"], dtype=torch.bfloat16, device="cuda")
        found = _stored_kv(drafter, states)
        expected = _reference_kv(weights, config, states)
        attentions = [layer.self_attn for layer in drafter.layers]
        identity = torch.eye(states.shape[1], dtype=states.dtype, device="cuda")
        rows = torch.cat([a.qkv_proj(identity)[0][:, a.q_size :].t() for a in attentions])
        true_rows = torch.cat([_kv_weight(weights, n) for n in range(LAYERS)])
        seen = {
            "route": "per-layer" if drafter._fused_kv_weight is None else "fused",
            "k_error": _error(found[0], expected[0]),
            "v_error": _error(found[1], expected[1]),
            "recovered_error": _error(rows, true_rows),
        }
    if not RAW_WEIGHTS.present:
        return seen  # the two routes are the patch's
    with card(folder, alone=True):
        seen["microseconds"] = {
            tokens: [_time(drafter, tokens, states.shape[1], weight) for weight in (None, rows)]
            for tokens in CONTEXT_TOKENS
        }
    return seen


def _stored_kv(drafter, states) -> list[torch.Tensor]:
    """The K and V that the real method hands to each layer's cache."""
    positions = torch.arange(len(states), device="cuda")
    backend = type(drafter.layers[0].self_attn.attn.impl)
    with mock.patch.object(backend, "do_kv_cache_update") as store:
        drafter.precompute_and_store_context_kv(states, positions, positions)
    return [torch.stack([call.args[at] for call in store.call_args_list]) for at in (1, 2)]


def _reference_kv(weights: dict, config: dict, states) -> list[torch.Tensor]:
    """The same, in plain float32 from the dequantized weights."""

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[name].float(), config["rms_norm_eps"])

    exponents = torch.arange(0, HEAD_DIM, 2, device="cuda") / HEAD_DIM
    rates = config["rope_parameters"]["rope_theta"] ** -exponents
    angles = torch.arange(len(states), device="cuda")[:, None, None] * rates
    normed, keys, values = norm(states.float(), "hidden_norm.weight"), [], []
    for n in range(LAYERS):
        k, v = (normed @ _kv_weight(weights, n).T).view(-1, 2, KV_HEADS, HEAD_DIM).unbind(1)
        real, imaginary = norm(k, f"layers.{n}.self_attn.k_norm.weight").chunk(2, -1)
        turned = torch.complex(real, imaginary) * torch.exp(1j * angles)
        keys.append(torch.cat([turned.real, turned.imag], -1))
        values.append(v)
    return [torch.stack(keys), torch.stack(values)]


def _kv_weight(weights: dict, layer: int) -> torch.Tensor:
    return torch.cat([weights[f"layers.{layer}.self_attn.{x}_proj.weight"] for x in "kv"]).float()


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return round(((found.float() - expected).norm() / expected.norm()).item(), 5)


def _time(drafter, tokens: int, hidden: int, fused_weight: torch.Tensor | None) -> int:
    """Wall time of one eager projection, as vLLM runs it: launches count."""
    states = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
    drafter._fused_kv_weight, rounds = fused_weight, []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            drafter._context_kv_linear(states)
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / 20)
    return round(statistics.median(rounds) * 1e6)


def main(folder: Path, scheme: str) -> None:
    from vllm import LLM, SamplingParams

    target = folder / "context" / "target"
    with card(folder):
        config = json.loads((target / "config.json").read_text())
        sizes = {"layers": LAYERS, "heads": HEADS, "kv_heads": KV_HEADS}
        config, weights = models.dflash(config, **sizes, device="cuda")
        quantized = scheme if scheme in SCHEMES else None
        model = models.save(target.with_name(scheme), config, weights, quantized, EXCLUDED)
        if quantized:
            _, weights = SCHEMES[scheme].quantize(weights)
        weights = {name: weight for name, weight in weights.items() if "q_proj" not in name}
        torch.cuda.empty_cache()
        engine = LLM(
            str(target),
            speculative_config={
                "method": "dflash",
                "model": str(model),
                "num_speculative_tokens": 3,
            },
            **SMALL_LLM,
        )
        outputs = engine.generate(list(PROMPTS), SamplingParams(max_tokens=16, ignore_eos=True))
    runner = engine.llm_engine.model_executor.driver_worker.worker.model_runner
    drafter = (getattr(runner, "speculator", None) or runner.drafter).model.model
    seen = measure(drafter, weights, config, folder)
    generated = sum(len(output.outputs[0].token_ids) for output in outputs)
    print("\nRESULT", json.dumps({"generated": generated, **seen}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
