"""The PTX executor on CUDA C++: a zoo of faults, right kernels that resemble them, and its arithmetic."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from quantbench import cuda_kernel
from quantbench.errors import KernelFault, Unsupported
from quantbench.simulator.gpu import PtxLaunch, SimulatedGpu
from quantbench.simulator.ptx import execute, launch

KERNELS = Path(__file__).parents[1] / "support" / "ptx_kernels"
ONE, WARP = (1, 1, 1), (32, 1, 1)
THREADS = torch.arange(64)


@cache
def ptx_of(file, any_kernel, target="sm90"):
    return cuda_kernel(KERNELS / file, any_kernel).compile(target).ptx


def run(ptx, name, runner=execute):
    given, out = torch.arange(256, dtype=torch.int32), torch.zeros(256, dtype=torch.int32)
    cluster = (2, 1, 1) if name in ("owner_exits", "neighbours") else ONE
    runner(ptx, name, (2, 1, 1), (64, 1, 1), (given, out), 256, cluster)
    return out


ZOO = {
    "past_the_end": "reads 1 element past the end of argument 1 (int32 [256])",
    "before_the_start": "writes 3 elements before the start of argument 2",
    "in_a_call": "reads 1 element past the end of argument 1",
    "misaligned": "at byte 4 of argument 1 (int32 [256]), an address that is not a multiple of",
    "null": "writes 4 bytes through a null pointer",
    "stray_copy": "copies 1 element past the end of argument 1",
    "past_dynamic": "writes 4 bytes past the end of dynamic shared memory (256 bytes)",
    "past_local": "at byte 32 of local memory",
    "past_shared": "writes 4 bytes past the end of tile (252 bytes)",
    "unwritten": "that nothing has written, and argument 2 (int32 [256]) depends on",
    "unwritten_in_a_maximum": "that nothing has written",
    "unwritten_sum": "that nothing has written",
    "read_too_early": "with no barrier in between",
    "lucky_order": "with no barrier in between",
    "overwritten_too_early": "with no barrier in between",
    "no_syncwarp": "with no barrier or __syncwarp in between",
    "two_writers": "and another both write",
    "no_wait": "zoo.cu:8 (called from line 69) has been waited for",
    "race_within_and_between_warps": "with no barrier in between",
    "wmma_too_early": "with no barrier in between",
    "wmma_past_the_end": "past the end of argument 1",
    "wait_but_no_barrier": "with no barrier in between",
    "owner_exits": "a block that has exited",
    "barrier_counts_too_many": "deadlocks",
    "shuffle_in_a_branch": "while thread 16 waits at",
    "lock_never_freed": "deadlocks: it waits in a loop",
    "endless": "is still in this loop",
    "asserts": "fails an assertion",
    "traps": "reaches a trap",
}


@pytest.mark.parametrize("name", ZOO)
def test_a_planted_fault_is_named_with_its_line(name, monkeypatch):
    monkeypatch.setattr(launch, "PATIENCE", 100_000)
    lines = (KERNELS / "zoo.cu").read_text().splitlines()
    marked = next(number for number, line in enumerate(lines, start=1) if line.endswith(f"// {name}"))
    with pytest.raises(KernelFault) as caught:
        run(ptx_of("zoo.cu", "null"), name)
    assert ZOO[name] in str(caught.value)
    assert re.search(rf"(^|called from )\S*zoo.cu:{marked}\b", str(caught.value))


def collatz(n):
    visited = []
    while n > 1:
        visited.append(n % 4)
        n = 3 * n + 1 if n % 2 else n // 2
    return len(visited) + 1000 * visited.count(1)


SOUND = {
    "padding_is_discarded": THREADS * (THREADS < 60),
    "all_write_the_same": [5] * 64,
    "syncwarp_in_both_branches": THREADS ^ 1,
    "histogram": [86, 85, 85, 0],
    "producer_and_consumer": THREADS | 32,
    "exits_before_the_barrier": [*range(49, 9, -1), 0],
    "locks": [128] * 64,
    "neighbours": torch.arange(128) ^ 64,
    "two_stages": 4 * (63 - THREADS) + 64 * 6,
    "cooperative_tiles": (63 - THREADS) | 7,
    "scan": THREADS.view(8, 8).cumsum(1).flatten(),
    "votes": [31_011] * 32 + [63_111] * 32,
    "calls": [collatz(n) for n in range(1, 65)],
    "variables": torch.tensor([2, 3, 5, 7]).repeat(16) + (THREADS // 16) ** 2,
}


@pytest.mark.parametrize("name", SOUND)
def test_a_right_kernel_passes(name):
    expected = torch.as_tensor(SOUND[name]).tolist()
    assert run(ptx_of("sound.cu", "scan"), name)[: len(expected)].tolist() == expected


def test_spoiled_scratch_fails_a_case_only_through_its_output():
    gpu = SimulatedGpu("sm90")

    def call(name="unwritten"):
        return run(ptx_of("zoo.cu", "null"), name, lambda *launch, **options: gpu.launch(PtxLaunch(*launch, **options)))

    assert gpu.call(lambda: call().clone())[:5].tolist() == [-1, -1, -1, -1, 59]
    with pytest.raises(KernelFault, match="nothing has written"):
        gpu.call(call)
    with pytest.raises(KernelFault, match="no barrier"):
        call("lucky_order")


def test_a_view_ends_where_it_does_and_nothing_past_it_is_touched():
    whole = torch.zeros(256, dtype=torch.int32)
    with pytest.raises(KernelFault, match=r"past the end of argument 2 \(int32 \[10\]\)"):
        execute(ptx_of("sound.cu", "scan"), "scan", ONE, WARP, (torch.ones_like(whole), whole[:10]))
    assert not whole[10:].any()


def evaluate(folder, expressions, types, inputs, dtype):
    source = folder / "expressions.cu"
    macros = {"INPUT": types[0], "OUTPUT": types[1], "EXPRESSIONS": ", ".join(f"OUTPUT({e})" for e in expressions)}
    source.write_text("".join(f"#define {n} {v}\n" for n, v in macros.items()) + (KERNELS / "numbers.cu").read_text())
    ptx, out = cuda_kernel(source, "evaluate").compile("sm120").ptx, torch.empty(len(expressions), 1024, dtype=dtype)
    execute(ptx, "evaluate", (8, 1, 1), (128, 1, 1), (*inputs, out))
    return ptx, dict(zip(expressions, out, strict=True))


def test_floats_are_those_of_torch(tmp_path):
    generator = torch.Generator().manual_seed(0)
    a, b, c = torch.randn(3, 1024, generator=generator) * 2.0 ** torch.randint(-26, 18, (3, 1024), generator=generator)
    a[:8] = torch.tensor([0, -0.0, torch.inf, torch.nan, 1e-40, 65520, 1 + 2**-8, 2**-25])
    wide, half, brain = (
        [x.to(dtype).double() for x in (a, b, c)] for dtype in (torch.float64, torch.float16, torch.bfloat16)
    )
    exact = {
        "__half(a)": a.half(),
        "__nv_bfloat16(a)": a.bfloat16(),
        "__nv_fp8_e4m3(a)": a.clamp(-448, 448).to(torch.float8_e4m3fn),
        "__nv_fp8_e5m2(a)": a.clamp(-57344, 57344).to(torch.float8_e5m2),
        "__half(a) * __half(b)": a.half() * b.half(),
        "__hsub2(__floats2half2_rn(c, a), __floats2half2_rn(c, b)).y": (half[0] - half[1]).half(),
        "__hmul2(__floats2bfloat162_rn(a, c), __floats2bfloat162_rn(b, c)).x": (brain[0] * brain[1]).bfloat16(),
        "__hmax(__half(a), __half(b))": torch.fmax(a.half(), b.half()),
        "fmaf(a, b, c)": wide[0] * wide[1] + wide[2],
        "a / b": a / b,
        "sqrtf(a)": wide[0].sqrt(),
        "fmaxf(fmaxf(a, b), c)": torch.fmax(torch.fmax(a, b), c),
        "rintf(a)": a.round(),
        "floorf(a)": a.floor(),
        "copysignf(b, c)": b.copysign(c),
        "__float2int_rz(b)": b.int(),
        "__saturatef(b)": b.clamp(0, 1),
        "__fmul_rd(b, c)": torch.where((b * c).double() > wide[1] * wide[2], (b * c).nextafter(-a[2]), b * c),
    }
    close = {f"{name}f(a)": getattr(torch, name)(wide[0]) for name in ("exp", "log", "sin", "cos", "tanh", "erf")}
    close |= {"exp(double(a))": wide[0].exp(), "powf(fabsf(a), 0.3f)": wide[0].abs() ** float(np.float32(0.3))}
    ptx, found = evaluate(tmp_path, [*exact, *close], ("float", "float"), (a, b, c), torch.float32)
    for name, expected in (exact | close).items():
        limits = {"rtol": 0, "atol": 0} if name in exact else {"rtol": 5e-7, "atol": 1e-44}
        torch.testing.assert_close(found[name], expected.float(), equal_nan=True, msg=name, **limits)

    sums = torch.zeros(1), torch.zeros(2).half(), torch.zeros(2).bfloat16(), torch.zeros(1, dtype=torch.int64)
    execute(ptx, "add_up", (2, 1, 1), WARP, sums)
    assert [each.tolist() for each in sums] == [[32], [32, 32], [64, -128], [31 << 33]]


def test_integers_are_those_of_python(tmp_path):
    def signed_bytes(value):
        return np.array([value], "i4").view("i1").astype(int)

    cases = {
        "a / (b >> 20 | 1)": lambda a, b, c: int(a / (b >> 20 | 1)),
        "unsigned(a) % 1000u": lambda a, b, c: a % 2**32 % 1000,
        "(long long)a * b + c": lambda a, b, c: a * b + c,
        "__mulhi(a, b)": lambda a, b, c: a * b >> 32,
        "__umul64hi(a, b)": lambda a, b, c: (a % 2**64) * (b % 2**64) >> 64,
        "__clz(unsigned(a) >> (b & 31))": lambda a, b, c: 32 - (a % 2**32 >> (b & 31)).bit_length(),
        "__ffs(a)": lambda a, b, c: (a & -a).bit_length(),
        "__brev(a)": lambda a, b, c: int(f"{a % 2**32:032b}"[::-1], 2),
        "short(a >> 7)": lambda a, b, c: ((a >> 7) + 2**15) % 2**16 - 2**15,
        "__funnelshift_l(a, b, c)": lambda a, b, c: ((b << 32 | a % 2**32) << c % 32 >> 32) % 2**32,
        "__dp4a(a, b, 5)": lambda a, b, c: int(signed_bytes(a) @ signed_bytes(b)) + 5,
        "__vsubss4(a, b)": lambda a, b, c: int(
            (signed_bytes(a) - signed_bytes(b)).clip(-128, 127).astype("i1").view("u4")[0]
        ),
    }
    inputs = torch.randint(-(2**31), 2**31, (3, 1024), generator=torch.Generator().manual_seed(0)).int()
    _, found = evaluate(tmp_path, list(cases), ("int", "size_t"), inputs, torch.int64)
    for name, function in cases.items():
        expected = [function(*each) % 2**64 for each in inputs.T.tolist()]
        assert [each % 2**64 for each in found[name].tolist()] == expected, name


def by_hand(instruction, registers):
    """Each lane's 32 registers, after one instruction."""
    moves = [(f"%r{index}", f"[%rd1+{4 * index}]") for index in range(32)]
    ptx = f""".entry k(.param .u64 held) {{ .reg .b32 %r<32>; .reg .b64 %rd<2>;
        ld.param.u64 %rd0, [held]; mad.wide.u32 %rd1, %laneid, 128, %rd0;
        {"".join(f"ld.global.b32 {register}, {place};" for register, place in moves)}
        {instruction};
        {"".join(f"st.global.b32 {place}, {register};" for register, place in moves)} }}"""
    execute(ptx, "k", ONE, WARP, (registers,))
    return registers


