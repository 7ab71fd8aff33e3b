"""`quantbench choose` on SmolLM2 and one window of text, against a loop in transformers and against llama.cpp."""

import re
import shutil
import subprocess

import pytest
import torch

from quantbench.models.choose.kv_cache import KvRounding
from support.choice_samples import decoder_linears, plain_loop, rows_of, to_int4, to_int8, x_to_int8
from support.gguf_conversion import program, smollm2_folder, smollm2_ggufs
from support.language_samples import PROSE
from support.serving_support import parsed

pytestmark = pytest.mark.slow
WINDOW = 256


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choose")
    (folder / "text.txt").write_text(PROSE[:4000].strip())  # llama.cpp wants two windows, though it scores one
    (folder / "other.txt").write_text(PROSE[8000:9000])
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def gguf_file(home):
    return smollm2_ggufs(home, "Q4_0")["Q4_0"]


@pytest.fixture(scope="module")
def rows(home, gguf_file):
    texts = f"--text={home / 'text.txt'}", f"--calibration={home / 'other.txt'}", f"--tokens={WINDOW}"
    options = "--target=sm80", "--format=int8,int4", "--budget=90%", f"--gguf={gguf_file}"
    return rows_of(parsed("choose", smollm2_folder(), *texts, *options))


def test_perplexities_are_those_of_a_plain_loop_in_transformers(home, rows):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(smollm2_folder(), dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(smollm2_folder())((home / "text.txt").read_text()).input_ids
    windows, weights = torch.tensor([ids[:WINDOW]]), {layer: layer.weight.data for layer in decoder_linears(model)}
    assert rows["bf16"]["cost"]["perplexity"] == pytest.approx(plain_loop(model, windows), rel=1e-4)

    for layer, weight in weights.items():
        layer.weight.data = to_int4(weight, 64 if weight.shape[1] % 128 else 128)
    assert rows["int4"]["cost"]["perplexity"] == pytest.approx(plain_loop(model, windows), rel=1e-4)

    for layer, weight in weights.items():
        layer.weight.data = to_int8(weight)
        layer.register_forward_pre_hook(lambda _, inputs: x_to_int8(inputs[0]))
    # One code of x that rounds the other way changes all that follow it, so the two agree only as two samples do.
    assert rows["int8"]["cost"]["perplexity"] == pytest.approx(plain_loop(model, windows), rel=0.05)


def test_a_gguf_row_has_the_perplexity_that_llama_cpp_finds(home, rows, gguf_file):
    # llama.cpp scores only the last `stride` tokens of a window, and adds half of the stride to the context.
    stride = WINDOW - 1
    context = str(WINDOW - stride // 2)
    window = ["-c", context, "-b", context, "--ppl-stride", str(stride), "--chunks", "1"]
    command = [program("llama-perplexity"), "-m", gguf_file, "-f", home / "text.txt", "-t", "1", "--no-warmup", *window]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (found := re.search(r"\[1\]([\d.]+)", done.stdout + done.stderr)), done.stderr[-2000:]
    row = rows[gguf_file.stem]
    # It also rounds x to 8 bits.
    assert row["cost"]["perplexity"] == pytest.approx(float(found[1]), rel=0.015)
    assert row["cost"]["rise"]["value"] > 0.05  # so the float weights would not pass
    assert 0.95 < row["capacity"]["weights_bytes"] / gguf_file.stat().st_size <= 1


def test_a_q4_0_cache_diverges_as_far_as_in_llama_cpp(home, gguf_file):
    """Without its rotation, it would be over three times as far."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    window = ["-c", str(WINDOW), "-b", str(WINDOW), "--chunks", "3", "-fa", "on", "--no-warmup", "-t", "1"]
    files = ["-m", home / "smollm2-F16.gguf", "-f", home / "text.txt", "--kl-divergence-base", home / "float.kld"]
    for options in ([], ["--kl-divergence", "-ctk", "q4_0", "-ctv", "q4_0"]):
        done = subprocess.run([program("llama-perplexity"), *files, *window, *options], capture_output=True, text=True)
    assert (found := re.search(r"Mean +KLD: +([\d.]+)", done.stdout + done.stderr)), done.stderr[-2000:]

    model = AutoModelForCausalLM.from_pretrained(smollm2_folder(), dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(smollm2_folder())((home / "text.txt").read_text()).input_ids
    windows = torch.tensor(ids[: 3 * WINDOW]).view(3, WINDOW)
    with torch.no_grad():  # it scores the second half of each window
        plain, cached = (
            model(input_ids=windows, past_key_values=cache).logits[:, WINDOW // 2 : -1].log_softmax(-1)
            for cache in (None, KvRounding("q4_0", "llama").new_cache(model.config))
        )
    # The two round other codes after the first layer, so they agree as two samples do.
    assert float((plain.exp() * (plain - cached)).sum(-1).mean()) == pytest.approx(float(found[1]), rel=0.25)
