"""What `quantbench choose` finds that a format costs, on tiny models. Every time in a saved run here is made up."""

import copy
import math

import pytest
import torch

from quantbench.models.language.experts import with_separate_experts
from quantbench.models.language.metrics import Mean
from support.choice_samples import (
    CALLS,
    FAKE_CARD,
    KERNELS,
    decoder_linears,
    fake_run,
    perplexity_with,
    plain_loop,
    rows_of,
    to_int4,
    to_int8,
    x_to_int8,
)
from support.language_samples import PROSE, byte_tokenizer, save_tiny, tiny_model
from support.serving_support import parsed

pytest_plugins = ["support.choice_fixtures"]
pytestmark = pytest.mark.usefixtures("saved_work")


def test_perplexities_are_those_of_a_plain_loop_with_x_as_the_timed_kernel_takes_it(
    trained, folder, texts, windows, tmp_path
):
    run = fake_run(tmp_path / "run.json", folder, KERNELS, head=20)
    choice = parsed("choose", folder, *texts, "--runs", run, "--format=int8,int4", "--budget=50%")
    rows = rows_of(choice)
    expected = {
        "bf16": perplexity_with(trained, windows),
        "int8": perplexity_with(trained, windows, to_int8, x_to_int8),
        "int4": perplexity_with(trained, windows, lambda weight: to_int4(weight, weight.shape[1])),
    }
    assert {name: row["cost"]["perplexity"] for name, row in rows.items()} == pytest.approx(expected, rel=2e-5)
    assert expected["int8"] != pytest.approx(perplexity_with(trained, windows, to_int8), rel=6e-5)
    rise = rows["int4"]["cost"]["rise"]
    assert rise["low"] < rise["value"] == pytest.approx(expected["int4"] / expected["bf16"] - 1, rel=0.01)
    assert rows["int4"]["step_seconds"] == pytest.approx((3 * CALLS + 20) * 1e-6)
    assert [(row["name"], row["native"]) for row in choice["rows"]] == [
        ("int4", "no"),
        ("int8", "yes"),
        ("bf16", "yes"),
    ]
    assert choice["recommendation"]["row"] == "int4"
    assert FAKE_CARD.key in choice["recommendation"]["reason"]
    assert "rounded to nearest" in " ".join(choice["notes"])
    assert "no mixed row" in " ".join(choice["notes"])


@pytest.mark.parametrize("batch", [1, 4])
def test_a_scale_for_the_whole_tensor_spans_one_decode_step(trained, folder, texts, windows, tmp_path, batch):
    def by_step(x):
        """The loop has one more position than is scored."""
        steps = x[:, :-1].reshape(-1, batch * x.shape[-1])
        return torch.cat([x_to_int8(steps).view_as(x[:, :-1]), x[:, -1:]], dim=1)

    run = fake_run(tmp_path / "run.json", folder, [("int8", "coarse", "int8/tensor", 1)], batch=batch)
    row = rows_of(parsed("choose", folder, *texts, "--runs", run, "--format=int8", f"--batch={batch}"))["int8"]
    model = copy.deepcopy(trained).float()
    for layer in decoder_linears(model):
        layer.weight.data = to_int8(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, inputs: by_step(inputs[0]))
    with torch.no_grad():
        losses = [model(half, labels=half).loss for half in windows.split(8)]
    assert row["cost"]["perplexity"] == pytest.approx(math.exp(sum(losses) / 2), rel=2e-5)


def test_the_mixed_row_is_within_the_budget_and_is_what_it_says(trained, folder, texts, windows, tmp_path):
    run = fake_run(tmp_path / "run.json", folder, [KERNELS[0], ("int8", "w8", None, 6), ("mxfp4", "w4a4", "mxfp4", 3)])
    choice = parsed("choose", folder, *texts, "--runs", run, "--format=int8,mxfp4", "--budget=1%")
    fast, mixed, safe = (rows_of(choice)[name] for name in ("mxfp4", "mxfp4+int8", "int8"))
    assert (fast["within_budget"], mixed["within_budget"]) == (False, True)
    assert mixed["cost"]["kl"]["value"] < fast["cost"]["kl"]["value"]
    spared = {name.replace("k_proj", "q_proj").replace("v_proj", "q_proj") for name in mixed["spared_layers"]}
    calls = len({name.replace("up_proj", "gate_proj") for name in spared})
    assert 0 < calls < CALLS
    assert mixed["step_seconds"] == pytest.approx((6 * calls + 3 * (CALLS - calls)) * 1e-6)
    shapes = [trained.get_submodule(name).weight.shape for name in mixed["spared_layers"]]
    more = sum(n * k + 4 * n - n * k * 4.25 / 8 for n, k in shapes)
    assert mixed["capacity"]["weights_bytes"] == fast["capacity"]["weights_bytes"] + more
    assert mixed["capacity"]["weights_bytes"] < safe["capacity"]["weights_bytes"]
    assert mixed["native"] == "partly"
    assert choice["recommendation"]["row"] == "mxfp4+int8"


def test_a_slower_kernel_gets_a_row_when_only_its_x_is_within_the_budget(folder, texts, tmp_path):
    kernels = [KERNELS[0], ("int8", "rough", "mxfp4", 1), ("int8", "exact", None, 5)]
    run = fake_run(tmp_path / "run.json", folder, kernels)
    choice = parsed("choose", folder, *texts, "--runs", run, "--format=int8", "--budget=0.2%", "--no-mixed")
    assert [(row["kernels"], row["within_budget"]) for row in choice["rows"]] == [
        (["rough"], False),
        (["exact"], True),
        (["plain"], True),
    ]
    assert choice["recommendation"]["row"] == "int8 (float x)"


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_experts_are_quantized_too(family, texts, tmp_path):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1, "moe_intermediate_size": 128}
    model = tiny_model(family, torch.float32, **sizes)
    ids = torch.arange(40)[None]
    with torch.no_grad():
        torch.testing.assert_close(with_separate_experts(model)(ids).logits, model(ids).logits)
    source = save_tiny(tmp_path / family, model)
    arguments = *texts, "--tokens=64", "--target=sm70", "--format=int4:g32", "--no-mixed", "--checkpoint", source
    rows = rows_of(parsed("choose", source, *arguments))
    window = torch.tensor(byte_tokenizer()(PROSE[:200].encode("ascii", "ignore").decode()).input_ids[:64])
    for name, weight in model.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            rows_last = weight.data.mT if family == "gpt_oss" and weight.ndim == 3 else weight.data
            rows_last.copy_(to_int4(rows_last.contiguous(), 32))
    assert rows["int4:g32"]["cost"]["perplexity"] == pytest.approx(plain_loop(model, [window]), rel=2e-5)
    assert rows[family]["cost"]["kl"]["value"] < 1e-6  # the float checkpoint, read as one from elsewhere


def test_the_interval_holds_the_true_mean_although_tokens_of_a_window_go_together():
    generator = torch.Generator().manual_seed(0)
    texts = torch.randn(400, 16, 1, generator=generator) + torch.randn(400, 16, 32, generator=generator)
    estimates = [Mean.over_windows(text) for text in texts]
    assert 0.92 < sum(mean.low < 0 < mean.high for mean in estimates) / 400 < 0.98
