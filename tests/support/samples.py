"""Configs, layers and checkpoints that several test files build on."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from quantbench.formats.encoding import encode_part
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import choose_scheme
from quantbench.results.saved_run import read_run
from quantbench.runner.devices import Device

ROOT = Path(__file__).resolve().parents[2]
GOLDEN = ROOT / "fixtures" / "golden"
DOWN_PROJ = "model.layers.0.mlp.down_proj"

# Its cache is so small that a test layer needs only a few copies.
FAKE_SMALL_CACHE_CPU = Device("cpu", "fake", "small-cache", 2**14, "cpu")

TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 32,
}
TINY_HYBRID = TINY_LLAMA | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
TINY_DEEPSEEK_V4 = TINY_LLAMA | {"model_type": "deepseek_v4", "q_lora_rank": 96, "compress_ratios": [0, 4, 128]}
TINY_DEEPSEEK_V4 |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "o_groups": 2, "o_lora_rank": 32}
MLP_SHAPES = {"mlp.gate_proj": (512, 256), "mlp.up_proj": (512, 256), "mlp.down_proj": (256, 512)}
LLAMA_SHAPES = MLP_SHAPES | {
    "self_attn.q_proj": (256, 256),
    "self_attn.k_proj": (128, 256),
    "self_attn.v_proj": (128, 256),
    "self_attn.o_proj": (256, 256),
}
GDN_SHAPES = MLP_SHAPES | {
    "linear_attn.in_proj_qkv": (512, 256),
    "linear_attn.in_proj_z": (256, 256),
    "linear_attn.out_proj": (256, 256),
}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def read_records(path):
    """As they are stored, once the file has opened."""
    return [record.entry for record in read_run(path).records]


def write_checkpoint(folder, config, tensors):
    write_json(folder / "config.json", config)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def random_weight(n, k, seed=0):
    return 0.02 * torch.randn(n, k, generator=torch.Generator().manual_seed(seed))


def llama_weights():
    names = {f"model.layers.{layer}.{name}": shape for layer in range(3) for name, shape in LLAMA_SHAPES.items()}
    return {
        f"{name}.weight": random_weight(*shape, seed).bfloat16() for seed, (name, shape) in enumerate(names.items())
    }


def hybrid_shapes():
    """Under the names of the real 27B checkpoint."""
    attention = LLAMA_SHAPES | {"self_attn.q_proj": (512, 256)}
    layers = enumerate([GDN_SHAPES] * 3 + [attention])
    return {f"model.language_model.layers.{i}.{name}": shape for i, each in layers for name, shape in each.items()}


def make_layer(request, k, *part_rows):
    """Parts of different sizes, so that one part's scale is wrong for another."""
    scheme = choose_scheme(request, k)
    return Linear(tuple(encode_part(random_weight(n, k, i) * (1 + i), scheme, i) for i, n in enumerate(part_rows)))


def edited_golden(name, folder, config=lambda config: None, tensors=lambda tensors: None):
    """A copy of a golden checkpoint, changed in place by the two functions."""
    shutil.copytree(GOLDEN / name, folder, ignore=shutil.ignore_patterns("expected.*", "quantize_config.json"))
    fields, stored = json.loads((folder / "config.json").read_text()), load_file(GOLDEN / name / "model.safetensors")
    stored = {key: tensor.clone() for key, tensor in stored.items()}
    config(fields)
    tensors(stored)
    return write_checkpoint(folder, fields, stored)


def expected_of(name):
    return load_file(GOLDEN / name / "expected.safetensors")


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