@pytest.mark.parametrize(
    "instruction",
    [
        "frobnicate.b32 %r0, %r1",
        "add.novel.f32 %r0, %r1, %r2",
        "add.f32 %r0, %r1, %r2, %r3",
        "max.f32 %r0, %r1, %r2, %r3, %r4",
        "mov.u32 %r0, %smid",
        "tcgen05.fence::before_thread_sync",
        "cp.async.bulk.tensor.3d.global.shared::cta.im2col_no_offs.bulk_group [%rd1, {%r0, %r1, %r2}], [%r3]",
        "wmma.load.a.sync.aligned.row.m8n8k32.s4 {%r0}, [%rd1], 32",
        "mma.sp.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r0,%r1}, {%r2,%r3}, {%r4}, {%r0,%r1}",
    ],
)
def test_what_it_does_not_know_is_a_named_skip(instruction):
    with pytest.raises(Unsupported, match=re.escape(f"does not know `{instruction}`")):
        by_hand(instruction, torch.zeros(32, 32))


@pytest.mark.parametrize("layouts", ["row.col", "col.row"])
def test_volta_multiplies_in_pairs_of_quads(layouts):
    """The places are those of the PTX manual's figures for mma.m8n8k4."""
    a, b = torch.randint(-9, 9, (2, 4, 8, 4), generator=torch.Generator().manual_seed(0)).half()  # [product, m or n, k]
    registers, expected = torch.zeros(32, 32), torch.zeros(32, 8)
    for lane in range(32):
        product, top, within = lane // 4 % 4, lane // 16 * 4, lane % 4
        held = (slice(top, top + 4), within) if layouts == "col.row" else (top + within,)
        registers[lane, 8:12] = torch.cat([a[product][held], b[product][held]]).view(torch.float32)
        for i in range(8):
            expected[lane, i] = a[product, top + (lane & 1) + (i & 2)] @ b[product, (i & 4) + (lane & 2) + (i & 1)]
    sums = "{" + ",".join(f"%r{index}" for index in range(8)) + "}"
    instruction = f"mma.sync.aligned.m8n8k4.{layouts}.f32.f16.f16.f32 {sums}, {{%r8,%r9}}, {{%r10,%r11}}, {sums}"
    assert torch.equal(by_hand(instruction, registers)[:, :8], expected)


