"""Small models with random weights of a trained model's size, and their exports, in numpy alone.

weights = llama()
base = save(tmp_path / "base", weights)
model = save(tmp_path / "model", smoothed(weights), "int4")
"""

import json

import ml_dtypes
import numpy as np
from checkpoints import Stored, edit_tensors, write_checkpoint

import vmend
from vmend.checkpoint.floats import decode

HIDDEN, INNER, HEAD, VOCABULARY, LAYERS = 256, 384, 64, 1024, 3
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "eos_token_id": 1018,
}
SHAPES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (2 * HEAD, HIDDEN),
    "self_attn.v_proj": (2 * HEAD, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}
_DTYPES = {"BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn, "F16": "f2", "F32": "f4"}
_DTYPES |= {"I32": "i4", "I64": "i8", "U8": "u1"}


def llama(seed=0):
    random = np.random.default_rng(seed)
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, HIDDEN))
    norms = ["model.norm"]
    for layer in layers():
        shapes |= {layer + name: shape for name, shape in SHAPES.items()}
        norms += [layer + name for name in READERS]
    weights = {f"{name}.weight": random.normal(0, 0.04, shape) for name, shape in shapes.items()}
    weights |= {f"{name}.weight": random.uniform(0.5, 1.5, HIDDEN) for name in norms}
    return {name: values(stored("BF16", weight)) for name, weight in weights.items()}


def layers():
    return [f"model.layers.{number}." for number in range(LAYERS)]


def smoothed(weights, offset=0):
    """As AWQ and SmoothQuant rescale. With `offset`, the norms multiply by one plus the weight."""
    new, random = dict(weights), np.random.default_rng(1)

    def scale(name, factors):
        new[f"{name}.weight"] = new[f"{name}.weight"] * factors

    for layer in layers():
        for norm, readers in READERS.items():
            factors = np.exp(random.normal(0.3, 0.6, HIDDEN))
            new[f"{layer}{norm}.weight"] = (
                new[f"{layer}{norm}.weight"] + offset
            ) / factors - offset
            for reader in readers:
                scale(layer + reader, factors)
        factors = np.exp(random.normal(0, 0.6, INNER))
        scale(layer + "mlp.up_proj", 1 / factors[:, None])
        scale(layer + "mlp.down_proj", factors)
        factors = np.exp(random.normal(0, 0.6, (2, HEAD)))
        scale(layer + "self_attn.v_proj", 1 / factors.reshape(-1, 1))
        scale(layer + "self_attn.o_proj", factors.repeat(2, axis=0).ravel())
    return new


def hadamard(size):
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / size**0.5


def rotated(weights, *, heads=False):
    """As QuaRot: fold the norms in, and rotate the residual stream; and each head's values."""
    new = dict(weights)
    turn = hadamard(HIDDEN) * np.random.default_rng(2).choice([-1, 1], (HIDDEN, 1))

    def fold(norm, readers):
        for name in readers:
            new[f"{name}.weight"] = new[f"{name}.weight"] * new[f"{norm}.weight"] @ turn
        new[f"{norm}.weight"] = np.ones(HIDDEN)

    new["model.embed_tokens.weight"] = new["model.embed_tokens.weight"] @ turn
    fold("model.norm", ["lm_head"])
    for layer in layers():
        for norm, readers in READERS.items():
            fold(layer + norm, [layer + reader for reader in readers])
        v, o, down = (
            f"{layer}{n}.weight" for n in ("self_attn.v_proj", "self_attn.o_proj", "mlp.down_proj")
        )
        new[o], new[down] = turn.T @ new[o], turn.T @ new[down]
        if heads:
            new[v] = np.kron(np.eye(2), hadamard(HEAD)).T @ new[v]
            new[o] = new[o] @ np.kron(np.eye(4), hadamard(HEAD))
    return new


def stored(dtype, array):
    array = np.asarray(array)
    return Stored(dtype, array.shape, array.astype(_DTYPES[dtype]).tobytes())


def values(tensor):
    return decode(tensor.dtype, tensor.data).reshape(tensor.shape).astype("f8")


def _nibbles(codes):
    codes = np.ascontiguousarray(codes, "u1")
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _int4(weight):
    groups = weight.reshape(len(weight), -1, 64)
    scale = np.maximum(np.abs(groups).max(axis=2) / 7.5, 1e-4)
    return ((groups / scale[..., None]).round().clip(-8, 7) + 8).reshape(weight.shape), scale


