"""Copies by tensor maps, against slices of the tensor and the PTX manual's tables of swizzles."""

import struct

import pytest
import torch

from quantbench.errors import KernelFault, Unsupported
from quantbench.simulator.ptx.tensor_maps import TiledMap
from support.ptx_by_hand import packed, random_bytes, run_block

U8, U32, S32, F16, F32, BF16, PACKED_4, PADDED_4, PADDED_6 = 0, 2, 3, 6, 7, 9, 13, 14, 15
# The chunk at each place, in each row of 128 bytes, by CUtensorMapSwizzle.
EIGHT_ROWS = ["01234567", "10325476", "23016745", "32107654", "45670123", "54761032", "67452301", "76543210"]
PATTERNS = {swizzle: EIGHT_ROWS[: 2**swizzle] for swizzle in range(4)} | {4: EIGHT_ROWS[::2], 6: EIGHT_ROWS[::4]}


def map_of(tensor, data_type, box, swizzle=0, fill=0, steps=None, dims=None):
    """Axes are in torch's order."""
    strides = [stride * tensor.element_size() for stride in tensor.stride()[:-1]]
    sizes = (list(axes)[::-1] for axes in (dims or tensor.shape, strides, box, steps or [1] * len(box)))
    return TiledMap(data_type, tensor.data_ptr(), *sizes, swizzle=swizzle, oob_fill=fill).encoded()


def box_at(corner):
    return f"[%map, {{{', '.join(map(str, corner[::-1]))}}}]"


def loading(corner, size, offset=0):
    return f"""@%first mbarrier.arrive.expect_tx.shared.b64 _, [%barrier], {size};
        @%first cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes
            [%tile+{offset}], {box_at(corner)}, [%barrier];
        again: mbarrier.try_wait.parity.shared.b64 %p, [%barrier], 0; @!%p bra again;"""


def load(tensor, tensor_map, corner, size, counted=None, offset=0):
    shared = random_bytes(offset + size, seed=1)
    run_block(loading(corner, counted or size, offset), torch.zeros(32, 1), shared, tensor_map, tensor)
    return shared[offset:]


