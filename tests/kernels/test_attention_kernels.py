"""The built-in attention kernels."""

import os
import platform
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from operations.test_attention_operation import CPU, FULL, SLIDING, check, operands_of
from quantbench.errors import InputError, Unsupported
from quantbench.kernels.cpp import FOR_THIS_CPU
from quantbench.kernels.native.attention import PackedCache, attention_core
from quantbench.kernels.torch import attention
from quantbench.kernels.vendors import flashinfer_attention
from quantbench.operations.attention.cache import CACHE_FORMATS, PagedCache
from quantbench.operations.attention.sites import Geometry
from quantbench.runner.devices import torch_threads
from support import attention_zoo as zoo
from support.checking import built_in, check_and_time
from support.samples import TINY_LLAMA, write_json

SANITIZED = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1") if os.environ.get("SANITIZE") else ()
BUILDS = {"this_cpu": FOR_THIS_CPU, "portable": ("-O1",)}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = ("-mavx2", "-mfma", "-mf16c", "-O1")


@pytest.fixture(
    params=[build if build == "this_cpu" else pytest.param(build, marks=pytest.mark.slow) for build in BUILDS]
)
def native(request):
    core = attention_core((*BUILDS[request.param], *SANITIZED))
    return lambda cache: PackedCache(cache, core).attend


@settings(max_examples=25)
@given(
    format_name=st.sampled_from(CACHE_FORMATS),
    group=st.sampled_from([*range(1, 10), 17]),
    kv_heads=st.integers(1, 3),
    head_dim=st.sampled_from([16, 48, 64]),
    window=st.sampled_from([None, 1, 16, 150]),
    context=st.sampled_from([33, 140, 700]),
    threads=st.sampled_from([1, 3]),
)
def test_native_matches_the_reference(native, format_name, group, kv_heads, head_dim, window, context, threads):
    operands = operands_of(format_name, Geometry(group * kv_heads, kv_heads, head_dim, 0.2, window), context)

    def prepare(cache):
        return torch_threads(threads)(native(cache))

    check(prepare, operands)


def test_native_decodes_every_fp8_code_and_block_scale(native):
    """With one token in a request, the output is that token's value."""
    finite = torch.tensor([byte for byte in range(256) if byte & 0x7F != 0x7F] + [0, 0], dtype=torch.uint8)
    one = torch.tensor(1.0)
    fp8 = finite.view(16, 1, 1, 16).repeat(1, 1, 16, 1).view(torch.float8_e4m3fn)
    codes = torch.arange(8, dtype=torch.uint8).mul(0x22).add(0x10).repeat(256, 1, 16, 1)
    scales = finite.view(256, 1, 1, 1).repeat(1, 1, 16, 1).view(torch.float8_e4m3fn)
    for cache in (
        PagedCache("fp8", fp8, fp8, one, one, 1.0, None),
        PagedCache("nvfp4", codes, codes, one, one, 1.0, None, scales, scales),
    ):
        m = len(cache.keys)
        table, lengths = torch.arange(m, dtype=torch.int32)[:, None], torch.ones(m, dtype=torch.int32)
        out = native(cache)(torch.zeros(m, 1, 16, dtype=torch.bfloat16), table, lengths)
        assert torch.equal(out.float(), cache.dequantize()[1][:, :, 0])


@pytest.mark.parametrize(("page", "length"), [(-1, 5), (10**6, 5), (1, 0), (1, 17)])
def test_native_refuses_to_leave_the_cache(page, length):
    call = built_in("native_attention").prepare(operands_of("fp8").copy(CPU, 0), "cpu")
    with pytest.raises(InputError, match="request 0"):
        call(torch.zeros(1, 4, 64).bfloat16(), torch.tensor([[page]]).int(), torch.tensor([length]).int())


def test_native_passes_the_whole_check_on_cold_copies():
    assert check_and_time(built_in("native_attention"), operands_of("nvfp4", SLIDING), 2)[0] < 0.005


@pytest.mark.parametrize("target", ["cpu", "sm90"])  # the second is the GPU's code, on CPU tensors
@pytest.mark.parametrize("geometry", [FULL, SLIDING, replace(FULL, window=1000)])
@pytest.mark.parametrize("format_name", CACHE_FORMATS)
def test_torchs_attention(format_name, geometry, target):
    check(lambda cache: built_in("torch_attention").prepare(cache, target), operands_of(format_name, geometry))


