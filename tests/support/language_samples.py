"""Tiny random language models, and short texts for them."""

import torch
from typer.testing import CliRunner

from quantbench.cli import app
from support.samples import ROOT

PROSE = (ROOT / "fixtures" / "texts" / "evaluation.txt").read_text()
SMALL = {"tokens": 128, "samples": 4, "sample_tokens": 32}
LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 257,
    "max_position_embeddings": 64,
    "initializer_range": 0.05,
    "tie_word_embeddings": True,
}


def byte_tokenizer(with_start=False):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>"]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if with_start:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def tiny_model(model_type="llama", dtype=torch.bfloat16, **fields):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **LLAMA | fields), dtype=dtype).eval()


def save_tiny(folder, model=None):
    (model or tiny_model()).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def short_texts(folder):
    """The arguments `inputs` and `calibration`."""
    (folder / "unseen.txt").write_text(PROSE[:1000])
    (folder / "seen.txt").write_text(PROSE[2000:3000])
    return {"inputs": folder / "unseen.txt", "calibration": folder / "seen.txt"}


def short_run(folder):
    texts = short_texts(folder)
    return [f"--text={texts['inputs']}", f"--calibration={texts['calibration']}", "--tokens=128", "--samples=4"]


def quantize(*arguments):
    return CliRunner().invoke(app, ["quantize", *map(str, arguments)], catch_exceptions=False)


def refusal(*arguments):
    outcome = quantize(*arguments)
    assert outcome.exit_code == 2, outcome.output
    assert outcome.stdout == ""
    (line,) = (line for line in outcome.stderr.splitlines() if line.startswith("ERROR"))
    return line


def random_batches(count, width=64, seed=0):
    return list(torch.randn(count, 16, width, generator=torch.Generator().manual_seed(seed)))