def test_volta_keeps_a_row_of_float16_sums_in_each_lane():
    a, b = torch.randint(-9, 9, (2, 4, 8, 4), generator=torch.Generator().manual_seed(0)).half()  # [product, m or n, k]
    products, rows = zip(*((lane // 4 % 4, lane // 16 * 4 + lane % 4) for lane in range(32)), strict=True)
    registers = torch.ones(32, 64, dtype=torch.float16)
    registers[:, 8:12], registers[:, 12:16] = a[products, rows], b[products, rows]
    sums = "{%r0,%r1,%r2,%r3}"
    by_hand(f"mma.sync.aligned.m8n8k4.row.col.f16.f16.f16.f16 {sums}, {{%r4,%r5}}, {{%r6,%r7}}, {sums}", registers)
    assert torch.equal(registers[:, :8], (a @ b.mT + 1)[products, rows])


@pytest.mark.parametrize(
    ("target", "name", "shape", "element", "total", "layouts"),
    [
        ("sm70", "square", (16, 16, 16), torch.float16, torch.float32, "row.col.row"),
        ("sm70", "tall", (32, 8, 16), torch.float16, torch.float16, "col.row.col"),
        ("sm120", "square", (16, 16, 16), torch.float16, torch.float32, "row.col.row"),
        ("sm120", "wide", (8, 32, 16), torch.float16, torch.float32, "row.row.row"),
        ("sm120", "brain", (8, 32, 16), torch.bfloat16, torch.float32, "col.col.row"),
        ("sm120", "bytes", (32, 8, 16), torch.int8, torch.int32, "row.row.col"),
        ("sm120", "tensor_floats", (16, 16, 8), torch.float32, torch.float32, "row.col.row"),
    ],
)
def test_wmma_gives_the_product(target, name, shape, element, total, layouts):
    stored = torch.randint(-7, 8, (3, 48, 48), generator=torch.Generator().manual_seed(0))
    out = torch.zeros(48, 48, dtype=total)
    execute(ptx_of("wmma.cu", "square", target), name, ONE, WARP, (*stored[:2].to(element), stored[2].to(total), out))
    a, b, c = (each.T if layout == "col" else each for each, layout in zip(stored, layouts.split("."), strict=True))
    (m, n, k), expected = shape, torch.zeros(48, 48)
    expected[:m, :n] = 2 * (a[:m, :k] @ b[:k, :n] + c[:m, :n])
    assert torch.equal(out.float(), expected.T if layouts.endswith("col") else expected)


def test_cuda_h_brings_the_fixed_width_integers(tmp_path):
    (source := tmp_path / "sized.cu").write_text(
        "#include <cuda.h>\n__global__ void sized(uint32_t* out) { *out = 7; }"
    )
    binary, out = cuda_kernel(source, "sized").compile("sm80"), torch.zeros(1, dtype=torch.int32)
    execute(binary.ptx, binary.entry, ONE, WARP, (out,))
    assert out.item() == 7
