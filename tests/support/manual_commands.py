"""How the manual's commands are run in a test: which are left out, what stands in, and how the rest are shortened."""

import json
import re
import shlex
import shutil
import sys

import numpy as np
from scipy.special import softmax

from quantbench.checkpoints.architectures.decoder import built_in_models
from support import onnx_samples
from support.gguf_samples import write_model
from support.language_samples import save_tiny, short_texts, tiny_model
from support.manual import PAGES
from support.samples import ROOT, TINY_LLAMA, write_json

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

NOT_RUN = {
    r"pip install|-m venv|^source ": "it installs packages, which is a download",
    r"^trtllm": "it needs TensorRT-LLM and a Blackwell GPU",
    r"onnx_examples\.py|models/distilbert": "it needs the real model, which is a download",
    r"^make gpu-check|^CASE=|\$CASE|-m sm120 --benchmark-compare": "it needs a GPU",
    r"^mkfifo|^perf ": "it needs perf, and the right to read the CPU's counters",
    r"^torchrun": "it starts eight ranks; test_ranks.py starts four in this way",
    r"python experiments/": "it measures for minutes, or needs another NVRTC",
}

# (pattern, what is added), in order. The tiny model stands in for a built-in one, and for the default.
_SUITE = r"^(pytest|quantbench (run|ab))\b"
_SHORTENED = [
    (r"^make ", "--dry-run"),  # CI runs these targets itself
    # These take minutes. `make test-targets` compiles and simulates, and the other markers have tests of their own.
    (
        r"^pytest (?!.*--kernel-file=mine_cuda)(?!.*--benchmark-json).*-m '?(sm|gfx|ranks|models -k language)",
        "--collect-only",
    ),
    (r"^pytest .*-m sm.*--benchmark-json", "-k 'test_compiles and triton_int4'"),
    (r"^pytest .*--kernel-file=mine_cuda", "-k 'my_gemv and (test_compiles or M5-)'"),
    (r"^(pytest|quantbench run)", "--in-process --benchmark-max-time=0.001 '--ignore-glob=*_sharding.py'"),
    (r"^(pytest|quantbench run).*--benchmark-compare", "--benchmark-compare-fail=median:60"),  # noise is no failure
    (r"^quantbench ab ", "--seconds=0.1 --least-effect=90%"),
    (r"^quantbench ab v1", "-k my_int4"),
    (_SUITE + r"(?!.*--model)", "--model=tiny.json"),
    (_SUITE + r"(?!.*--batch)", "--batch=1"),
    (_SUITE + r"(?!.*(--shape|--op|my_moe|my_attention))", "--shape=mlp_down"),
    (_SUITE + r"(?!.*(--format|--op|--kernel-file|-k|\.gguf|-nvfp4|-m ))", "--format=int4"),
    (rf"^quantbench (quantize \w+|choose) {SMOL}", "--text=unseen.txt --calibration=seen.txt --tokens=128"),
    (rf"^quantbench quantize \w+ {SMOL}", "--samples=4"),
    (rf"^quantbench choose {SMOL}", "--format=int8,int4"),
    (r"^quantbench latency", "--base-url={server} --input-len=8 --output-len=4 --warmup=0 --iters=1"),
    (r"^quantbench latency.*--max-ttft", "--max-ttft=60000 --max-tpot=60000"),
    (r"^quantbench latency(?!.*--request-rate).*--max-ttft", "--max-concurrency=2"),
    (r"^quantbench latency.*--request-rate.*--max-ttft", "--max-request-rate=8"),
    (r"^quantbench perplexity", "--base-url={server} --tokens=128"),
    (r"--serving-url", "--serving-url={server} --serving-input-len=8 --serving-output-len=4 --serving-iters=1"),
    (r"--python /", f"--python={sys.prefix}"),
]


def is_run(command):
    return not any(re.search(pattern, command) for pattern in NOT_RUN)


def shortened(command, server):
    """`server` is the URL of a fake one. Where an option is given twice, the last counts."""
    for name in built_in_models():
        command = command.replace(f"--model={name}", "--model=tiny.json")
    for pattern, addition in _SHORTENED:
        if re.search(pattern, command):
            command += " " + addition.format(server=server)
    return shlex.split(command)


def is_really_run(command):
    """It is not left out, and does more than list what it would do."""
    return is_run(command) and not {"--collect-only", "--dry-run"} & set(shortened(command, server=""))


def write_readers_files(folder):
    """The files that the pages say to save, and tiny stand-ins for those that a reader is assumed to have."""
    for page in PAGES.values():
        for name, content in page.files.items():
            (folder / name).write_text(content)
    for name in ("old.py", "new.py"):
        shutil.copy(folder / "mine.py", folder / name)

    experts = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    write_json(folder / "tiny.json", TINY_LLAMA | experts | {"mlp_only_layers": [0], "num_attention_heads": 8})
    save_tiny(folder / SMOL, tiny_model(hidden_size=128, num_attention_heads=4, num_key_value_heads=2))
    short_texts(folder)
    write_model(folder / "model-Q4_0.gguf", types={"": "Q4_0"})
    write_model(folder / "model-Q4_K_M.gguf", types={"": "Q5_0"})  # Q4_K needs rows of 256
    saved = {"ab": "format1-compared", "int8": "format2", "bf16": "serving1", "fp8": "serving1", "choice": "choice1"}
    for name, sample in saved.items():
        shutil.copy(ROOT / "fixtures" / "runs" / f"{sample}.json", folder / f"{name}.json")
    run = json.loads((folder / "int8.json").read_text())
    write_json(folder / "A.json", run)
    for record in run["benchmarks"]:
        record["stats"]["data"].reverse()
    write_json(folder / "B.json", run | {"datetime": "2027-01-01T00:00:00+00:00"})
    for label in ("bf16", "fp8"):
        write_json(folder / "lm-eval" / f"{label}.json", {"results": {"gsm8k": {"exact_match,strict-match": 0.78}}})

    for name in ("model.q8.onnx", "whisper/encoder.onnx", "model.onnx"):
        model = onnx_samples.mlp(folder / name, output="logits")
    x = onnx_samples.noise(1, 128)
    np.savez(folder / "inputs.npz", x=x)
    write_json(folder / "inputs.json", [{"inputs": {"x": x.tolist()}}])
    probabilities = softmax(np.ravel(onnx_samples.run(model, x=x)) / 1.5)
    write_json(folder / "vectors.json", [{"inputs": {"x": x.tolist()}, "probabilities": probabilities.tolist()}])
