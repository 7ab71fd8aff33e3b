"""The PTX executor on Triton's and Gluon's tensor descriptors, wgmma and clusters, launched as a case's are."""

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from quantbench.errors import KernelFault
from quantbench.simulator.gpu import SimulatedGpu
from quantbench.simulator.thin_front import CpuAsGpu, absent_driver
from quantbench.simulator.triton_arguments import triton_launch

M, N, K = 150, 80, 336


@pytest.fixture
def launch(monkeypatch):
    def launch(target, function, grid, *arguments, **options):
        monkeypatch.setattr(triton.runtime.driver, "_active", absent_driver(target))
        compiled = function.run(*arguments, grid=grid, warmup=True, **options)
        with CpuAsGpu(gpu := SimulatedGpu(target)):
            ready = triton_launch(compiled, grid, dict(zip(function.arg_names, arguments, strict=True)))
        gpu.launch(ready)
        assert gpu.first_doubt is None
        return compiled.asm["ptx"]

    return launch


def integers(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-3, 4, shape, generator=generator).to(dtype) for shape in shapes]


@triton.jit
def product(a, b, out, depth, B_BY_ROWS: tl.constexpr, SPECIALIZES: tl.constexpr):
    row, column = tl.program_id(0) * 128, tl.program_id(1) * 64
    total = tl.zeros((128, 64), out.dtype)
    for k in tl.range(0, depth, 64, warp_specialize=SPECIALIZES):
        right = b.load([k, column]) if B_BY_ROWS else b.load([column, k]).T
        total = tl.dot(a.load([row, k]), right, total, out_dtype=out.dtype)
    out.store([row, column], total)


@pytest.mark.parametrize(
    ("target", "dtype", "total", "b_by_rows", "options", "instruction"),
    [
        ("sm80", torch.float16, torch.float32, False, {}, "mma.sync"),
        ("sm90", torch.float16, torch.float16, False, {}, "k16.f16.f16.f16"),
        ("sm90", torch.bfloat16, torch.float32, True, {"num_warps": 8}, "k16.f32.bf16.bf16"),
        ("sm90", torch.float32, torch.float32, False, {}, "k8.f32.tf32.tf32"),
        ("sm90", torch.float8_e4m3fn, torch.float32, False, {}, "k32.f32.e4m3.e4m3"),
        ("sm90", torch.int8, torch.int32, False, {}, "k32.s32.s8.s8"),
        ("sm90", torch.float16, torch.float32, True, {"num_ctas": 2}, "%cluster"),
        ("sm120", torch.float8_e4m3fn, torch.float32, True, {}, "m16n8k32.row.col.f32.e4m3"),
        ("sm120", torch.float16, torch.float32, False, {"specializes": True}, "setmaxnreg"),
    ],
)
def test_descriptors_from_the_host_give_the_product(launch, target, dtype, total, b_by_rows, options, instruction):
    (a, b), out, options = integers(dtype, (M, K), (N, K)), torch.zeros(M, N, dtype=total), dict(options)
    tiles = (a, [128, 64]), (b.T.contiguous() if b_by_rows else b, [64, 64]), (out, [128, 64])
    arguments = (
        *(TensorDescriptor.from_tensor(*tile) for tile in tiles),
        K,
        b_by_rows,
        options.pop("specializes", False),
    )
    ptx = launch(target, product, (2, 2), *arguments, **options)
    assert instruction in ptx
    assert ("cp.async.bulk.tensor" in ptx) == (target != "sm80")
    assert torch.equal(out.double(), a.double() @ b.double().T)


@triton.jit
def accumulate(x, out, rows, columns):
    source = tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [32, 64])
    sums = tl.make_tensor_descriptor(out, [32, columns], [columns, 1], [32, 64])
    sums.atomic_add([0, 64 * tl.program_id(1)], source.load([32 * tl.program_id(0), 64 * tl.program_id(1)]))


@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_descriptors_can_be_made_on_the_device(launch, target):
    (x,), out = integers(torch.bfloat16, (M, N)), torch.zeros(32, N, dtype=torch.bfloat16)
    assert "tensormap.cp_fenceproxy" in launch(target, accumulate, (5, 2), x, out, M, N)
    assert torch.equal(out, torch.nn.functional.pad(x, (0, 0, 0, 160 - M)).view(5, 32, N).sum(0))
    with pytest.raises(KernelFault, match=r"by a tensor map that reaches .* past the end of x"):
        launch(target, accumulate, (5, 2), x[:-1], out, M, N)