def store(tensor, tensor_map, corner, shared, reduction=""):
    opcode = "cp.reduce.async.bulk" if reduction else "cp.async.bulk"
    body = f"""@%first {opcode}.tensor.{len(corner)}d.global.shared::cta{reduction}.bulk_group
        {box_at(corner)}, [%tile]; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    run_block(body, torch.zeros(32, 1), shared.contiguous().view(torch.uint8).flatten(), tensor_map, tensor)


@pytest.mark.parametrize("rank", range(1, 6))
@pytest.mark.parametrize("corner", [(0, 1, 0, 1, 8), (-1, -1, -1, -1, -8), (2, 3, 1, 4, 16)])
def test_a_box_is_filled_and_clipped_outside_the_tensor(rank, corner):
    corner, box = corner[-rank:], (2, 3, 2, 4, 16)[-rank:]
    stored = random_bytes(*(3, 4, 2, 6, 48)[-rank:]).view(torch.int16)
    tensor, tensor_map = stored[..., :21], map_of(stored[..., :21], F16, box)
    framed = torch.nn.functional.pad(tensor, [8, 16] + [4, 4] * (rank - 1))
    margins = [4] * (rank - 1) + [8]
    window = tuple(slice(m + at, m + at + size) for m, at, size in zip(margins, corner, box, strict=True))
    found = load(stored, tensor_map, corner, framed[window].nbytes)
    assert torch.equal(found.view(torch.int16).view(box), framed[window])
    if min(corner) < 0:  # which only a load may have
        return
    framed[window] += 1
    expected = stored.clone()
    expected[..., :21] = framed[tuple(slice(m, m + size) for m, size in zip(margins, tensor.shape, strict=True))]
    store(stored, tensor_map, corner, framed[window])
    assert torch.equal(stored, expected)


@pytest.mark.parametrize(("data_type", "dtype"), [(F16, torch.float16), (BF16, torch.bfloat16), (F32, torch.float32)])
def test_the_fill_can_be_nan(data_type, dtype):
    tensor = torch.ones(11, dtype=dtype)
    found = load(tensor, map_of(tensor, data_type, [16], fill=1), [0], 16 * dtype.itemsize).view(dtype)
    assert found.nan_to_num(7).tolist() == [1] * 11 + [7] * 5


def test_an_element_stride_skips_rows():
    tensor = random_bytes(20, 16)
    assert torch.equal(load(tensor, map_of(tensor, U8, (8, 16), steps=(3, 1)), (2, 0), 48).view(3, 16), tensor[2:10:3])


@pytest.mark.parametrize("swizzle", [*PATTERNS, 5])
def test_chunks_are_swizzled_by_their_address(swizzle):
    width = {1: 32, 2: 64}.get(swizzle, 128)
    tensor = random_bytes(2048 // width, width)
    tensor_map, pattern = map_of(tensor, U8, tensor.shape, swizzle), PATTERNS[4 if swizzle == 5 else swizzle]
    rows = tensor.view(16, 8, 16)
    for first in (0, 3):
        expected = torch.stack([rows[at, list(map(int, pattern[(first + at) % len(pattern)]))] for at in range(16)])
        if swizzle == 5:
            expected[(first + 1) % 2 :: 2] = expected[(first + 1) % 2 :: 2].roll(8, -1)
        assert torch.equal(load(tensor, tensor_map, (0, 0), 2048, offset=128 * first), expected.flatten())
    back = torch.zeros_like(tensor)
    store(back, map_of(back, U8, back.shape, swizzle), (0, 0), load(tensor, tensor_map, (0, 0), 2048))
    assert torch.equal(back, tensor)


@pytest.mark.parametrize(("data_type", "bits", "kept"), [(PACKED_4, 4, 16), (PADDED_4, 4, 8), (PADDED_6, 6, 12)])
def test_packed_elements_are_padded_and_the_barrier_counts_no_padding(data_type, bits, kept):
    tensor = packed(random_bytes(3, 256) % 2**bits, bits)
    expected = tensor[1:, 16 * bits :].reshape(-1, kept)
    found = load(tensor, map_of(tensor, data_type, (2, 128), dims=(3, 256)), (1, 128), 16 * len(expected), 32 * bits)
    assert torch.equal(found.view(-1, 16)[:, :kept], expected)


def test_six_bits_of_each_byte_are_stored():
    shared, tensor = random_bytes(2, 128), torch.zeros(2, 96, dtype=torch.uint8)
    store(tensor, map_of(tensor, PADDED_6, (2, 128), dims=(2, 128)), (0, 0), shared)
    assert torch.equal(tensor, packed(shared % 64, 6))


@pytest.mark.parametrize(
    ("name", "data_type", "dtype", "function"),
    [
        ("add", F32, torch.float32, torch.add),
        ("add", BF16, torch.bfloat16, torch.add),
        ("max", F16, torch.float16, torch.maximum),
        ("min", S32, torch.int32, torch.minimum),
        ("and", U32, torch.int32, torch.bitwise_and),
        ("or", U32, torch.int32, torch.bitwise_or),
        ("xor", U32, torch.int32, torch.bitwise_xor),
        ("inc", U32, torch.int32, lambda a, b: torch.where(a.long() % 2**32 >= b.long() % 2**32, 0, a + 1)),
        ("dec", U32, torch.int32, lambda a, b: torch.where((a == 0) | (a.long() % 2**32 > b.long() % 2**32), b, a - 1)),
    ],
)
def test_a_reduction_is_of_the_type_of_the_map(name, data_type, dtype, function):
    tensor, shared = (9 * torch.randn(2, 4, 16, generator=torch.Generator().manual_seed(0))).to(dtype)
    expected = function(tensor, shared)
    store(tensor, map_of(tensor, data_type, (4, 16)), (0, 0), shared, f".{name}")
    assert torch.equal(tensor, expected)


def test_a_map_in_global_memory_can_be_changed_on_the_device():
    """The tensor holds its own map, which has an address on the host."""
    tensor = random_bytes(8, 64)
    tensor[:2] = torch.tensor(list(map_of(tensor, U8, (2, 16)))).view(2, 64)
    change = """mov.u64 %map, %tensor; @%first tensormap.replace.tile.global_dim.global.b1024.b32 [%map], 1, 6;
        @%first tensormap.replace.tile.box_dim.global.b1024.b32 [%map], 0, 32;"""
    shared = random_bytes(2, 32)
    run_block(change + loading((5, 16), 64), torch.zeros(32, 1), shared, tensor=tensor)
    assert shared.tolist() == [tensor[5, 16:48].tolist(), [0] * 32]


def test_a_map_that_passes_the_end_of_its_tensor_is_stray_though_the_box_does_not():
    tensor = random_bytes(4, 16)
    with pytest.raises(KernelFault, match="by a tensor map that reaches 16 bytes past the end of argument 3"):
        load(tensor, map_of(tensor, U8, (1, 16), dims=(5, 16)), (0, 0), 16)


def test_a_copy_that_no_gpu_makes_is_a_fault():
    tensor = random_bytes(4, 32)
    tensor_map = map_of(tensor, U8, (2, 16))
    with pytest.raises(KernelFault, match="do not start on a multiple of 16 bytes"):
        load(tensor, tensor_map, (0, 4), 32)
    with pytest.raises(KernelFault, match="not a multiple of 128"):
        load(tensor, tensor_map, (0, 0), 32, offset=64)
    for wrong_map, corner in ((tensor_map, [0]), (bytes(128), [0])):
        with pytest.raises(KernelFault, match="a tensor map that is not valid"):
            load(tensor, wrong_map, corner, 32)
    with pytest.raises(Unsupported, match="narrower than its swizzle"):
        load(tensor, map_of(tensor, U8, (2, 16), swizzle=1), (0, 0), 32)


SOUND = TiledMap(F16, address=4096, dims=[64, 9], strides=[128], box=[64, 8], element_strides=[1, 1], swizzle=3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data_type": 16}, "no data type 16"),
        ({"dims": [1] * 6}, "rank must be 1 to 5"),
        ({"interleave": 1}, "rank must be 3 to 5"),
        ({"address": 4104}, "address must be a multiple of 16"),
        ({"dims": [64, 0]}, "dims must be 1 to"),
        ({"box": [64, 257]}, "box must be 1 to 256"),
        ({"element_strides": [1, 9]}, "element strides must be 1 to 8"),
        ({"strides": [136]}, "strides must be multiples of 16"),
        ({"box": [12, 8]}, "multiple of 16 bytes, and is 24"),
        ({"swizzle": 2}, "fit the swizzle's 64 bytes"),
        ({"data_type": U8, "oob_fill": 1}, "only floats"),
        ({"data_type": PADDED_4}, "multiple of 128 elements"),
        ({"data_type": PADDED_4, "dims": [128, 9]}, "a box 128 wide"),
    ],
)
def test_what_the_driver_refuses_is_named(change, cause):
    with pytest.raises(KernelFault, match=cause):
        SOUND._replace(**change).encoded()


def test_only_the_first_word_could_be_a_pointer():
    address, *others = struct.unpack("16Q", SOUND.encoded())
    assert address == 4096
    assert min(others) >= 2**63
