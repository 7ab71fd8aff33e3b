"""What a quantized KV cache costs in `quantbench choose`."""

import copy

import gguf
import pytest
import torch

from quantbench.models.choose.kv_cache import KvRounding
from support.choice_samples import (
    KERNELS,
    decoder_linears,
    fake_run,
    int8_checkpoint,
    perplexity_with,
    plain_loop,
    rows_of,
    to_int8,
)
from support.language_samples import save_tiny, tiny_model
from support.serving_support import parsed

pytest_plugins = ["support.choice_fixtures"]
pytestmark = pytest.mark.usefixtures("saved_work")

LATENT = {"num_key_value_heads": 2, "kv_lora_rank": 32, "q_lora_rank": 32, "first_k_dense_replace": 2}
LATENT |= {"qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}


def perplexity_with_cache(model, windows, round_keys, round_values):
    """Through an attention function, and so by another way than the product's."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attend(module, query, keys, values, *more, **options):
        return sdpa_attention_forward(module, query, round_keys(keys), round_values(values), *more, **options)

    AttentionInterface.register("rounding", attend)
    model = copy.deepcopy(model).float()
    model.config._attn_implementation = "rounding"
    return plain_loop(model, windows)


def to_fp8(scale):
    return lambda values: (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def test_every_row_has_the_fp8_cache_with_the_scales_of_its_checkpoint(trained, folder, texts, windows, tmp_path):
    scales = {"k": 0.003, "v": 3.0}  # the first clips
    stored = {f"model.layers.{n}.self_attn.{side}_scale": torch.tensor(scales[side]) for n in range(3) for side in "kv"}
    checkpoint = int8_checkpoint(folder, tmp_path / "scaled", None, **stored)
    choice = parsed("choose", folder, *texts, "--target=sm80", "--format=bf16", "--kv=fp8", "--no-mixed", checkpoint)
    rows, rounded = rows_of(choice), copy.deepcopy(trained).float()
    for layer in decoder_linears(rounded):
        layer.weight.data = to_int8(layer.weight.data)
    cached, plain = perplexity_with_cache(trained, windows, to_fp8(1), to_fp8(1)), perplexity_with(trained, windows)
    assert cached != pytest.approx(plain, rel=1e-4)
    assert rows["bf16"]["cost"]["perplexity"] == pytest.approx(cached, rel=2e-5)
    assert rows["bf16"]["cost"]["rise"]["value"] == pytest.approx(cached / plain - 1, abs=2e-5)
    expected = perplexity_with_cache(rounded, windows, *map(to_fp8, scales.values()))
    assert rows["scaled"]["cost"]["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert expected > 1.01 * cached
    assert "The fp8 KV cache alone costs" in choice["recommendation"]["reason"]


@pytest.mark.parametrize("kv", ["q8_0", "q4_0"])
@pytest.mark.parametrize(("width", "side", "rotated"), [(96, "k", 1), (128, "k", 128), (192, "k", 64), (128, "v", 64)])
def test_llamacpps_cache_is_rotated_and_then_rounded_as_its_own_library_does(kv, width, side, rotated):
    states = torch.randn(2, 3, 5, width, generator=torch.Generator().manual_seed(0))
    states[0, 0, 0], states[..., 7] = 0, 9 * states[..., 7]
    rotation = torch.ones(1, 1)
    while len(rotation) < rotated:
        rotation = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), rotation)
    rotation, kind = rotation / rotated**0.5, gguf.GGMLQuantizationType[kv.upper()]
    turned = (states.reshape(-1, rotated) @ rotation).view_as(states)
    stored = torch.from_numpy(gguf.dequantize(gguf.quantize(turned.numpy(), kind), kind))
    expected = (stored.reshape(-1, rotated) @ rotation).view_as(states)
    torch.testing.assert_close(KvRounding(kv, "qwen3").apply(states, 0, side), expected)


def test_an_nvfp4_cache_has_an_fp8_scale_for_each_block_of_16():
    states = torch.zeros(1, 1, 1, 48)
    states[..., [0, 1, 16, 17]] = torch.tensor([6.2, 2.4, -0.75, 0.2])
    assert KvRounding("nvfp4", "llama").apply(states, 0, "k").flatten()[[0, 1, 16, 17, 32]].tolist() == [
        6,
        2,
        -0.75,
        0.1875,
        0,
    ]


def test_the_mixed_row_has_the_cache_too(folder, texts, tmp_path):
    run = fake_run(tmp_path / "run.json", folder, [KERNELS[0], ("int8", "w8", None, 6), ("mxfp4", "w4a4", "mxfp4", 3)])
    rows = rows_of(parsed("choose", folder, *texts, "--runs", run, "--format=int8,mxfp4", "--budget=1%", "--kv=q4_0"))
    assert rows["mxfp4+int8"]["cost"]["kl"]["value"] > rows["bf16"]["cost"]["kl"]["value"] > 0


@pytest.mark.parametrize(
    ("family", "fields", "options", "words"),
    [
        ("llama", {}, ["--kv=q4_0", "--engine=vllm"], "only as llamacpp stores it"),
        ("llama", {"head_dim": 48}, ["--kv=q8_0"], "do not divide this model's heads of 48"),
        ("deepseek_v3", LATENT, ["--kv=fp8"], "latent"),
    ],
)
def test_a_cache_whose_cost_cannot_be_measured_gives_no_recommendation(texts, tmp_path, family, fields, options, words):
    source = save_tiny(tmp_path / "model", tiny_model(family, torch.float32, **fields))
    choice = parsed("choose", source, *texts, "--tokens=64", "--target=sm80", "--format=int8", "--budget=50%", *options)
    assert (choice["recommendation"]["row"], choice["is_kv_in_costs"]) == (None, False)
    assert words in choice["recommendation"]["reason"]
    assert {row["within_budget"] for row in choice["rows"]} == {None}


@pytest.mark.parametrize(("spelling", "name"), [("F16", "fp16"), ("bfloat16", "bf16")])
def test_a_float_cache_is_not_rounded_however_it_is_spelled(folder, texts, spelling, name):
    choice = parsed("choose", folder, *texts, "--tokens=64", "--target=sm80", "--format=bf16", f"--kv={spelling}")
    assert (choice["kv"], choice["is_kv_in_costs"], choice["recommendation"]["row"]) == (name, False, "bf16")
