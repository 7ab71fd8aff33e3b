"""`quantbench choose --export` on tiny models. What it writes is read back by transformers and compressed-tensors."""

import ast
import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

import quantbench
from quantbench.models.choose import export_files
from support.choice_samples import decoder_linears, fake_run, rows_of
from support.language_samples import save_tiny, tiny_model
from support.samples import FAKE_SMALL_CACHE_CPU
from support.serving_support import invoke, parsed, printed, refusal

pytest_plugins = ["support.choice_fixtures"]
pytestmark = pytest.mark.usefixtures("saved_work")

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
ATTENTION = "model.layers.0.self_attn"


def exported(source, out, name, *options):
    """The choice, and the row that was written."""
    choice = parsed("choose", source, f"--format={name}", f"--row={name}", "--no-mixed", f"--export={out}", *options)
    return choice, rows_of(choice)[name]


def in_transformers(out, windows):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]

    def widen(layer, _):  # the library decompresses FP4 to bfloat16, whatever the model's type
        if layer.weight.dtype == torch.bfloat16:
            wide = torch.nn.Parameter(layer.weight.float())
            del layer.weight  # or it would be copied into the old one
            layer.weight = wide

    for layer in decoder_linears(model):
        layer.register_forward_pre_hook(widen)
    return float(model(windows, labels=windows).loss.detach().exp())