@triton.jit
def copy(source, out):
    out.store([0, 0], source.load([0, 0]))


@pytest.mark.skipif(not hasattr(TensorDescriptor, "round_f32_to_tf32"), reason="it came with Triton 3.7")
def test_a_map_rounds_to_tf32_as_triton_does_without_one(launch):
    x = (torch.arange(256, dtype=torch.int32) * 2**11 + 0x3F800000).view(torch.float32).view(8, 32)
    outs = torch.zeros(2, 8, 32)
    for target, out in zip(("sm80", "sm90"), outs, strict=True):
        source = TensorDescriptor.from_tensor(x, [8, 32], round_f32_to_tf32=True)
        launch(target, copy, (1,), source, TensorDescriptor.from_tensor(out, [8, 32]))
    assert torch.equal(*outs)
    assert 0 < (outs[1] - x).abs().max() <= 2**-11


@triton.jit
def decoded_product(x, codes, out, depth):
    """A is computed in registers, and B comes by cp.async."""
    rows, inner = tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, depth, 32):
        left = tl.load(codes + rows[:, None] * depth + k + inner).to(tl.float16) * 2
        total = tl.dot(left, tl.load(x + rows * depth + k + inner[:, None]), total)
    tl.store(out + rows[:, None] * 64 + rows, total)


def test_wgmma_takes_weights_from_registers(launch):
    (x, codes), out = integers(torch.int8, (64, 256), (64, 256)), torch.zeros(64, 64)
    assert "wgmma.mma_async" in launch("sm90", decoded_product, (1,), x.half(), codes, out, 256)
    assert torch.equal(out, 2 * codes.float() @ x.float().T)


@gluon.jit
def producer(a, b, lefts, rights, full, empty, steps):
    for step in range(steps):
        stage = step % 2
        mbarrier.wait(empty.index(stage), (step // 2 + 1) % 2)
        mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes)
        tma.async_copy_global_to_shared(a, [0, 64 * step], full.index(stage), lefts.index(stage))
        tma.async_copy_global_to_shared(b, [64 * step, 0], full.index(stage), rights.index(stage))


@gluon.jit
def consumer(out, lefts, rights, full, empty, steps, PENDING: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = hopper.warpgroup_mma_init(gl.zeros((64, 64), gl.float32, layout))
    for step in range(steps):
        mbarrier.wait(full.index(step % 2), step // 2 % 2)
        total = hopper.warpgroup_mma(lefts.index(step % 2), rights.index(step % 2), total, is_async=True)
        hopper.warpgroup_mma_wait(PENDING, deps=(total,))
        mbarrier.arrive(empty.index((step + 1) % 2), pred=step > 0)
    staged = gl.allocate_shared_memory(out.dtype, [64, 64], out.layout, hopper.warpgroup_mma_wait(0, deps=(total,)))
    hopper.fence_async_shared()
    tma.async_copy_shared_to_global(out, [0, 0], staged)
    tma.store_wait(0)


@gluon.jit
def specialized_product(a, b, out, steps, PENDING: gl.constexpr):
    lefts = gl.allocate_shared_memory(a.dtype, [2, 64, 64], a.layout)
    rights = gl.allocate_shared_memory(b.dtype, [2, 64, 64], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)
    gl.warp_specialize(
        [
            (consumer, (out, lefts, rights, full, empty, steps, PENDING)),
            (producer, (a, b, lefts, rights, full, empty, steps)),
        ],
        [1],
        [24],
    )


def test_a_gluon_pipeline_passes_only_if_it_waits_before_it_releases(launch):
    (a, b), out = integers(torch.float16, (50, K), (K, 56)), torch.zeros(50, 56)
    layouts = gl.NVMMASharedLayout(128, 16), gl.NVMMASharedLayout(32, 16), gl.NVMMASharedLayout(64, 32)
    tiles = [GluonDescriptor.from_tensor(x, [64, 64], layout) for x, layout in zip((a, b, out), layouts, strict=True)]
    launch("sm90", specialized_product, (1,), *tiles, 6, 1)
    assert torch.equal(out, a.float() @ b.float())
    with pytest.raises(KernelFault, match=r"(?s)writes, with no wait or barrier in between.*`wgmma.mma_async"):
        launch("sm90", specialized_product, (1,), *tiles, 6, 2)
