"""Run each drafter's real context projection on CPU layers whose weights are out of reach."""

from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace as Bag
from unittest import mock

import torch

LAYERS, HIDDEN, Q, KV, TOKENS = 3, 32, 16, 8, 5


class Projection(torch.nn.Module):
    """Stands for a quantized qkv_proj, whose kernels need a GPU. Only "plain" has `.weight`."""

    def __init__(self, kind):
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod

        super().__init__()
        self.kind, self.hidden_rows = kind, torch.randn(Q + 2 * KV, HIDDEN)
        self.bias = torch.randn(Q + 2 * KV) if kind == "biased" else None
        self.quant_method = object.__new__(UnquantizedLinearMethod if kind == "plain" else object)
        if kind == "plain":
            self.weight = self.hidden_rows

    def forward(self, x):
        if self.kind == "static":
            x = (x / 0.019).clamp(-448, 448).to(torch.float8_e4m3fn).float() * 0.019
        return torch.nn.functional.linear(x, self.hidden_rows, self.bias), None


def drafter(cls, kind):
    norm = torch.nn.Identity()
    norm.weight, norm.variance_epsilon = torch.ones(HIDDEN), 1e-6
    rope = Bag(head_size=KV, cos_sin_cache=torch.zeros(1), is_neox_style=True)
    shared = {"q_size": Q, "kv_size": KV, "head_dim": KV, "num_kv_heads": 1, "rotary_emb": rope}
    shared |= dict.fromkeys(("q_norm", "k_norm", "qk_norm", "pre_qkv_proj_norm", "attn"), norm)
    attentions = [Bag(qkv_proj=Projection(kind), **shared) for _ in range(LAYERS)]
    model = object.__new__(cls)
    torch.nn.Module.__init__(model)
    vars(model).update(
        layers=[Bag(self_attn=attention, input_layernorm=norm) for attention in attentions],
        hidden_norm=norm,
        mask_embedding=torch.zeros(HIDDEN),
        _fused_context_norms=None,
    )
    return model


def qwen3(model, states):
    stored = []
    model._attn_layers = [Bag(kv_cache=None, impl=mock.Mock())] * LAYERS
    model._attn_layers[0].impl.do_kv_cache_update = lambda _, k, v, *__: stored.append((k, v))
    model.precompute_and_store_context_kv(states, torch.arange(TOKENS), torch.arange(TOKENS))
    return torch.stack([torch.cat(pair, -1) for pair in stored])


def laguna(model, states):
    return torch.cat(model._project_context_kv(states, TOKENS, LAYERS, 1, KV), -1)


def muse(model, states):
    return model._project_muse_context_kv(states)


def muse_fc_input(module):
    """The dtype in which an FP8 fc is handed the target's float32 states."""
    fc = Bag(weight=torch.zeros(1, dtype=torch.float8_e4m3fn), params_dtype=torch.bfloat16)
    cls = module.MuseSparkDSparkForCausalLM
    model = object.__new__(cls)
    vars(model)["model"] = Bag(fc=fc)
    with mock.patch.object(cls.__base__, "combine_hidden_states", lambda _, states: states):
        return str(model.combine_hidden_states(torch.zeros(1, HIDDEN)).dtype)


def project(cls, family, kind):
    model, states = drafter(cls, kind), torch.randn(TOKENS, HIDDEN)
    try:
        model._build_fused_kv_buffers()
    except AttributeError as error:
        return model, "AttributeError" if "'weight'" in str(error) else str(error)
    expected = torch.stack([layer.self_attn.qkv_proj(states)[0][:, Q:] for layer in model.layers])
    found = family(model, states).view_as(expected)
    return model, "right" if torch.allclose(found, expected, atol=1e-4) else "wrong"


# With norms and RoPE as identities, what is left is the projection.
@mock.patch("vllm._custom_ops.rms_norm", lambda out, x, *_: out.copy_(x))
@mock.patch("vllm._custom_ops.rotary_embedding", lambda *_: None)
def observe(unpatched, scratch):
    if find_spec("vllm.model_executor.models.laguna_dflash") is None:
        drafters = [(qwen3, "vllm.model_executor.models.qwen3_dflash", "DFlashQwen3Model")]
    else:
        drafters = [
            (laguna, "vllm.model_executor.models.laguna_dflash", "DFlashLagunaModel"),
            (muse, "vllm.models.muse_spark.nvidia.dspark", "MuseSparkDSparkModel"),
        ]
    seen = {}
    for family, module, name in drafters:
        stock, patched = getattr(unpatched(module), name), getattr(import_module(module), name)
        for kind in ("plain", "packed", "static", "biased"):
            model, outcome = project(patched, family, kind)
            each = {"stock": project(stock, family, kind)[1], "patched": outcome}
            if family is qwen3:
                each["route"] = "per-layer" if model._fused_kv_weight is None else "fused"
            seen[f"{family.__name__} {kind}"] = each
        if family is muse:
            seen["muse fc"] = [*map(muse_fc_input, (unpatched(module), import_module(module)))]
    return seen