def test_torchs_attention_on_a_gpu_gathers_a_few_requests_at_a_time(monkeypatch):
    sizes, attend = set(), attention.scaled_dot_product_attention

    def watched(q, keys, values, **options):
        sizes.add(keys.numel())
        return attend(q, keys, values, **options)

    monkeypatch.setattr(attention, "_MOST_GATHERED", 2**17)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    check(lambda cache: built_in("torch_attention").prepare(cache, "sm90"), operands_of("fp8"))
    assert 2**16 < max(sizes) <= 2**17


def fake_flashinfer_decode(
    query,
    kv_cache,
    workspace_buffer,
    block_tables,
    seq_lens,
    max_seq_len,
    bmm1_scale,
    bmm2_scale,
    window_left,
    kv_layout,
):
    """What FlashInfer 0.7.8 documents of trtllm_batch_decode_with_kv_cache."""
    assert (kv_layout, bool(workspace_buffer.any()), max_seq_len >= seq_lens.max()) == ("HND", False, True)
    window = None if window_left == -1 else window_left + 1
    cache = PagedCache("dense", *kv_cache, torch.tensor(1.0), torch.tensor(bmm2_scale), bmm1_scale, window)
    return zoo.attention(cache)(query, block_tables, seq_lens)


def test_flashinfer_is_called_as_it_documents(monkeypatch):
    fake = SimpleNamespace(trtllm_batch_decode_with_kv_cache=fake_flashinfer_decode)
    monkeypatch.setitem(sys.modules, "flashinfer.decode", fake)
    monkeypatch.setattr(flashinfer_attention, "_workspace", lambda device: torch.zeros(8, dtype=torch.uint8))
    kernel = built_in("flashinfer_attention")
    for operands in (operands_of("dense"), operands_of("fp8", SLIDING)):
        check(lambda cache: kernel.prepare(cache, "sm120"), operands)
    with pytest.raises(Unsupported, match="rounds q"):
        kernel.prepare(operands_of("fp8").copy(CPU, 0), "sm90")


@pytest.mark.slow
def test_triton_compiles_and_is_right_when_interpreted(command, tmp_path):
    """On a group of 3 with a window, over several splits. A context this short keeps the compiled case small."""
    config = TINY_LLAMA | {"model_type": "mistral", "num_attention_heads": 6, "sliding_window": 200}
    options = f"--model={write_json(tmp_path / 'tiny.json', config)}", "--op=attention", "--batch=2", "--context=400"
    options += "--format=fp8,nvfp4", "-m", "sm120", "-k", "compiles or tiles", f"--failures={tmp_path}"
    outcome = command("-m", "pytest", "bench/test_triton.py", "-p", "no:cacheprovider", *options)
    assert (outcome.code, "4 passed" in outcome.output) == (0, True), outcome.output


KERNEL_FILE = """
import time, torch, quantbench

@quantbench.kernel(op="attention", formats=["fp8"], targets=["cpu"])
def mine(cache):
    keys, values = cache.keys.float() * cache.key_scale, cache.values.float() * cache.value_scale

    def one(q, pages, length):
        k, v = (stored[pages.long()].transpose(0, 1).flatten(1, 2)[:, :length] for stored in (keys, values))
        return ((q.float().unflatten(0, (len(k), -1)) @ k.mT * cache.softmax_scale).softmax(-1) @ v).flatten(0, 1)

    return lambda q, table, lengths: (time.sleep(PAUSE), torch.stack(list(map(one, q, table, lengths))).to(q.dtype))[1]
"""


@pytest.mark.slow
def test_through_ab(command, tmp_path):
    for name, pause in (("fast", "0.001"), ("slow", "0.03")):
        (tmp_path / f"{name}.py").write_text(KERNEL_FILE.replace("PAUSE", pause))
    options = f"--model={write_json(tmp_path / 'tiny.json', TINY_LLAMA)}", "--batch=2", "--context=70", "--hot"
    outcome = command("-m", "quantbench", "ab", tmp_path / "fast.py", tmp_path / "slow.py", *options)
    assert (outcome.code, "1 slower" in outcome.output, "fp8, context 70" in outcome.output) == (1, True, True), (
        outcome.output
    )
