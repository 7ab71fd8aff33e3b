"""The capacity plan against sums worked out by hand, checkpoints' sizes and engines' logs."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support.fake_server import WIRE
from support.samples import GOLDEN, TINY_LLAMA, llama_weights, write_checkpoint, write_json
from support.serving_support import parsed, printed, refusal

GIB = 2**30
LLAMA_8B = ("--config", "llama-3.1-8b")
BY_HAND = ("--params=8B", "--layers=32", "--kv-heads=8", "--head-dim=128")
SMOLLM2 = ("--params=135M", "--layers=30", "--kv-heads=3", "--head-dim=64")


def rows(*options):
    return {f"{row['weights']}/{row['kv']}": row for row in parsed("plan", *options)["rows"]}


def test_the_usual_rows_count_scales_zero_points_and_float_layers():
    linear = 32 * (2 * 4096 * 4096 + 2 * 1024 * 4096 + 3 * 14336 * 4096)
    channels = 32 * (3 * 4096 + 2 * 1024 + 2 * 14336)
    floats = 2 * (2 * 128256 * 4096 + 65 * 4096)
    expected = {
        "bf16": 2 * 8_030_261_248,
        "fp8": floats + linear + 4 * channels,
        "int4": floats + linear // 2 + linear // 128 * 2.5,
        "mxfp4": floats + linear // 2 + linear // 32,
        "nvfp4": floats + linear // 2 + linear // 16 + 4 * 7 * 32,
    }
    found = rows(*LLAMA_8B)
    assert list(found) == ["bf16/bf16", *(f"{w}/{kv}" for w in list(expected)[1:] for kv in ("bf16", "fp8"))]
    for row in found.values():
        per_token = 2 * 32 * 8 * 128 * {"bf16": 2, "fp8": 1}[row["kv"]]
        tokens = (24 * 0.92 * GIB - expected[row["weights"]]) // per_token
        assert (row["weights_gib"] * GIB, row["kv_bytes_per_token"]) == (expected[row["weights"]], per_token)
        assert (row["tokens"], row["concurrency"]) == (tokens, tokens / 8192)
        assert row["ratio_to_bf16"] == tokens / found["bf16/bf16"]["tokens"]


def test_options_set_the_budget_and_the_rows():
    budget = ("--vram=80", "--util=0.5", "--overhead-gib=2", "--tp=2", "--context-len=1000")
    found = rows(*BY_HAND, *budget, "--weights=F16,int4:g32:sym", "--kv", "nvfp4")
    assert [row["weights_bytes"] for row in found.values()] == [8e9, 4e9 * 4.5 / 8]
    assert found["fp16/nvfp4"]["concurrency"] == (38 * GIB - 8e9) // (2 * 32 * 4 * 128 * 0.5625) / 1000


@pytest.mark.parametrize(
    ("model", "world", "per_token"),
    [
        ("llama-3.1-70b", 4, 81_920),
        ("llama-3.1-70b", 8, 40_960),
        ("llama-3.1-70b", 16, 40_960),
        ("deepseek-v3", 1, 61 * 576 * 2),
        ("deepseek-v3", 8, 61 * 576 * 2),
        ("qwen3.5-27b", 2, 16 * 2 * 2 * 256 * 2),
    ],
)
def test_kv_bytes_on_one_card(model, world, per_token):
    assert rows("--config", model, "--tp", world)["bf16/bf16"]["kv_bytes_per_token"] == per_token


def test_replicated_heads_weigh_on_every_card():
    layer = (2 * 8192 * 8192 + 3 * 28672 * 8192) // 16 + 2 * 128 * 8192
    expected = 2 * (80 * layer + 2 * 128256 * 8192 // 16 + 161 * 8192)
    assert rows("--config=llama-3.1-70b", "--tp=16")["bf16/bf16"]["weights_bytes"] == expected


def test_gdn_state_is_paid_for_each_request_and_not_quantized():
    state = 48 * (10240 * 3 * 2 + 48 * 128 * 128 * 4)
    row = rows("--config=qwen3.5-27b", "--context-len=100")["int4/fp8"]
    assert row["concurrency"] == pytest.approx(row["kv_budget_gib"] * GIB / (state + 100 * 32768), abs=0.01)


@pytest.mark.parametrize(("length", "kept"), [(64, 3 * 64), (1000, 2 * 100 + 1000)])
def test_a_sliding_layer_keeps_only_its_window(tmp_path, length, kept):
    config = write_json(tmp_path / "config.json", TINY_LLAMA | {"model_type": "gemma2", "sliding_window": 100})
    row = rows("--config", config, "--context-len", length)["bf16/bf16"]
    assert row["kv_bytes_per_token"] * length == pytest.approx(kept * 2 * 2 * 64 * 2)


def test_what_does_not_fit_says_so_and_is_no_base_for_a_ratio():
    found = rows(*LLAMA_8B, "--vram=12", "--context-len=32768")
    assert [found[name]["fits"] for name in ("bf16/bf16", "fp8/bf16", "fp8/fp8")] == [False, False, True]
    assert found["bf16/bf16"]["tokens"] == 0
    assert not any(row["ratio_to_bf16"] for row in found.values())
    lines = printed("plan", *LLAMA_8B, "--vram=12", "--context-len=32768").splitlines()
    assert "arithmetic" in lines[0]
    assert [("does not fit" in line, "one request" in line) for line in lines[5:8]] == [(1, 0), (1, 1), (0, 0)]
    assert "not modelled: activations" in lines[-1]


@pytest.mark.parametrize("count", ["9B", "9e9", "9,000,000,000", "9", "9000m"])
def test_params_overrides_the_count(count):
    plan = parsed("plan", *LLAMA_8B, "--params", count)
    assert (plan["params"], plan["rows"][0]["weights_bytes"]) == (9e9, 18e9)


def test_params_makes_up_for_a_config_that_has_only_the_attention(tmp_path):
    config = write_json(tmp_path / "c.json", {"num_hidden_layers": 32, "num_attention_heads": 8, "head_dim": 128})
    assert "give the count with --params" in refusal("plan", "--config", config)
    assert rows("--config", config, "--params=8B") == rows(*BY_HAND)
    assert "quantized rows are too small" in printed("plan", *BY_HAND)


def test_a_layer_that_a_format_cannot_hold_stays_in_float(tmp_path):
    config = write_json(tmp_path / "config.json", TINY_LLAMA | {"intermediate_size": 520})
    found = rows("--config", config, "--weights=bf16,mxfp4", "--kv=bf16")
    quantized = 3 * 256 * (256 + 2 * 128 + 256 + 2 * 520)
    assert found["bf16/bf16"]["weights_bytes"] - found["mxfp4/bf16"]["weights_bytes"] == quantized * (16 - 4.25) / 8
    assert "mxfp4 cannot hold mlp_down (K=520)" in printed("plan", "--config", config)
    assert "may pad or refuse int4 on 4 cards" in printed("plan", "--config=qwen3-30b-a3b", "--tp=4")


@pytest.mark.parametrize("golden", ["awq_gemm", "modelopt_nvfp4", "hf_fp8_block"])
def test_a_checkpoint_gives_its_exact_bytes(tmp_path, golden):
    tower = {"model.visual.blocks.0.weight": torch.zeros(1000)}
    tensors = llama_weights() | load_file(GOLDEN / golden / "model.safetensors") | tower
    found = rows("--config", write_checkpoint(tmp_path, TINY_LLAMA, tensors))
    assert found["stored/bf16"]["weights_bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    alone = rows("--config", tmp_path / "config.json")
    assert found["int4/fp8"]["weights_bytes"] == alone["int4/fp8"]["weights_bytes"] + 4000


def test_a_captured_llamacpp_log():
    log = ("--engine-log", WIRE / "llamacpp_kv_log.txt")
    assert "1,024 tokens in 22.50 MiB of fp16; this arithmetic gives 22.50 MiB" in printed("plan", *SMOLLM2, *log)
    assert "this arithmetic gives 128.00 MiB" in printed("plan", *BY_HAND, *log)


# In each engine's wording, with made-up values.
@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (
            "GPU KV cache size: 1 tokens\r\n\x1b[0mAvailable KV cache memory: 6.00 GiB\r\n"
            "GPU KV cache size: 49,152 tokens, Maximum concurrency for 4,096 tokens per request: 12.00x",
            ("vllm", 6 * GIB, 4096),
        ),
        (
            "GPU + host KV cache size: 49,152 tokens\nMaximum concurrency for 512 tokens per request",
            ("vllm", None, 512),
        ),
        (
            "KV Cache is allocated. dtype: torch.bfloat16, #tokens: 49152, K size: 3.00 GB, V size: 3.00 GB\n"
            "max_total_num_tokens=49152, chunked_prefill_size=8192, context_len=131072, available_gpu_mem=2.00 GB",
            ("sglang", 6 * GIB, 131072),
        ),
        (  # a hybrid model's token line undercounts
            "GPU KV cache size: 13,000 tokens\nMaximum concurrency for 4,096 tokens per request: 12.00x",
            ("vllm", None, 4096),
        ),
        (
            "Available KV cache memory: 4.10 GiB\nGPU KV cache size: 49,152 tokens\n"
            "Extended KV cache to 768 blocks (6.00 GiB).",
            ("vllm", 6 * GIB, None),
        ),
        (  # nothing is taken from an earlier start
            "Available KV cache memory: 1.00 GiB\nGPU KV cache size: 8,192 tokens\n"
            "Maximum concurrency for 512 tokens per request: 16.00x\n"
            "Initializing a V1 LLM engine\nGPU KV cache size: 49,152 tokens\nInitializing a V1 LLM engine",
            ("vllm", None, None),
        ),
        (
            "GPU KV cache size: 8,192 tokens\nKV Cache VA upper bound. dtype: torch.bfloat16, #tokens: 65536, "
            "K size: 4.00 GB, V size: 4.00 GB\nmax_total_num_tokens=65536, context_len=512\nPost-capture KV sizing: "
            "KV cache allocated. dtype: torch.bfloat16, #tokens: 49152, KV size: 6.00 GB, avail mem=1.00 GB",
            ("sglang", 6 * GIB, 512),
        ),
    ],
)
def test_a_log_is_set_beside_the_plan(tmp_path, log, expected):
    (tmp_path / "log").write_text(log)
    options = ("plan", *LLAMA_8B, "--engine-log", tmp_path / "log")
    logged = parsed(*options)["engine_log"]
    assert (logged["engine"], logged["kv_bytes"], logged["context_len"]) == expected
    assert (logged["tokens"], logged["planned_kv_bytes"]["bf16"]) == (49152, 6 * GIB)
    assert printed(*options).splitlines()[5].endswith(f"{58347 / 49152:.2f}x")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "give --config, or else add --params, --layers, --kv-heads, --head-dim"),
        (BY_HAND[:3], "add --head-dim"),
        ((*BY_HAND, "--layers=0"), "--layers cannot be 0"),
        ((*BY_HAND, "--tp=3"), "it has 8 heads"),
        (("--config=llama-9"), "one of deepseek-v3"),
        *(((*LLAMA_8B, f"--params={count}"), "--params cannot be") for count in ("nan", "-8B", "0", "8,5B", "inf", "")),
        *(
            ((*LLAMA_8B, f"{option}={value}"), f"{option} cannot be")
            for option in ("--vram", "--util", "--overhead-gib")
            for value in ("nan", "-1", "inf")
        ),
        ((*LLAMA_8B, "--util=92"), "to 1"),
        ((*LLAMA_8B, "--tp=0"), "--tp cannot be 0"),
        ((*LLAMA_8B, "--context-len=0"), "--context-len cannot be 0"),
        ((*LLAMA_8B, "--tp=3"), "World sizes that work: 1, 2, 4, 8, 16, 32"),
        ((*LLAMA_8B, "--layers=4"), "both give the shape"),
        ((*LLAMA_8B, "--weights=int3"), "unknown weight format"),
        ((*LLAMA_8B, "--weights=int4:g7"), "no variant"),
        ((*LLAMA_8B, "--weights=bf16:g32"), "format 'bf16"),
        ((*LLAMA_8B, "--weights=stored"), "needs headers"),
        *(((*LLAMA_8B, f"--weights={mix}"), "Give the .gguf file") for mix in ("Q4_K_M", "iq2_xxs", "UD-Q4_K_XL")),
        ((*LLAMA_8B, "--engine=trtllm"), "no cache rules"),
        ((*LLAMA_8B, "--batch-tokens=512"), "only under --engine"),
        ((*LLAMA_8B, "--kv=int4"), "unknown KV format"),
        ((*LLAMA_8B, "--engine-log", WIRE / "PROVENANCE.md"), "has no KV line"),
        ((*LLAMA_8B, "--engine-log", WIRE), "cannot read"),
    ],
)
def test_bad_input_gets_one_line(options, message):
    assert message in refusal("plan", *([options] if isinstance(options, str) else options))


def test_an_unknown_family_is_not_guessed(tmp_path):
    config = write_json(tmp_path / "config.json", TINY_LLAMA | {"model_type": "jamba"})
    assert "unknown model_type 'jamba'" in refusal("plan", "--config", config, "--params=8B")


def test_plan_imports_nothing_heavy(command, tmp_path):
    folder = write_checkpoint(tmp_path / "model", TINY_LLAMA, llama_weights())
    outcome = command("-X", "importtime", "-m", "quantbench", "plan", "--config", folder, "--save", tmp_path / "plan")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in outcome.output.splitlines()}
    assert "quantbench" in imported
    assert not imported & {"torch", "pytest", "scipy", "transformers", "httpx", "huggingface_hub", "onnxruntime"}
    assert json.loads((tmp_path / "plan").read_text()) == parsed("plan", "--config", folder)
