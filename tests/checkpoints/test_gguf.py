"""GGUF files in the suite, against the gguf package's decoder."""

import gguf
import pytest
import torch

from quantbench import InputError, open_checkpoint
from quantbench.checkpoints.gguf.names import CONVERSIONS
from quantbench.checkpoints.gguf.weights import decoded_weights
from quantbench.checkpoints.model import open_model
from quantbench.operations import operation_named
from quantbench.operations.linear.head import head_site, load_head
from quantbench.operations.moe.loading import read_expert
from support.gguf_samples import TIMED_MODELS, write_model
from support.samples import DOWN_PROJ, read_records


def package_decode(path, name):
    tensor = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize(
    ("kind", "label", "bits"),
    [("Q4_0", "int4:g32:sym", 4.5), ("Q8_0", "int8:1x32", 8.5), ("MXFP4", "mxfp4", 4.25), ("BF16", "dense", 16)],
)
def test_a_stored_tensor_decodes_as_the_package_decodes_it(tmp_path, kind, label, bits):
    path = write_model(tmp_path / "m.gguf", "llama/experts", {"": kind})
    checkpoint = open_checkpoint(path)
    layer = checkpoint.linear("model.layers.1.mlp.experts.2.down_proj")
    assert (layer.parts[0].scheme.label, layer.bits_per_weight) == (label, bits)
    assert torch.equal(layer.dequantize(), package_decode(path, "blk.1.ffn_down_exps.weight")[2])
    # Row 1 of a head in ggml is the first of its second half in transformers.
    keys = checkpoint.linear("model.layers.0.self_attn.k_proj").dequantize()
    assert torch.equal(keys[[32, 33, 48]], package_decode(path, "blk.0.attn_k.weight")[[32, 34, 33]])


@pytest.mark.parametrize("scales", [4, 1, 0])
def test_nvfp4_is_the_packages_values_times_its_scale(tmp_path, scales):
    more = {"blk.1.ffn_down_exps.scale": (scales,), "blk.0.attn_k.scale": (1,), "blk.0.attn_k.input_scale": (1,)}
    path = write_model(tmp_path / "m.gguf", "llama/experts", {"blk": "NVFP4"}, more=more if scales else ())
    expected = package_decode(path, "blk.1.ffn_down_exps.weight"), package_decode(path, "blk.0.attn_k.weight")
    if scales:
        expected[0].mul_(package_decode(path, "blk.1.ffn_down_exps.scale").view(-1, 1, 1))
        expected[1].mul_(package_decode(path, "blk.0.attn_k.scale"))
    model = open_model(str(path))
    assert {site.stored.label for site in model.sites} == {"nvfp4"}
    expert = model.checkpoint.linear("model.layers.1.mlp.experts.2.down_proj")
    torch.testing.assert_close(expert.dequantize(), expected[0][2], rtol=3e-7, atol=0)
    keys = model.checkpoint.linear("model.layers.0.self_attn.k_proj").dequantize()
    torch.testing.assert_close(keys[[32, 33, 48]], expected[1][[32, 34, 33]], rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("model", "types", "more", "module", "cause"),
    [
        ("llama", "NVFP4", {"blk.0.ffn_down.scale": (2,)}, "mlp.down_proj", "not one F32 for each matrix"),
        ("llama", "Q4_0", {"blk.0.ffn_down.scale": (1,)}, "mlp.down_proj", "has a second scale"),
        ("qwen35", "NVFP4", {}, "linear_attn.out_proj", "spans two heads"),
    ],
)
def test_scales_and_blocks_that_do_not_fit_are_refused(tmp_path, model, types, more, module, cause):
    with pytest.raises(InputError, match=cause):
        open_checkpoint(write_model(tmp_path / "m.gguf", model, {"blk": types}, more=more)).linear(
            f"model.layers.0.{module}"
        )


@pytest.mark.parametrize(("model", "module"), [("gemma4", "experts.1"), ("deepseek2", "mlp.shared_experts")])
def test_experts_have_their_own_familys_names(tmp_path, model, module):
    more = {"blk.1.ffn_down_exps.weight": (4, 128, 256)}
    checkpoint = open_checkpoint(write_model(tmp_path / "m.gguf", model, {"": "Q8_0"}, more=more))
    assert checkpoint.linear(f"model.layers.1.{module}.down_proj").format == "int8"


@pytest.mark.parametrize("model", ["llama", "phi3", "qwen35"])
def test_the_stored_layers_are_the_decoded_weights(tmp_path, model):
    path = write_model(tmp_path / "m.gguf", model, {"": "Q4_0"})
    opened, decoded = open_model(str(path)), dict(decoded_weights(path))
    for site in opened.sites:
        names = [f"model.layers.{site.layers[0]}.{module}.weight" for module in site.projections]
        assert torch.equal(opened.load(site, "int4", 0, 1)[0].dequantize(), torch.cat([decoded[n] for n in names]))


