"""Measuring a layer at a time: against the whole model in transformers, what it holds, and what it takes up again."""

import gc
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantbench.checkpoints.model import open_model
from quantbench.models.choose import head, passes, pipeline
from quantbench.models.choose.layerwise import LayerwiseModel
from quantbench.models.choose.recipes import LinearMethod, problems_of, recipe_of
from quantbench.models.language.layers import linear_from
from quantbench.models.language.sensitivity import estimate_damage
from support.choice_samples import rows_of, to_int4
from support.language_samples import save_tiny, tiny_model
from support.serving_support import invoke, parsed

pytest_plugins = ["support.choice_fixtures"]
pytestmark = pytest.mark.usefixtures("saved_work")

WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
GDN = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
GDN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
INDEXED = EXPERTS | {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32}
INDEXED |= {"v_head_dim": 32, "num_key_value_heads": 2, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
INDEXED |= {"first_k_dense_replace": 1, "index_topk_pattern": "FS", "index_topk": 16, "index_n_heads": 2}
SHARING = WINDOWS | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
SHARING |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 257, "global_head_dim": 32}
FAMILIES = {
    "gemma2": WINDOWS | {"final_logit_softcapping": 0.5},  # with a scaled embedding, and capped logits
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "tie_word_embeddings": False},
    "qwen2": WINDOWS | {"use_sliding_window": True},  # with biases
    "phi3": {"pad_token_id": 200},  # with merged projections
    "qwen3_5_moe_text": GDN | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "glm_moe_dsa": INDEXED | {"index_head_dim": 64},  # a layer hands the next the tokens that it picked
    "gemma4_text": SHARING,  # later layers take the keys and values of earlier ones
}
IN_FLOAT = ("in_proj_a", "in_proj_b", "weights_proj", ".gate.", "expert_gate", "conv1d")


def is_quantized(name, weight):
    return ".layers." in name and weight.ndim > 1 and not any(part in name for part in IN_FLOAT)


@torch.no_grad()
def perplexity(model, windows):
    """Without the last token as an input, which would change how sparse attention breaks its ties."""
    logits = model(windows[:, :-1]).logits
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).exp())


def opened(source, texts):
    model = open_model(str(source))
    text, calibration = (option.partition("=")[2] for option in texts[:2])
    settings = pipeline.AccuracySettings(text, calibration, 256, True)
    variants = pipeline._open_variants(model, problems_of(model, "dense", 1), settings)
    return variants, variants.rounded("int4", recipe_of(list(map(LinearMethod, problems_of(model, "int4:g32", 1)))))


