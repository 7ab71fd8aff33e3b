"""Tiny GGUF models with random weights, written straight in llama.cpp's names and shapes."""

import gguf
import numpy as np

from support.gguf_conversion import finish

HIDDEN, WIDTH, HEAD, VOCABULARY, EXPERTS = 128, 256, 32, 258, 4
_SETTINGS = {
    "block_count": 2,
    "context_length": 128,
    "embedding_length": HIDDEN,
    "feed_forward_length": WIDTH,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 10000.0,
}
_ROUTING = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": WIDTH}
_SHARED = {"expert_shared_feed_forward_length": WIDTH}
_WINDOW = {"attention.sliding_window": 128}
_GDN_SETTINGS = {
    "full_attention_interval": 2,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": HEAD,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 6 * HEAD,
}


def _norms(*names, size=HIDDEN):
    return {f"{name}_norm.weight": (size,) for name in names}


def _mlp(suffix="", stacked=()):
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    return {f"ffn_{part}{suffix}.weight": (*stacked, *shape) for part, shape in shapes.items()}


def _biases(weights):
    return {name.replace("weight", "bias"): shape[:-1] for name, shape in weights.items()}


_QKV = {f"attn_{part}.weight": (heads * HEAD, HIDDEN) for part, heads in (("q", 4), ("k", 2), ("v", 2))}
_OUTPUT = {"attn_output.weight": (HIDDEN, 4 * HEAD)}
_ATTENTION = _QKV | _OUTPUT
_HEAD_NORMS = _norms("attn_q", "attn_k", size=HEAD)
_ROUTED = _mlp("_exps", [EXPERTS]) | {"ffn_gate_inp.weight": (EXPERTS, HIDDEN)}
_SHARED_MLP = _mlp("_shexp") | {"ffn_gate_inp_shexp.weight": (HIDDEN,)}
_LLAMA = _ATTENTION | _mlp() | _norms("attn", "ffn")
_GDN = {
    "attn_qkv.weight": (10 * HEAD, HIDDEN),
    "attn_gate.weight": (6 * HEAD, HIDDEN),
    "ssm_conv1d.weight": (10 * HEAD, 4),
    "ssm_alpha.weight": (6, HIDDEN),
    "ssm_beta.weight": (6, HIDDEN),
    "ssm_a": (6,),
    "ssm_dt.bias": (6,),
    "ssm_norm.weight": (HEAD,),
    "ssm_out.weight": (HIDDEN, 6 * HEAD),
}
_GATED_ATTENTION = _ATTENTION | _HEAD_NORMS | {"attn_q.weight": (8 * HEAD, HIDDEN)}


def _hybrid(mlp):
    return [mixer | mlp | _norms("attn", "post_attention") for mixer in (_GDN, _GATED_ATTENTION)]


_PHI3 = {
    "attn_qkv.weight": (8 * HEAD, HIDDEN),
    "ffn_up.weight": (2 * WIDTH, HIDDEN),
    "ffn_down.weight": (HIDDEN, WIDTH),
}
_GPT_OSS = _ATTENTION | _ROUTED | _biases(_ATTENTION | _ROUTED) | {"attn_sinks.weight": (4,)}