def tensors_in(out):
    return {name: tensor for shard in out.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def settings_in(out):
    return json.loads((out / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(("lacks_vnni", "largest"), [(True, 63), (False, 127)])
def test_int8_for_a_cpu_without_vnni_cannot_saturate_a_pair_of_products(
    folder, texts, tmp_path, monkeypatch, lacks_vnni, largest
):
    monkeypatch.setattr("quantbench.models.capacity.starting._lacks_vnni", lambda: lacks_vnni)
    choice, _ = exported(folder, tmp_path / "out", "int8", *texts, "--target=cpu")
    codes = [tensor for tensor in tensors_in(tmp_path / "out").values() if tensor.dtype == torch.int8]
    assert {int(tensor.abs().max()) for tensor in codes} == {largest}
    assert any("7 bits" in note for note in choice["notes"]) == lacks_vnni
    assert any("GPTQ would use all 8 bits" in note for note in choice["export"]["notes"]) == lacks_vnni


# The library scales an int8 x by 127.5 where engines take 127, and has another rule for MXFP4's exponents.
@pytest.mark.parametrize(
    ("name", "target", "x", "tolerance"),
    [
        ("int8", "sm90", "int8/token", 5e-4),
        ("int4:g32", "sm80", None, 1e-4),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("nvfp4", "sm120", "nvfp4", 2e-3),
                ("int8:tensor", "cpu", "int8/token", 5e-4),
                ("fp8", "sm89", "e4m3/token", 2e-4),
                ("fp8", "sm80", None, 2e-5),
                ("fp8:tensor", "sm90", "e4m3/token", 2e-4),
                ("int4:channel:sym", "sm90", None, 1e-4),
                ("mxfp4", "sm90", None, 2e-5),
                ("mxfp4", "sm120", "mxfp4", 1e-2),
                ("nvfp4", "sm90", None, 3e-4),
            ]
        ),
    ],
)
def test_an_export_has_the_perplexity_of_its_row(folder, texts, windows, tmp_path, name, target, x, tolerance):
    out, options = tmp_path / "out", [*texts, f"--target={target}", "--budget=50%"]
    _, row = exported(folder, out, name, *options)
    assert row["activations"] == ([x] if x else [])
    assert in_transformers(out, windows) == pytest.approx(row["cost"]["perplexity"], rel=tolerance)

    again = rows_of(parsed("choose", folder, *options, "--format=bf16", f"--checkpoint={out}"))["out"]
    assert again["cost"]["perplexity"] == pytest.approx(row["cost"]["perplexity"], rel=2e-5)
    assert (again["shares"], again["activations"], again["start"]) == (row["shares"], row["activations"], row["start"])


def test_it_is_in_shards_with_its_tokenizer_and_is_read_by_open_checkpoint_and_plan(
    folder, texts, tmp_path, monkeypatch
):
    monkeypatch.setattr(export_files, "SHARD_BYTES", 40_000)
    source, out = shutil.copytree(folder, tmp_path / "tiny"), tmp_path / "a model"
    (source / "modeling_mine.py").write_text("raise SystemExit")
    choice, row = exported(source, out, "int8", *texts, "--target=sm90", "--tp=2", "--context-len=48")
    shards = sorted(out.glob("*.safetensors"))
    assert len(shards) > 2
    assert all(sum(tensor.nbytes for tensor in load_file(shard).values()) <= 40_000 for shard in shards)
    assert (out / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert not (out / "modeling_mine.py").exists()

    layer = quantbench.open_checkpoint(out).linear(f"{ATTENTION}.q_proj")
    assert (layer.format, layer.activations) == ("int8", "int8/token")
    stored = parsed("plan", f"--config={out}", "--weights=stored", "--kv=bf16", "--target=sm90")["rows"][0]
    assert stored["weights_bytes"] == sum(tensor.nbytes for tensor in tensors_in(out).values())
    assert stored["start"] == row["start"]
    assert shlex.split(choice["export"]["serve"]) == [
        *("vllm", "serve", str(out), "--tensor-parallel-size", "2", "--kv-cache-dtype", "auto"),
        *("--max-model-len", "48", "--gpu-memory-utilization", "0.92"),
    ]


def test_merged_projections_share_their_global_scales_and_x_has_a_calibrated_one(trained, folder, texts, tmp_path):
    """vLLM keeps only the largest scale of q, k and v."""
    exported(folder, tmp_path / "out", "nvfp4", *texts, "--target=sm120")
    tensors, attention = tensors_in(tmp_path / "out"), trained.model.layers[0].self_attn
    largest = max(float(getattr(attention, f"{side}_proj").weight.data.abs().max()) for side in "qkv")
    for side in "qkv":
        assert float(tensors[f"{ATTENTION}.{side}_proj.weight_global_scale"]) == pytest.approx(6 * 448 / largest)
    (scale,) = {float(tensors[f"{ATTENTION}.{side}_proj.input_global_scale"]) for side in "qkv"}
    of_any_token = trained.model.layers[0].input_layernorm(trained.model.embed_tokens.weight.float()).abs().amax(1)
    assert any(scale == pytest.approx(6 * 448 / value, rel=1e-5) for value in of_any_token.tolist())


@pytest.mark.slow
def test_an_fp8_cache_gets_its_scales_and_the_serve_line_names_it(folder, texts, windows, tmp_path):
    out = tmp_path / "out"
    choice, row = exported(folder, out, "int4:g32", *texts, "--target=sm90", "--kv=fp8", "--engine=sglang")
    assert {name for name in tensors_in(out) if name.endswith((".k_scale", ".v_scale"))} == {
        f"model.layers.{number}.self_attn.{side}_scale" for number in range(3) for side in "kv"
    }
    assert in_transformers(out, windows) == pytest.approx(row["cost"]["perplexity"], rel=1e-4)
    assert choice["export"]["serve"] is None  # 64 columns are less than a tile of its Marlin
    choice, _ = exported(folder, out, "fp8", *texts, "--target=sm90", "--kv=fp8", "--engine=sglang")
    assert choice["export"]["serve"].endswith("--tp-size 1 --kv-cache-dtype fp8_e4m3 --context-length 64")
    assert "would refuse 8,192" in choice["export"]["notes"][0]


def test_the_recommended_mixed_row_is_exported_with_a_recipe_for_the_same_layers(folder, texts, windows, tmp_path):
    kernels = [("dense", "plain", None, 10), ("int8", "w8", None, 6), ("mxfp4", "w4", None, 3)]
    run, out = fake_run(tmp_path / "run.json", folder, kernels), tmp_path / "out"
    options = "--runs", run, "--format=int8,mxfp4", "--budget=0.3%", "--save", tmp_path / "choice.json"
    text = printed("choose", folder, *texts, *options, f"--export={out}")
    row = rows_of(json.loads((tmp_path / "choice.json").read_text()))["mxfp4+int8"]
    assert f"mxfp4+int8 is in {out}" in text
    assert in_transformers(out, windows) == pytest.approx(row["cost"]["perplexity"], rel=2e-5)
    names = [name.removesuffix(".weight_packed") for name in tensors_in(out) if name.endswith("_packed")]
    stored = quantbench.open_checkpoint(out)
    assert {name for name in names if stored.linear(name).format == "int8"} == set(row["spared_layers"])

    recipe = (out / "gptq_recipe.py").read_text()
    assert all(line.strip() in text for line in recipe.splitlines())
    (settings,) = (ast.literal_eval(line.value) for line in ast.parse(recipe).body if isinstance(line, ast.Assign))
    for name, group in settings_in(out)["config_groups"].items():
        assert settings["config_groups"][name] | {"format": group["format"]} == group


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "is_stacked"),
    [("qwen3_moe", "int4:g32:sym", False), ("mixtral", "fp8", False), ("qwen3_moe", "int4:g32:sym", True)],
)
def test_each_expert_is_exported_and_the_router_is_not(texts, windows, tmp_path, family, name, is_stacked):
    model, out = tiny_model(family, torch.float32, **EXPERTS), tmp_path / "out"
    source = save_tiny(tmp_path / "float", model)
    if is_stacked:
        model.save_pretrained(source, save_original_format=False)
    _, row = exported(source, out, name, *texts, "--target=sm90")
    again = rows_of(parsed("choose", source, *texts, "--target=sm90", "--format=bf16", f"--checkpoint={out}"))["out"]
    assert again["cost"]["perplexity"] == pytest.approx(row["cost"]["perplexity"], rel=2e-5)
    assert again["shares"] == {name.partition(":")[0]: 1}
    assert [tensor.dtype for key, tensor in tensors_in(out).items() if ".gate." in key] == [torch.float32] * 2
    if name != "fp8":  # transformers leaves the x of experts in float
        assert in_transformers(out, windows) == pytest.approx(row["cost"]["perplexity"], rel=1e-4)