def _fp8(weight):
    scale = np.maximum(np.abs(weight).max(axis=1, keepdims=True) / 448, 1e-6)
    return {"weight": stored("F8_E4M3", weight / scale), "weight_scale": stored("F32", scale)}


def _packed_int4(weight):
    codes, scale = _int4(weight)
    parts = {"weight_packed": stored("I32", _nibbles(codes).view("i4"))}
    return parts | {
        "weight_scale": stored("BF16", scale),
        "weight_shape": stored("I64", weight.shape),
    }


def _nvfp4(weight):
    overall, groups = 8 / 6 / 448, weight.reshape(len(weight), -1, 16)
    scale = stored("F8_E4M3", np.maximum(np.abs(groups).max(axis=2) / 6 / overall, 2**-9))
    scaled = (groups / (values(scale) * overall)[..., None]).reshape(weight.shape)
    codes = scaled.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view("u1")
    parts = {"weight_packed": stored("U8", _nibbles(codes)), "weight_scale": scale}
    return parts | {"weight_global_scale": stored("F32", [1 / overall])}


def _gptq(weight):
    """With the inputs reordered, as by `desc_act`."""
    order = np.random.default_rng(3).permutation(weight.shape[1])
    codes, scale = _int4(weight[:, order])
    back = order.argsort()
    parts = {"qweight": stored("I32", _nibbles(codes[:, back]).view("i4").T)}
    parts["qzeros"] = stored("I32", _nibbles(np.full(scale.T.shape, 7)).view("i4"))
    return parts | {"scales": stored("F16", scale.T), "g_idx": stored("I32", back // 64)}


def _awq(weight):
    codes, scale = _int4(weight)
    codes = codes.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(codes.T.shape)
    zeros = stored("I32", _nibbles(np.full(scale.T.shape, 8)).view("i4"))
    parts = {"qweight": stored("I32", _nibbles(codes).view("i4")), "qzeros": zeros}
    return parts | {"scales": stored("F16", scale.T)}


def _compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}}
    settings = {"quant_method": "compressed-tensors", "format": layout, "ignore": ["lm_head"]}
    return settings | {"config_groups": groups}


_GROUPS = {"bits": 4, "group_size": 64}
FORMATS = {
    "fp8": (_fp8, _compressed("float-quantized", num_bits=8, type="float", strategy="channel")),
    "int4": (
        _packed_int4,
        _compressed("pack-quantized", num_bits=4, type="int", strategy="group", group_size=64),
    ),
    "nvfp4": (
        _nvfp4,
        _compressed(
            "nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16
        ),
    ),
    "gptq": (_gptq, {"quant_method": "gptq", "desc_act": True, "sym": False, **_GROUPS}),
    "awq": (_awq, {"quant_method": "awq", "zero_point": True, **_GROUPS}),
}


def save(folder, weights, scheme=None, config=CONFIG):
    tensors = {}
    for name, weight in weights.items():
        if scheme and name.endswith("_proj.weight"):
            parts = FORMATS[scheme][0](weight)
            tensors |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
        else:
            tensors[name] = stored("BF16", weight)
    settings = {"quantization_config": FORMATS[scheme][1]} if scheme else {}
    return write_checkpoint(folder, config | settings, tensors)


def change(folder, ending, function):
    """Pass the values of each tensor whose name ends so through `function`."""
    with edit_tensors(folder) as tensors:
        names = [name for name in tensors if name.endswith(ending)]
        assert names, ending
        for name in names:
            tensors[name] = stored(tensors[name].dtype, function(values(tensors[name])))
    return folder


def swap_nibbles(folder, ending):
    table = bytes((byte << 4 | byte >> 4) & 255 for byte in range(256))
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith(ending)]:
            tensors[name] = tensors[name]._replace(data=tensors[name].data.translate(table))
    return folder


def check(model, *args, **options):
    return vmend.check(model, args, static=True, gpu="h100", **options)


def found(report):
    """Each finding as "severity code". These models have no tokenizer."""
    return [f"{f.severity} {f.code}" for f in report.findings if f.code != "tokenizer-missing"]


def the_error(report, code):
    assert [error.code for error in report.errors] == [code], [e.message for e in report.errors]
    return report.errors[0]


def text_of(finding):
    return json.dumps(finding.to_dict())