# Name -> more settings, and the tensors of each of the two layers. The architecture is the name up to any "/".
MODELS = {
    "llama": ({}, [_LLAMA] * 2),
    "llama/experts": (_ROUTING, [_ATTENTION | _ROUTED | _norms("attn", "ffn")] * 2),
    "granite": ({"logit_scale": 1.0}, [_LLAMA] * 2),
    "smollm3": ({}, [_LLAMA] * 2),
    "mistral3": ({}, [_LLAMA] * 2),
    "qwen2": ({}, [_LLAMA | _biases(_QKV)] * 2),
    "qwen3": ({}, [_LLAMA | _HEAD_NORMS] * 2),
    "qwen2moe": (_ROUTING | _SHARED, [_ATTENTION | _biases(_QKV) | _ROUTED | _SHARED_MLP | _norms("attn", "ffn")] * 2),
    "qwen3moe": (_ROUTING, [_ATTENTION | _HEAD_NORMS | _ROUTED | _norms("attn", "ffn")] * 2),
    "qwen35": (_GDN_SETTINGS, _hybrid(_mlp())),
    "qwen35moe": (_GDN_SETTINGS | _ROUTING | _SHARED, _hybrid(_ROUTED | _SHARED_MLP)),
    "gemma": ({}, [_LLAMA] * 2),
    "gemma2": (_WINDOW, [_LLAMA | _norms("post_attention", "post_ffw")] * 2),
    "gemma3": (
        _WINDOW | {"attention.sliding_window_pattern": 2},
        [_LLAMA | _HEAD_NORMS | _norms("post_attention", "post_ffw")] * 2,
    ),
    "olmo2": (
        {},
        [_ATTENTION | _mlp() | _norms("attn_q", "post_attention", "post_ffw") | _norms("attn_k", size=2 * HEAD)] * 2,
    ),
    "phi3": ({}, [_PHI3 | _OUTPUT | _norms("attn", "ffn")] * 2),
    "gpt-oss": (_ROUTING | _WINDOW, [_GPT_OSS | _norms("attn", "post_attention")] * 2),
}
# Of these only the linear layers are read.
_MLA = {
    "attn_q.weight": (4 * 2 * HEAD, HIDDEN),
    "attn_kv_a_mqa.weight": (64 + HEAD, HIDDEN),
    "attn_k_b.weight": (4, 64, HEAD),
    "attn_v_b.weight": (4, HEAD, 64),
}
_LEADING = _ROUTING | {"leading_dense_block_count": 1, "expert_shared_count": 1}
_MLA_SETTINGS = {
    "attention.head_count_kv": 1,
    "attention.kv_lora_rank": 64,
    "attention.key_length_mla": 2 * HEAD,
    "attention.value_length_mla": HEAD,
    "rope.dimension_count": HEAD,
}
_GEMMA4_SETTINGS = {
    "attention.sliding_window_pattern": [True, False],
    "attention.head_count_kv": [2, 1],
    "attention.key_length": 2 * HEAD,
    "attention.key_length_swa": HEAD,
}
_GLOBAL = {"attn_q.weight": (256, HIDDEN), "attn_k.weight": (64, HIDDEN), "attn_output.weight": (HIDDEN, 256)}
TIMED_MODELS = MODELS | {
    "deepseek2": (_LEADING | _MLA_SETTINGS, [_MLA | _OUTPUT | mlp for mlp in (_mlp(), _ROUTED | _mlp("_shexp"))]),
    "glm4moe": (_LEADING, [_LLAMA, _ATTENTION | _ROUTED | _mlp("_shexp")]),
    "llama4": (_ROUTING | {"interleave_moe_layer_step": 2}, [_LLAMA, _ATTENTION | _ROUTED | _mlp("_shexp")]),
    "gemma4": (_GEMMA4_SETTINGS | _WINDOW, [_LLAMA, _GLOBAL | _mlp()]),
    "minimax-m2": MODELS["qwen3moe"],
    "cohere2": (_WINDOW, [_LLAMA] * 2),
    "qwen2vl": MODELS["qwen2"],
    "qwen3vl": MODELS["qwen3"],
    "qwen3vlmoe": MODELS["qwen3moe"],
    "qwen3next": MODELS["qwen35moe"],
}


def write_model(path, model="llama", types=(), settings=(), more=(), **options):
    """`types` maps a part of a tensor's name to its type, and the first that fits wins. The rest is F32."""
    architecture, (own_settings, layers) = model.partition("/")[0], TIMED_MODELS[model]
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (_SETTINGS | own_settings | dict(settings)).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*gguf.vocab.bytes_to_unicode().values(), "ab", "<|endoftext|>"])
    writer.add_token_merges(["a b"])

    shapes = {"token_embd.weight": (VOCABULARY, HIDDEN)} | _norms("output")
    if not architecture.startswith("gemma"):
        shapes["output.weight"] = (VOCABULARY, HIDDEN)
    shapes |= {f"blk.{number}.{name}": shape for number, layer in enumerate(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in (shapes | dict(more)).items():
        values = random.standard_normal(shape, np.float32) / shape[-1] ** 0.5
        if name.endswith(("norm.weight", "ssm_a", ".scale")):
            values = random.uniform(0.5, 1.5, shape).astype(np.float32) * (-1 if name.endswith("ssm_a") else 1)
        is_matrix = name.endswith(".weight") and len(shape) > 1 and shape[-1] % 32 == 0 and "ffn_gate_inp" not in name
        label = next((label for part, label in dict(types).items() if part in name and is_matrix), "F32")
        kind = gguf.GGMLQuantizationType[label]
        writer.add_tensor(name, _quantized(values.astype(np.float32), kind), raw_dtype=kind)
    finish(writer)
    return path


def _quantized(values, kind):
    if kind.name == "NVFP4":  # which the package only decodes: any codes, under scales up to 1 and ggml's other 0
        random = np.random.default_rng(values.view(np.uint32).flat[0])
        blocks = random.integers(0, 256, (values.size // 64, 36), np.uint8)
        blocks[:, :4] = random.choice([*range(0x39), 0x7F], (len(blocks), 4))
        return blocks.reshape(*values.shape[:-1], -1)
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:  # the package only decodes the K types
        return np.zeros(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
