"""A few lines of PTX, run by one block on given registers and shared memory."""

import torch

from quantbench.simulator.ptx import Allocation, execute


def listed(first, count):
    return "{" + ", ".join(f"%r{index}" for index in range(first, first + count)) + "}"


def run_block(body, registers, shared, tensor_map=bytes(128), tensor=None):
    """Both are changed in place. `registers` is [threads, count] of 32 bits, and `shared` has bytes.

    `body` can name %r0 and on, %tile (the address of `shared`), %barrier, %map, %tensor, and %first for thread 0.
    """
    threads, count = registers.shape

    def for_chunks(label, step):
        return f"""mul.wide.u32 %at, %tid.x, 16;
            {label}: setp.lt.u64 %p, %at, {shared.nbytes}; add.u64 %from, %image, %at; add.u64 %to, %tile, %at;
            {step} add.u64 %at, %at, {16 * threads}; @%p bra {label};"""

    fill = "@%p ld.global.v2.b64 {%x, %y}, [%from]; @%p st.shared.v2.b64 [%to], {%x, %y};"
    drain = "@%p ld.shared.v2.b64 {%x, %y}, [%to]; @%p st.global.v2.b64 [%from], {%x, %y};"
    ptx = f""".extern .shared .align 1024 .b8 tile[]; .shared .align 8 .b64 barrier;
        .entry k(.param .u64 held, .param .u64 image, .param .align 64 .b8 map[128], .param .u64 tensor) {{
        .reg .b32 %r<{count}>; .reg .b64 %held, %image, %tile, %barrier, %map, %tensor, %at, %from, %to, %x, %y;
        .reg .pred %p, %first;
        ld.param.u64 %held, [held]; mad.wide.u32 %held, %tid.x, {4 * count}, %held; ld.param.u64 %image, [image];
        ld.param.u64 %tensor, [tensor]; mov.u64 %tile, tile; mov.u64 %barrier, barrier; cvta.param.u64 %map, map;
        setp.eq.u32 %first, %tid.x, 0; @%first mbarrier.init.shared.b64 [%barrier], 1;
        {"".join(f"ld.global.b32 %r{index}, [%held+{4 * index}];" for index in range(count))}
        {for_chunks("fill", fill)} fence.proxy.async; bar.sync 0;
        {body}
        bar.sync 0; {for_chunks("drain", drain)}
        {"".join(f"st.global.b32 [%held+{4 * index}], %r{index};" for index in range(count))} }}"""

    def find(address):
        is_within = tensor is not None and 0 <= address - tensor.data_ptr() < tensor.nbytes
        return Allocation(tensor.data_ptr(), tensor.nbytes) if is_within else None

    arguments = (registers, shared, tensor_map, tensor)
    execute(ptx, "k", (1, 1, 1), (threads, 1, 1), arguments, shared.nbytes, find=find)


def random_bytes(*shape, seed=0):
    return torch.randint(0, 256, shape, generator=torch.Generator().manual_seed(seed)).to(torch.uint8)


def packed(codes, bits):
    """[..., count] to [..., count * bits / 8] bytes. The first is the lowest."""
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(-2)
    return (stream.unflatten(-1, (-1, 8)) << torch.arange(8)).sum(-1).to(torch.uint8)
