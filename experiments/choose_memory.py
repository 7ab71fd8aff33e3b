"""The peak memory of `quantbench choose` on random weights of real shapes, against its limits.

python experiments/choose_memory.py [TRIAL ...]

The models take up to 7 GB of the temporary folder, and are removed. The trial 1.5B takes 8 minutes of one core.
The head is never in memory with a layer, so a model's peak is the larger of theirs.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

SMALL = {"model_type": "qwen2", "hidden_size": 1536, "intermediate_size": 8960, "vocab_size": 151936}
SMALL |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}
LARGE = {"model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408, "vocab_size": 248320}
LARGE |= {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "linear_num_value_heads": 48}
LARGE |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
BOTH_KINDS = ["linear_attention", "full_attention"]
NO_HEAD = {"vocab_size": 256}  # to save time: it takes a fixed number of tokens at once, however many there are


class Trial(NamedTuple):
    fields: dict
    layers: int
    tokens: int
    options: str
    limit_gb: float


TRIALS = {
    "1.5B": Trial(SMALL, 28, 4096, "--format=int8 --no-mixed", 2.5),
    "1.5B-export": Trial(SMALL, 7, 64, "--format=int8 --no-mixed --row=int8 --export=out", 2.5),  # over one shard
    "1.5B-tokens": Trial(SMALL | NO_HEAD, 2, 4096, "--format=nvfp4 --no-mixed --kv=fp8", 2.5),
    "1.5B-mixed": Trial(SMALL, 2, 1024, "--format=int4 --budget=0.001%", 2.5),
    "27B": Trial(LARGE | {"layer_types": BOTH_KINDS}, 2, 64, "--format=int8 --no-mixed", 16),
    "27B-shallow": Trial(LARGE | NO_HEAD | {"layer_types": BOTH_KINDS}, 2, 64, "--format=bf16", 16),
    "27B-deep": Trial(LARGE | NO_HEAD | {"layer_types": BOTH_KINDS * 3}, 6, 64, "--format=bf16", 16),
    "27B-tokens": Trial(LARGE | NO_HEAD | {"layer_types": BOTH_KINDS[:1]}, 1, 4096, "--format=bf16", 16),
}


def write_model(folder: Path, fields: dict) -> None:
    """With a tokenizer of bytes. Each tensor is a shard, and repeats a few random values."""
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    config = AutoConfig.for_model(**fields, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.save_pretrained(folder)
    torch.manual_seed(0)
    for name, empty in model.named_parameters():
        values = (torch.randn(100_003) * 0.02 + name.endswith("norm.weight")).bfloat16()
        tensor = values.repeat(empty.numel() // len(values) + 1)[: empty.numel()].view(empty.shape)
        save_file({name: tensor}, folder / f"{name}.safetensors")
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def measure(trial: Trial, home: Path) -> tuple[float, list[str]]:
    """The peak in GB, and the rows that were measured."""
    # In a process of its own, since a child starts with its parent's peak.
    fields = trial.fields | {"num_hidden_layers": trial.layers}
    writer = multiprocessing.Process(target=write_model, args=(home / "model", fields))
    writer.start()
    writer.join()
    options = "--target=sm100", "--vram=80", f"--tokens={trial.tokens}", "--json", *trial.options.split()
    with subprocess.Popen(
        [sys.executable, "-m", "quantbench", "choose", "model", *options],
        cwd=home,
        env=os.environ | {"QUANTBENCH_CACHE_DIR": str(home / "cache"), "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("quantbench choose failed")
    return usage.ru_maxrss * 1024 / 1e9, [row["name"] for row in json.loads(output)["rows"] if row["cost"]]


if __name__ == "__main__":
    is_over = False
    for name in sys.argv[1:] or TRIALS:
        trial = TRIALS[name]
        with tempfile.TemporaryDirectory() as home:
            peak_gb, rows = measure(trial, Path(home))
        is_over |= peak_gb > trial.limit_gb
        print(
            f"{name}: {trial.layers} layers, {trial.tokens} tokens, rows {', '.join(rows)}: "
            f"peak {peak_gb:.2f} GB, {peak_gb / trial.limit_gb:.0%} of the limit",
            flush=True,
        )
    sys.exit(is_over)
