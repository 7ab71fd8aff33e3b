"""Checkpoints and GGUF files as rows of `quantbench choose`. Every time in a saved run here is made up."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantbench.checkpoints.gguf.weights import decoded_weights
from support.choice_samples import (
    INPUT_SCALE,
    KERNELS,
    fake_run,
    int8_checkpoint,
    perplexity_with,
    rows_of,
    to_int8,
    x_to_int8,
)
from support.gguf_samples import write_model
from support.language_samples import PROSE, byte_tokenizer, save_tiny, tiny_model
from support.samples import GOLDEN, TINY_LLAMA, write_json
from support.serving_support import invoke, parsed, refusal

pytest_plugins = ["support.choice_fixtures"]
pytestmark = pytest.mark.usefixtures("saved_work")


def test_a_checkpoint_is_taken_whole_with_the_scales_that_it_moved_into_its_norms(
    trained, folder, texts, windows, tmp_path
):
    stored = shutil.copytree(folder, tmp_path / "smoothed")
    tensors, model = load_file(stored / "model.safetensors"), copy.deepcopy(trained).float()
    factors = 2.0 ** (torch.arange(64) % 5)
    for number, block in enumerate(model.model.layers):
        block.post_attention_layernorm.weight.data /= factors
        block.mlp.gate_proj.weight.data *= factors
        block.mlp.up_proj.weight.data *= factors
        tensors[f"model.layers.{number}.post_attention_layernorm.weight"] = block.post_attention_layernorm.weight.data
    for name, layer in model.named_modules():
        if "proj" in name:
            scale = layer.weight.data.abs().amax(1, keepdim=True) / 127
            tensors[f"{name}.weight"] = (layer.weight.data / scale).round().to(torch.int8)
            tensors[f"{name}.weight_scale"] = scale
    save_file(tensors, stored / "model.safetensors")
    settings = json.loads((GOLDEN / "ct_int8_w8a8" / "config.json").read_text())["quantization_config"]
    write_json(
        stored / "config.json", json.loads((stored / "config.json").read_text()) | {"quantization_config": settings}
    )

    run = fake_run(tmp_path / "run.json", folder, KERNELS)
    row = rows_of(parsed("choose", folder, *texts, "--runs", run, "--format=bf16", "--checkpoint", stored))["smoothed"]
    assert row["cost"]["perplexity"] == pytest.approx(perplexity_with(model, windows, to_int8, x_to_int8), rel=5e-5)
    assert row["capacity"]["weights_bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    assert (row["kernels"], row["shares"]) == (["w8a8"], {"int8": 1.0})

    assert "already quantized" in refusal("choose", stored)
    del tensors["model.norm.weight"]
    save_file(tensors, stored / "model.safetensors")
    assert "lacks model.norm.weight" in invoke("choose", folder, *texts, "--target=cpu", "--checkpoint", stored).stderr


@pytest.mark.parametrize("device", ["--target=cpu", "--target=sm90", "--runs"])
def test_a_checkpoint_has_the_activations_that_it_declares_on_any_device(
    trained, folder, texts, windows, tmp_path, device
):
    ways = {
        "w8a16": None,
        "static": {"strategy": "tensor"},
        "asym": {"strategy": "token", "dynamic": True, "symmetric": False},
    }
    given = [int8_checkpoint(folder, tmp_path / name, inputs) for name, inputs in ways.items()]
    if is_timed := device == "--runs":
        device += f"={fake_run(tmp_path / 'run.json', folder, [*KERNELS, ('int8', 'w8', None, 8)])}"
    choice = parsed("choose", folder, *texts, device, "--format=bf16", "--no-mixed", *given)
    rows, notes = rows_of(choice), " ".join(choice["notes"])
    static = perplexity_with(
        trained, windows, to_int8, lambda x: (x / INPUT_SCALE).round().clamp(-128, 127) * INPUT_SCALE
    )
    plain = perplexity_with(trained, windows, to_int8)
    assert static > 1.002 * plain
    assert rows["w8a16"]["cost"]["perplexity"] == pytest.approx(plain, rel=2e-5)
    assert rows["static"]["cost"]["perplexity"] == pytest.approx(static, rel=2e-4)
    assert [(rows[name]["activations"], rows[name]["native"]) for name in ("w8a16", "static")] == [
        ([], "no"),
        (["int8/static"], "yes"),
    ]
    assert (rows["asym"]["cost"], rows["asym"]["within_budget"]) == (None, None)
    assert "it declares x as int8/token:asym, which our reference cannot simulate" in notes
    if is_timed:  # w8a8 is the faster kernel, and takes x as none of them declares
        assert (rows["w8a16"]["kernels"], rows["static"]["step_seconds"]) == (["w8"], None)
        assert "with x as it declares" in notes


@pytest.mark.parametrize("label", ["Q8_0", "Q5_0"])
def test_a_gguf_row_has_its_decoded_weights_and_a_step_if_its_type_can_be_timed(texts, tmp_path, label):
    path = write_model(tmp_path / "m.gguf", types={"blk": label})
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = tiny_model(dtype=torch.float32, vocab_size=258, tie_word_embeddings=False, **sizes)
    source = save_tiny(tmp_path / "float", model)
    run = fake_run(tmp_path / "run.json", source if label == "Q5_0" else path, [("int8", "q8", "int8/32", 2)])
    choice = parsed("choose", source, *texts, "--tokens=64", "--format=bf16,int8", "--runs", run, "--gguf", path)
    row = rows_of(choice)["m"]
    assert row["step_seconds"] == (pytest.approx(2e-6 * 8) if label == "Q8_0" else None)

    model.load_state_dict(dict(decoded_weights(path)))
    window = torch.tensor([byte_tokenizer()(PROSE[:200].encode("ascii", "ignore").decode()).input_ids[:64]])
    by_block = (lambda x: x_to_int8(x.reshape(-1, 32)).view_as(x)) if label == "Q8_0" else (lambda x: x)
    assert row["cost"]["perplexity"] == pytest.approx(perplexity_with(model, window, x=by_block), rel=2e-4)
    other = write_model(tmp_path / "other.gguf", settings={"block_count": 3})
    assert "was not made from" in refusal("choose", source, "--target=cpu", "--gguf", other)


def test_a_config_takes_its_side_file_and_a_gguf_with_an_mtp_layer_as_rows(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = write_json(tmp_path / "config.json", TINY_LLAMA | sizes | {"num_hidden_layers": 1, "head_dim": 32})
    write_json(tmp_path / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    path = write_model(tmp_path / "m.gguf", settings={"nextn_predict_layers": 1})
    choice = parsed("choose", config, "--target=sm90", "--format=bf16", "--gguf", path)
    assert set(rows_of(choice)) == {"bf16", "stored", "m"}