def test_a_v100_gets_the_float_model_and_float16(folder, texts, tmp_path):
    choice = parsed("choose", folder, *texts, "--target=sm70", "--format=int8", f"--export={tmp_path / 'out'}")
    assert (choice["export"]["row"], choice["export"]["recipe"]) == ("fp16", [])
    assert choice["export"]["serve"].endswith("--dtype float16")
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(folder), rtol=0, atol=0)


def test_it_says_where_the_engine_widens_the_weights_and_which_version_starts_them(folder, texts, tmp_path):
    """vLLM 0.32 has no such kernel, and stops."""
    run = fake_run(tmp_path / "run.json", folder, [("fp8", "w8", None, 3)], device=FAKE_SMALL_CACHE_CPU)
    choice, row = exported(folder, tmp_path / "out", "fp8", *texts, "--tokens=64", "--runs", run, "--budget=50%")
    assert "widened to 16 bits" in row["start"]["kernel"]
    assert "older than vLLM 0.36.0" in " ".join(choice["export"]["notes"])


def test_a_kernel_that_takes_x_otherwise_than_the_engine_gives_no_step(folder, texts, tmp_path):
    run = fake_run(tmp_path / "run.json", folder, [("dense", "plain", None, 10), ("int4", "w4a8", "int8/32", 3)])
    choice, row = exported(folder, tmp_path / "out", "int4", *texts, "--tokens=64", "--runs", run)
    assert row["step_seconds"] is None
    assert "some of its layers, with x as its export has it" in " ".join(choice["notes"])


def test_the_serve_line_does_not_multiply_the_context_by_yarns_factor(texts, tmp_path):
    """See _get_and_verify_max_len in vLLM 0.36."""
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    source = save_tiny(tmp_path / "float", tiny_model(rope_parameters=yarn))
    choice, _ = exported(source, tmp_path / "out", "bf16", *texts, "--tokens=64", "--target=sm90")
    assert "--max-model-len 64 " in choice["export"]["serve"]


def test_it_replaces_only_its_own_export_of_that_model_and_only_when_whole(folder, texts, tmp_path, monkeypatch):
    out, options = tmp_path / "home" / "out", [*texts, "--tokens=64", "--target=sm90", "--no-mixed"]
    exported(folder, out, "int8", *options)
    exported(folder, out, "fp8", *options)
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    assert settings_in(out)["format"] == "float-quantized"

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(export_files, "quantization_config", interrupt)
    assert invoke("choose", folder, *options, "--format=int8", f"--export={out}").exit_code == 130
    assert list(out.parent.iterdir()) == [out]
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before

    assert "another model" in refusal(
        "choose", shutil.copytree(folder, tmp_path / "other"), *options, f"--export={out}"
    )
    assert "is within --export" in refusal("choose", folder, *options, f"--export={out}", f"--checkpoint={out}")
    (out / "mine.txt").write_text("mine")
    assert "holds mine.txt" in refusal("choose", folder, *options, f"--export={out}")
    assert "is within --export" in refusal("choose", folder, *options, f"--export={folder}")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--no-accuracy"], "needs weights"),
        (["--engine=llamacpp"], "writes for vLLM and SGLang"),
        (["--row=paro_int4"], "rotations"),
        (["--row=int4", "--format=int8"], "choose from bf16, fp16, int8"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_any_work(folder, tmp_path, options, words):
    assert words in refusal("choose", folder, "--target=sm90", f"--export={tmp_path / 'out'}", *options)
    assert "add --export" in refusal("choose", folder, "--target=sm90", "--row=int8")


def test_a_link_to_itself_is_no_folder_to_export_to(folder, texts, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    options = "--tokens=64", "--target=sm90", "--format=bf16", f"--export={tmp_path / 'loop'}"
    outcome = invoke("choose", folder, *texts, *options)  # from Python 3.13, only the last rename fails
    assert (outcome.exit_code, outcome.stderr.splitlines()[-1][:6]) == (2, "ERROR:")


def test_with_no_recommendation_the_table_is_printed_and_nothing_is_written(folder, texts, tmp_path):
    options = "--tokens=64", "--target=sm90", "--format=int8", "--vram=0.001", f"--export={tmp_path / 'out'}"
    outcome = invoke("choose", folder, *texts, *options)
    assert (outcome.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert "Nothing fits" in outcome.stdout
    assert "no row is recommended: give --row one of bf16, int8" in outcome.stderr
