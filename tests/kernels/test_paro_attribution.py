"""Two ParoQuant checkpoints, through the native kernels to the table that compares them."""

import json

import pytest
import torch

from quantbench.formats.elements import pack_nibbles, unpack_nibbles
from quantbench.formats.encoding import encode_part
from quantbench.formats.schemes import choose_scheme
from support.samples import (
    TINY_HYBRID,
    hybrid_shapes,
    random_weight,
    write_checkpoint,
)


def write_paro_checkpoint(folder, format_name, **config):
    """In the layouts of the published checkpoints: AWQ's tensors or Quark's, and a rotation for each projection."""

    def awq_words(nibbles):  # [N, C] -> int32 [C, N/8]
        return pack_nibbles(nibbles.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)).view(torch.int32)

    tensors = {"model.language_model.layers.0.linear_attn.in_proj_a.weight": torch.ones(4, 256)}
    for seed, (name, (n, k)) in enumerate(hybrid_shapes().items()):
        n, k = (config.get("intermediate_size", 512) if "mlp" in name and size == 512 else size for size in (n, k))
        part = encode_part(random_weight(n, k, seed), choose_scheme(format_name, k), seed)
        weight = part.weight
        stored = {key: getattr(part.rotation, key) for key in ("theta", "pairs", "channel_scales")}
        if format_name == "paro_int4":
            stored |= {"qweight": awq_words(unpack_nibbles(weight.codes)), "qzeros": awq_words(weight.zeros)}
            stored["scales"] = weight.scales.T.half()
        else:
            stored |= {"weight": weight.codes, "weight_scale": weight.scales}
        tensors |= {f"{name}.{key}": tensor for key, tensor in stored.items()}
    method = {
        "quant_method": "paroquant" if format_name == "paro_int4" else "paroquant_mxfp4",
        "group_size": 128,
        "krot": 8,
    }
    fields = {"model_type": "qwen3_5", "text_config": TINY_HYBRID | config, "quantization_config": method}
    return write_checkpoint(folder / format_name, fields, tensors)


@pytest.mark.slow
def test_two_checkpoints_fill_the_attribution_table(suite, tmp_path):
    models = [write_paro_checkpoint(tmp_path, name) for name in ("paro_int4", "paro_mxfp4")]
    outcome = suite("--batch=1,8", "--hot", "-k", "native", f"--benchmark-json={tmp_path / 'out.json'}", models=models)
    assert outcome.code == 0, outcome.output
    calls, _, steps = outcome.output.partition("attribution: paro_int4 and paro_mxfp4")[2].partition(
        "ms per decode step"
    )
    rows = {(row[0], int(row[3])): list(map(float, row[4:])) for row in map(str.split, calls.strip().splitlines()[3:])}
    layers = {"gdn_in": 3, "gdn_out": 3, "mlp_gate_up": 4, "mlp_down": 4, "attn_qkv": 1, "attn_out": 1}
    assert list(rows) == [(shape, batch) for shape in layers for batch in (1, 8)]

    records = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    us = {tuple(r["extra_info"][key] for key in ("shape", "M", "kernel")): r["stats"]["median"] * 1e6 for r in records}
    kernels = ["native_paro_int4", *(f"native_paro_mxfp4_{way}" for way in ("two_pass", "fused", "single"))]
    for (shape, batch), row in rows.items():
        times = [us[shape, batch, kernel] for kernel in kernels]
        assert row == pytest.approx([*times, times[3] / times[0]], rel=0.006, abs=0.006)
    step = [sum(count * us[shape, 8, kernel] for shape, count in layers.items()) / 1e3 for kernel in kernels]
    assert list(map(float, steps.splitlines()[3].split())) == pytest.approx([8, *step, step[3] / step[0]], 0.006, 0.006)


def test_two_checkpoints_must_agree_in_k_and_n(suite, tmp_path):
    models = [
        write_paro_checkpoint(tmp_path, "paro_int4"),
        write_paro_checkpoint(tmp_path, "paro_mxfp4", intermediate_size=256),
    ]
    assert (
        "disagree in (K, N) of mlp_gate_up: (256, 1024) in paro_int4 and (256, 512)"
        in suite(models=models).error_line()
    )