@pytest.mark.parametrize(
    "family", [name if name == "gemma2" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_perplexities_are_those_of_the_whole_model(family, texts, windows, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "PASS_TOKENS", 512)
    monkeypatch.setattr(head, "_LOGITS_AT_ONCE", 100 * 257)
    monkeypatch.setattr("quantbench.formats.weight._CHUNK_WEIGHTS", 50 * 64)
    monkeypatch.setattr(head, "_WEIGHTS_AT_ONCE", 100 * 64)
    model = tiny_model(family, torch.float32, **FAMILIES[family])
    source = save_tiny(tmp_path / "model", model)
    options = "--target=sm80", "--format=int4:g32", "--no-mixed", f"--checkpoint={source}"
    rows = rows_of(parsed("choose", source, *texts, *options))
    expected = {"bf16": perplexity(model, windows), "model": perplexity(model, windows)}
    for name, weight in model.named_parameters():
        weight.data = to_int4(weight.data, 32) if is_quantized(name, weight) else weight.data
    expected["int4:g32"] = perplexity(model, windows)
    assert expected["int4:g32"] != pytest.approx(expected["bf16"], rel=1e-4)
    assert {name: row["cost"]["perplexity"] for name, row in rows.items()} == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("family", ["qwen2", pytest.param("gemma4_text", marks=pytest.mark.slow)])
def test_each_layers_damage_is_that_of_a_backward_pass_through_the_whole_model(family, texts, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_LOGITS_AT_ONCE", 25 * 257)
    model = tiny_model(family, torch.float32, **FAMILIES[family]).requires_grad_(False)
    variants, rounded = opened(save_tiny(tmp_path / "model", model), texts)
    batches = list(variants.study.selection[0].split(1))
    floats = {name: model.get_submodule(name) for name in variants.network.positions}
    layers = {name: linear_from(to_int4(layer.weight, 32), layer.bias) for name, layer in floats.items()}
    expected = estimate_damage(replace(variants.study, model=model, selection=batches), layers)
    assert variants.passes.damage([rounded], batches) == [pytest.approx(expected, rel=1e-3)]


def test_no_two_layers_are_in_memory_together_even_in_a_backward_pass(folder, texts, monkeypatch):
    variants, rounded = opened(folder, texts)
    fill, storages, alive = LayerwiseModel._filled, [], []

    def note(self, path, *arguments):
        alive.append(sum(storage() is not None for storage in storages))
        module = fill(self, path, *arguments)
        if path != "model":
            storages.extend(weakref.ref(p.untyped_storage()) for p in module.parameters() if not p.is_meta)
        return module

    monkeypatch.setattr(LayerwiseModel, "_filled", note)
    gc.disable()  # a cycle would keep a layer until some later collection
    try:
        variants.passes.against_float(rounded, variants.study.evaluation)
        variants.passes.damage([rounded], variants.study.selection)
    finally:
        gc.enable()
    assert len(alive) == 2 * (1 + 3) + 1 + 2 * 3
    assert set(alive) == {0}


class FakeCtrlC:
    """Notes the passes that are run, and interrupts one of them."""

    def __init__(self, monkeypatch):
        self.passes, self.at, run = [], None, LayerwiseModel.hidden_states

        def hidden_states(network, variant, windows, doing, *more):
            if doing == self.at:
                raise KeyboardInterrupt
            self.passes.append(doing)
            return run(network, variant, windows, doing, *more)

        monkeypatch.setattr(LayerwiseModel, "hidden_states", hidden_states)

    def run(self, *arguments, at=None):
        self.passes, self.at = [], at
        outcome = invoke("choose", *arguments, "--no-mixed", "--json")
        assert outcome.exit_code == (130 if at else 0)
        return outcome.stdout


def test_a_run_goes_on_where_it_was_interrupted(folder, texts, saved_work, monkeypatch):
    monkeypatch.setattr(passes, "PASS_TOKENS", 512)
    runner, arguments = FakeCtrlC(monkeypatch), [folder, *texts, "--target=sm80", "--format=int4"]
    whole = runner.run(*arguments)
    shutil.rmtree(saved_work)
    runner.run(*arguments, at="measuring int4, pass 2 of 2")
    assert runner.run(*arguments) == whole
    assert runner.passes == ["measuring int4, pass 2 of 2"]
    assert not list(saved_work.glob("choose/hidden-states/*"))

    for path in saved_work.glob("choose/figures/*"):
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert runner.run(*arguments) == whole
    assert len(runner.passes) == 4


def test_no_work_is_taken_from_another_model_text_or_setting(folder, texts, tmp_path, monkeypatch):
    source, other = (shutil.copytree(folder, tmp_path / name) for name in ("model", "other"))
    runner, text = FakeCtrlC(monkeypatch), shutil.copy(texts[0].partition("=")[2], tmp_path / "text.txt")
    arguments = [
        source,
        *texts,
        f"--text={text}",
        "--tokens=64",
        "--target=sm80",
        "--format=fp8",
        f"--checkpoint={other}",
    ]

    def measured(*more):
        runner.run(*arguments, *more)
        return {doing.split()[1] for doing in runner.passes if doing.startswith(("measuring", "running"))}

    def change_one_weight(path):
        tensors = load_file(path)
        tensors["model.layers.2.mlp.down_proj.weight"][5, 5] += 1
        save_file(tensors, path)

    everything = {"the", "fp8", "other"}  # "the float model"
    assert measured() == everything
    assert measured("--budget=1%", "--vram=8") == set()
    assert measured("--target=sm90") == {"the", "fp8"}  # x is now quantized
    assert measured("--kv=fp8") == everything | {"bf16"}
    change_one_weight(other / "model.safetensors")
    assert measured() == {"the", "other"}
    change_one_weight(source / "model.safetensors")
    assert measured() == everything
    config = source / "config.json"
    config.write_text(config.read_text().replace("1e-06", "1e-02"))
    assert measured() == everything
    text.write_text("A" + text.read_text())
    assert measured() == everything


def test_a_model_that_changes_during_a_run_is_refused(folder, texts, tmp_path, monkeypatch):
    source, run = shutil.copytree(folder, tmp_path / "model"), LayerwiseModel.hidden_states

    def touch_and_run(*arguments):
        (source / "model.safetensors").touch()
        return run(*arguments)

    monkeypatch.setattr(LayerwiseModel, "hidden_states", touch_and_run)
    assert "changed while it was measured" in invoke("choose", source, *texts, "--target=sm80").stderr