@pytest.mark.parametrize("architecture", CONVERSIONS)
def test_every_family_has_all_its_layers(tmp_path, architecture):
    assert architecture in TIMED_MODELS
    model = open_model(str(write_model(tmp_path / "m.gguf", architecture, {"": "Q8_0"})))
    # llama.cpp stores MLA's kv_b_proj in two pieces, one of them transposed.
    assert {site.name for site in model.sites if site.is_absent} <= {"mla_kv_b"}
    assert {site.stored.label for site in model.sites if site.stored} == {"int8:1x32"}


def test_gpt_oss_experts_come_with_their_biases(tmp_path):
    path = write_model(tmp_path / "m.gguf", "gpt-oss", {"exps": "MXFP4", "": "Q8_0"})
    model = open_model(str(path))
    expert = read_expert(model, operation_named("moe").sites(model)[0], 3)
    for found, parameter in ((expert.gate_up.dequantize(), "weight"), (expert.gate_up_bias, "bias")):
        halves = [package_decode(path, f"blk.0.ffn_{half}_exps.{parameter}")[3] for half in ("gate", "up")]
        assert torch.equal(found, torch.cat(halves))


@pytest.mark.parametrize(("model", "stored"), [("llama", "output.weight"), ("gemma", "token_embd.weight")])
def test_the_head_is_timed_as_stored(tmp_path, model, stored):
    opened = open_model(str(path := write_model(tmp_path / "m.gguf", model, {"blk": "Q4_0", "": "Q8_0"})))
    head = load_head(opened, head_site(opened), "int8", 1)
    assert torch.equal(head.layer.dequantize(), package_decode(path, stored))


def test_a_float_file_is_quantized_into_any_format(tmp_path):
    model = open_model(str(write_model(tmp_path / "m.gguf", types={"": "F16"})))
    assert model.load(model.sites[0], "nvfp4", 0, 2)[0].format == "nvfp4"


def test_the_suite_times_what_it_can_and_names_the_rest(suite, tmp_path):
    types = {"blk.0.ffn_down": "Q6_K", "attn_v": "Q5_1", "attn": "Q8_0", "ffn_down": "MXFP4", "": "Q4_0"}
    write_model(tmp_path / "tiny-Q4_0.gguf", types=types, split_max_tensors=12)
    saved, part = tmp_path / "run.json", tmp_path / "tiny-Q4_0-00002-of-00002.gguf"
    outcome = suite(
        "--batch=1", "--tp=1", "-k", "nbits or (mxfp4 and decode_matmul)", f"--benchmark-json={saved}", models=[part]
    )
    assert outcome.code == 0, outcome.output
    assert {
        "test_linear[cpu-tiny-Q4_0-tp1-mlp_gate_up-M1-int4-ort_nbits4]",
        "test_linear[cpu-tiny-Q4_0-tp1-mlp_down-M1-mxfp4-torch_decode_matmul]",
        "test_linear[cpu-tiny-Q4_0-tp1-attn_qkv.q.k-M1-int8-ort_nbits8]",
    } <= {record["name"] for record in read_records(saved)}
    text = " ".join(outcome.output.split())
    assert "Q5_1 (v_proj; 4.5% of the weights), Q6_K (down_proj; 9.1% of the weights)" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"types": {"": "Q5_0"}}, "no layer in Q4_0, Q8_0, MXFP4 or NVFP4.*It has Q5_0"),
        ({"settings": {"attention.head_count": 8}}, r"implies \[N, K\] = \[256, 128\]"),
        ({"settings": {"block_count": [1, 2]}}, r"llama.block_count is \[1, 2\]"),
    ],
)
def test_a_file_that_cannot_be_timed_gets_its_cause(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        open_model(str(write_model(tmp_path / "m.gguf", **options)))


def test_other_refusals_name_their_cause(tmp_path):
    path = write_model(tmp_path / "m.gguf", types={"ffn_down": "Q4_K"}, more={"blk.0.novel.weight": (32, 32)})
    with pytest.raises(InputError, match="down_proj is Q4_K"):
        open_checkpoint(path).linear(DOWN_PROJ)
    with pytest.raises(InputError, match=r"blk\.0\.novel\.weight has no known place"):
        decoded_weights(path)
    with pytest.raises(InputError, match="holds GGUF files: name one"):
        open_checkpoint(tmp_path)
    with pytest.raises(InputError, match="'gemma4' is not decoded whole"):
        decoded_weights(write_model(path, "gemma4"))
    with pytest.raises(InputError, match="big-endian"):
        next(decoded_weights(write_model(path, endianess=gguf.GGUFEndian.BIG)))
    path.write_bytes(write_model(path).read_bytes().replace(b"llama", b"mamba"))
    with pytest.raises(InputError, match="architecture 'mamba' are not read"):
        open_checkpoint(path)
