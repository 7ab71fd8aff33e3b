"""Routed experts: stacked in one tensor, padded for a rank, and how many a step uses."""

import random
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from quantbench import open_checkpoint
from quantbench.checkpoints.architectures.shapes import Routing
from quantbench.checkpoints.model import open_model
from support.families import FAMILIES, MULTIMODAL
from support.samples import write_json


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_experts_are_read_either_way_round(tmp_path, is_transposed):
    # gate_up is square here, so its own shape cannot tell.
    stacked = {"gate_up_proj": torch.randn(4, 256, 256), "down_proj": torch.randn(4, 256, 128)}
    saved = {name: (tensor.mT if is_transposed else tensor).contiguous() for name, tensor in stacked.items()}
    save_file({f"model.layers.0.mlp.experts.{n}": t for n, t in saved.items()}, tmp_path / "model.safetensors")
    write_json(tmp_path / "config.json", MULTIMODAL["qwen3_vl_moe"])
    for name, tensor in stacked.items():
        assert torch.equal(
            open_checkpoint(tmp_path).linear(f"model.layers.0.mlp.experts.2.{name}").dequantize(), tensor[2]
        )


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_fp8_experts_are_read_with_their_block_scales(tmp_path, is_transposed):
    tensors, expected = {}, {}
    for name, n, k in (("gate_up_proj", 256, 256), ("down_proj", 256, 128)):
        codes, scales = torch.randn(4, n, k).to(torch.float8_e4m3fn), torch.rand(4, n // 128, k // 128)
        expected[name] = codes[2].float() * torch.kron(scales[2], torch.ones(128, 128))
        for key, tensor in ((name, codes), (f"{name}_scale_inv", scales)):
            tensors[f"model.layers.0.mlp.experts.{key}"] = (tensor.mT if is_transposed else tensor).contiguous()
    save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    write_json(tmp_path / "config.json", MULTIMODAL["qwen3_vl_moe"] | settings)
    for name, values in expected.items():
        assert torch.equal(
            open_checkpoint(tmp_path).linear(f"model.layers.0.mlp.experts.2.{name}").dequantize(), values
        )
    assert {site.stored.label for site in open_model(str(tmp_path)).sites if site.stored} == {"fp8:block"}


@pytest.mark.parametrize(("world", "width"), [(2, 1440), (4, 736), (8, 384)])
def test_gpt_oss_experts_are_padded_to_whole_blocks_as_in_vllm(tmp_path, world, width):
    fields = FAMILIES["gpt_oss"] | {"model_type": "gpt_oss", "intermediate_size": 2880, "hidden_size": 64}
    fields |= {"num_attention_heads": 8}
    model = open_model(str(write_json(tmp_path / "config.json", fields)))
    gate_up, down = (site for site in model.sites if site.shape.routing)

    def expert(x, rank, ranks):
        first, second = (model.load(site, "mxfp4", rank, ranks)[0] for site in (gate_up, down))
        assert ranks == 1 or (first.out_features, second.in_features) == (2 * width, width)
        return second.reference(torch.mul(*first.reference(x).chunk(2, dim=1)))

    x = torch.randn(2, 64)
    torch.testing.assert_close(sum(expert(x, rank, world) for rank in range(world)), expert(x, 0, 1))


@pytest.mark.parametrize("batch", [1, 8, 64])
def test_the_expert_estimate_agrees_with_simulated_routing(batch):
    rng = random.Random(0)
    steps = [Counter(e for _ in range(batch) for e in rng.sample(range(128), 8)) for _ in range(300)]
    active = sum(map(len, steps)) / len(steps)
    assert Routing(128, 8).active_experts(batch) == pytest.approx(active, rel=0.01)
    assert Routing(128, 8).rows_per_expert(batch) == round(batch * 8 / active)
