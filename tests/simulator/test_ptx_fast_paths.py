"""The executor's fast paths give what its general ones give, and hide no fault."""

import random
import re

import pytest
import torch

from quantbench.errors import KernelFault
from quantbench.simulator.ptx import execute, launch, library, loading, translating

ONE = (1, 1, 1)
START = """.entry k(.param .u64 held) { .reg .b32 %r<8>; .reg .b16 %h<4>; .reg .b64 %rd<5>; .reg .pred %p<2>;
    .reg .b8 %b; .shared .align 16 .b8 tile[2048];
    ld.param.u64 %rd0, [held]; mad.lo.u32 %r7, %ctaid.x, %ntid.x, %tid.x; mad.wide.u32 %rd1, %r7, 16, %rd0;
    ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%rd1]; mov.u32 %r4, tile;"""
END = "st.global.v4.b32 [%rd1], {%r0, %r1, %r2, %r3}; }"
MEET = "barrier.cluster.arrive; barrier.cluster.wait;"


@pytest.fixture(scope="module", autouse=True, params=["this CPU", pytest.param("any CPU", marks=pytest.mark.slow)])
def build(request):
    def unload():
        for cached in (library.core, library._handler, library._lanewise_handler, loading.load):
            cached.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        if request.param == "any CPU":
            patch.setattr(library, "FOR_THIS_CPU", ())
        unload()
        yield
    unload()


def after(body, registers, threads=64, cluster=ONE):
    """[threads of all blocks, 4] words, after each thread has run `body` on its own four."""
    registers = registers.clone()
    execute(START + body + END, "k", (len(registers) // threads, 1, 1), (threads, 1, 1), (registers,), 0, cluster)
    return registers


def random_words(seed, count):
    return torch.randint(-(2**31), 2**31, (count, 4), generator=torch.Generator().manual_seed(seed)).int()


@pytest.fixture(scope="module")
def telling_words():
    """Whole warps of each kind, since one odd lane may send a warp the general way."""
    words, generator = random_words(0, 2048), torch.Generator().manual_seed(1)
    edges = [0, 1, 31, 32, 33, 63, 64, 0x7FFF, 0x8000, 0x7C00, 0x7F80, 0x800000, 0x7F800000, 0x477FF000, 0x7FFFFFFF]
    edges = torch.tensor([*edges, *(-edge for edge in edges), *(edge - 2**31 for edge in edges)]).int()
    few_bits = torch.randint(-600, 600, (2048, 8), generator=generator) * 2.0 ** (words[:, :1] % 40 - 32)
    floats = (few_bits[:, :4].contiguous(), few_bits.half(), few_bits.bfloat16())
    integers = (words, words & 0x7FFFFFFF, words >> 8, words & 127, words & -0x7FFF8000, edges[words % len(edges)])
    return torch.cat([*integers, *(values.view(torch.int32) for values in floats)])


# D, A, B and C stand for registers of 16, 32 or 64 bits, and P for a predicate.
def of_each_width(*forms):
    return [form.replace("#", bits) for form in forms for bits in ("16", "32", "64")]


ORDERINGS = ("eq", "ne", "lt", "le", "gt", "ge")
LANEWISE = [
    *of_each_width(*(f"{name}# D#, A#, B#" for name in ("add.s", "sub.u", "mul.lo.s", "and.b", "or.b", "xor.b"))),
    *of_each_width("mad.lo.u# D#, A#, B#, C#", "selp.b# D#, A#, B#, P", "not.b# D#, A#", "mov.b# D#, A#"),
    *of_each_width(*(f"{name}# D#, A#, B32" for name in ("shl.b", "shr.u", "shr.s"))),
    *of_each_width(*(f"setp.{how}.{kind}# P, A#, B#" for how in ORDERINGS for kind in "su")),
    *(f"{name}.{kind}{n} D{n}, A{n}, B{n}" for name in ("min", "max") for kind in "su" for n in (16, 32)),
    *(f"{name}.{kind}32 D32, A32, B32" for name in ("div", "rem", "mul.hi") for kind in "su"),
    *(f"mad.wide.{kind}{n} D{2 * n}, A{n}, B{n}, C{2 * n}" for kind in "su" for n in (16, 32)),
    *(f"cvt.{a}{m}.{b}{n} D{m}, A{n}" for a in "su" for b in "su" for m in (16, 32, 64) for n in (16, 32, 64)),
    *("cvt.s32.s8 D32, A32", "cvt.u64.u8 D64, A32", "add.sat.s32 D32, A32, B32", "mul24.hi.s32 D32, A32, B32"),
    *("mov.b32 D32, {A16, B16}", "mov.b64 D64, {A32, B32}", "mov.b64 D64, {A16, B16, C16, A16}"),
    *("mov.b32 {_, D16}, A32", "mov.b64 {_, D32}, A64", "mov.b64 {D32, _}, A64", "mov.b64 {_, _, D16, _}, A64"),
    *(f"lop3.b32 D32, A32, B32, C32, {table}" for table in (0xEA, 0x6A, 0x17, 0xD2)),
    *(f"{name} D32, A32, B32, C32" for name in ("prmt.b32", "prmt.b32.ecl", "bfe.u32", "bfe.s32", "shf.l.wrap.b32")),
    *(f"{name} D32, A32, B32, C32" for name in ("dp4a.s32.u32", "dp2a.hi.u32.s32", "vsub4.s32.s32.s32.sat")),
    *(f"{name}{ftz}.f32 D32, A32, B32" for name in ("sub", "mul", "div.rn", "min", "max") for ftz in ("", ".ftz")),
    *("fma.rn.f32 D32, A32, B32, C32", "fma.rn.f32x2 D64, A64, B64, C64", "rcp.approx.ftz.f32 D32, A32"),
    *(f"setp.{how}.f32 P, A32, B32" for how in (*ORDERINGS, "ltu", "neu", "nan", "num", "eq.ftz")),
    *(f"fma.rn.{kind} D16, A16, B16, C16" for kind in ("f16", "bf16")),
    *(f"fma.rn.{kind}x2 D32, A32, B32, C32" for kind in ("f16", "bf16")),
    *(f"{name}.{kind}x2 D32, A32, B32" for name in ("sub", "mul") for kind in ("f16", "bf16")),
    *(f"cvt.rn.{kind}.f32 D16, A32" for kind in ("f16", "bf16", "satfinite.f16")),
    *("cvt.f32.f16 D32, A16", "cvt.f32.bf16 D32, A16", "cvt.rn.bf16.f16 D16, A16", "cvt.rn.f16.bf16 D16, A16"),
    *(f"cvt.rn.{to}.{kind}32 D{to[-2:]}, A32" for to in ("f32", "f16", "bf16") for kind in "su"),
    *("cvt.rn.bf16.s16 D16, A16", "cvt.rn.f32.s8 D32, A16", "cvt.rn.bf16x2.f32 D32, A32, B32"),
    *(f"cvt.rn.satfinite.{kind}x2.f32 D16, A32, B32" for kind in ("e4m3", "e5m2", "e3m2", "e2m3")),
    *(f"cvt.rn.f16x2.{kind}x2 D32, A16" for kind in ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")),
    "cvt.rn.satfinite.e2m1x2.f32 %b, A32, B32; cvt.u16.u8 D16, %b",
]


@pytest.mark.parametrize("guard", ["", "@%p1"])
def test_all_lanes_at_once_get_what_each_gets_alone(telling_words, monkeypatch, guard):
    start = """mov.b32 {%h0, %h1}, %r0; mov.b32 {%h2, %h3}, %r1; mov.b64 %rd2, {%r0, %r3}; mov.b64 %rd3, {%r1, %r2};
        mov.b64 %rd4, {%r2, %r3}; setp.lt.s32 %p0, %r3, 0; setp.lt.u32 %p1, %tid.x, 50; mov.b32 %r5, %r3;"""
    end = "mov.b64 {%r0, %r1}, %rd4; mov.b32 %r2, %r5; selp.b16 %h0, 1, 0, %p0; mov.b32 %r3, {%h0, %h3};"
    names = {"A16": "%h0", "B16": "%h2", "C16": "%h1", "D16": "%h3", "A32": "%r0", "B32": "%r1", "C32": "%r2"}
    names |= {"D32": "%r5", "A64": "%rd2", "B64": "%rd3", "C64": "%rd4", "D64": "%rd4", "P": "%p0"}

    def results():
        loading.load.cache_clear()
        bodies = (re.sub("|".join(names), lambda found: names[found[0]], form) for form in LANEWISE)
        return [after(f"{start} {guard} {body}; {end}", telling_words, 1024) for body in bodies]

    fast = results()
    monkeypatch.setattr(translating, "choose_lanewise_handlers", lambda program: None)
    assert [form for form, *both in zip(LANEWISE, fast, results(), strict=True) if not torch.equal(*both)] == []


@pytest.mark.parametrize("kind", ["u8", "s8", "u16", "s16", "u32"])
@pytest.mark.parametrize("spread", [1, 3, 64])
def test_each_lane_loads_its_own_element(kind, spread):
    """From the last two words of all threads' four."""
    words, size = random_words(0, 64), int(kind[1:]) // 8
    rows, within = (torch.arange(64) * size // 8 * spread) % 64, torch.arange(64) * size % 8
    words[:, 0] = 16 * rows + 8 + within
    body = (
        f"cvt.u64.u32 %rd2, %r0; add.u64 %rd2, %rd0, %rd2; ld.global.{kind} %rd3, [%rd2]; mov.b64 {{%r0, %r1}}, %rd3;"
    )
    expected = words.numpy().view(f"{'i' if kind[0] == 's' else 'u'}{size}").ravel()[words[:, 0] // size]
    assert after(body, words).view(torch.int64)[:, 0].tolist() == expected.tolist()


@pytest.mark.parametrize("lane", [0, 13, 31])
@pytest.mark.parametrize(
    ("shift", "problem"),
    [(1024, "past the end"), (-1024, "before the start"), (2**32, "past the end"), (2, "multiple")],
)
@pytest.mark.parametrize("access", ["ld.global.b32 %r0, [%rd2]", "st.global.b32 [%rd2], %r0"])
def test_one_wrong_lane_is_named(lane, shift, problem, access):
    body = f"setp.eq.u32 %p0, %tid.x, {lane}; mov.b64 %rd2, %rd1; @%p0 add.s64 %rd2, %rd1, {shift}; {access};"
    with pytest.raises(KernelFault, match=f"(?s){problem}.*in thread {lane} "):
        after(body, random_words(0, 64))


@pytest.mark.parametrize(
    ("between", "column"),
    [("", 1), ("mov.b32 %r0, 0;", 1), ("mov.b64 %rd2, %rd3;", 2), ("st.global.b32 [%rd2], %r3;", 3)],
)
def test_a_repeated_load_gets_what_is_there_then(between, column):
    start = "add.u64 %rd2, %rd1, 4; add.u64 %rd3, %rd1, 8; ld.global.b32 %r0, [%rd2];"
    words = random_words(0, 64)
    assert torch.equal(after(f"{start} {between} ld.global.b32 %r2, [%rd2];", words)[:, 2], words[:, column])


def random_accesses(rng):
    """Most are in order. Some race, or read what is unwritten or in flight."""
    steps = []
    for _ in range(rng.randint(3, 9)):
        size, part = rng.choice([1, 2, 4, 8, 16]), rng.choice([0, 1024])
        values = "{" + ", ".join(f"%r{index}" for index in range(max(size // 4, 1))) + "}"
        kind = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size]
        partner, lanes = rng.choice([0, 0, 1, 32]), rng.choice([63, 63, 63, 15])
        place = f"xor.b32 %r5, %tid.x, {partner}; and.b32 %r5, %r5, {lanes}; mad.lo.u32 %r5, %r5, {max(size, 2)}, %r4;"
        some = f"setp.lt.u32 %p0, %tid.x, {rng.choice([64, 64, 40, 7])}; @%p0"
        wait = f"{rng.choice(['', '', '@!%p0'])} cp.async.wait_group {rng.choice([0, 0, 1])};"
        accesses = {
            f"{some} st.shared.{kind} [%r5+{part}], {values};": 3,
            f"{some} st.shared.{kind} [%r5+{part}], {re.sub('%r.', '7', values)};": 2,
            f"mov.b32 %r6, %r0; {some} ld.shared.{kind} {values}, [%r5+{part}]; add.u32 %r0, %r0, %r6;": 5,
            f"{some} cp.async.ca.shared.global [%r5+{part}], [%rd1], {size}; cp.async.commit_group; {wait}": 3
            * (size > 2),
            f"atom.shared.add.u32 %r1, [%r5+{part}], 1;": size > 2,
        }
        steps += [place, *rng.choices(list(accesses), accesses.values(), k=rng.choice([1, 1, 2]))]
        steps += rng.choices(["bar.sync 0;", "bar.warp.sync -1;", ""], [5, 1, 1])
    filled = "".join(f"st.shared.v4.b32 [%r5+{part}], {{%r3, %r2, %r1, %r0}};" for part in (0, 1024))
    return f"mad.lo.u32 %r5, %tid.x, 16, %r4; {filled if rng.random() < 0.8 else ''} bar.sync 0; {' '.join(steps)}"


def test_shared_memory_is_judged_alike_with_a_long_a_short_and_no_history(monkeypatch):
    def outcome(body, most_entries):
        monkeypatch.setattr(launch, "MOST_ENTRIES", most_entries)
        try:
            return after(body, random_words(0, 128)).tolist()
        except KernelFault as fault:
            return re.sub(r"thread \d+ at", "a thread at", str(fault))  # of several writers, any may be named

    lengths, faults = (launch.MOST_ENTRIES, 12, 0), 0
    for seed in range(400):
        body = random_accesses(random.Random(seed))
        long, short, none = (outcome(body, most_entries) for most_entries in lengths)
        assert long == short == none, seed
        faults += isinstance(none, str)
    assert 100 < faults < 300


def repeated(times, body):
    return f"mov.u32 %r6, 0; again: {body} add.u32 %r6, %r6, 1; setp.lt.u32 %p1, %r6, {times}; @%p1 bra again;"


OWN = "mad.lo.u32 %r5, %tid.x, 4, %r4;"
OF_OTHER_WARP = "xor.b32 %r5, %tid.x, 32; mad.lo.u32 %r5, %r5, 4, %r4;"


@pytest.mark.parametrize("mask", [0xFE, 0xEF])
def test_a_lane_may_overwrite_what_it_has_read_only_if_no_other_lane_has_too(mask):
    def body(kept):
        read = f"and.b32 %r6, %tid.x, {kept}; mad.lo.u32 %r5, %r6, 4, %r4; ld.shared.b32 %r1, [%r5];"
        write = "setp.eq.u32 %p0, %r6, %tid.x; @%p0 st.shared.b32 [%r5], %r2;"
        return f"{OWN} st.shared.b32 [%r5], %r0; bar.sync 0; {read} {write}"

    words = random_words(0, 64)
    assert torch.equal(after(body(0xFF), words)[:, 1], words[:, 0])
    with pytest.raises(KernelFault, match="no barrier or __syncwarp in between"):
        after(body(mask), words)


def test_a_race_is_found_after_more_reads_than_the_log_holds():
    written = f"{OWN} st.shared.b32 [%r5], %r0; st.shared.b32 [%r5+256], %r0; bar.sync 0; setp.lt.u32 %p0, %tid.x, 32;"
    reads = f"{OF_OTHER_WARP} @%p0 ld.shared.b32 %r1, [%r5]; {repeated(40_000, 'ld.shared.b32 %r2, [%r5+256];')}"
    with pytest.raises(KernelFault, match="no barrier in between"):
        after(f"{written} {reads} {OWN} @!%p0 st.shared.b32 [%r5], %r3;", random_words(0, 64))


def test_a_barrier_of_its_own_block_does_not_order_a_write_before_another_blocks_read():
    written = f"{MEET} {OWN} st.shared.b32 [%r5], %r0; bar.sync 0; setp.eq.u32 %p0, %cluster_ctarank, 0;"
    late = repeated(2, "bar.sync 0;")  # by when the first block has written
    read = f"mapa.shared::cluster.u32 %r5, %r5, 0; @!%p0 ld.shared::cluster.b32 %r1, [%r5]; {MEET}"
    words = random_words(0, 128)
    assert torch.equal(after(written + MEET + read, words, cluster=(2, 1, 1))[64:, 1], words[:64, 0])
    with pytest.raises(KernelFault, match="writes, with no barrier"):
        after(written + late + read, words, cluster=(2, 1, 1))


def nearest(exact, dtype):
    """Rounded once. torch would go by way of float32."""
    info = torch.finfo(dtype)
    step = info.eps * torch.exp2(torch.frexp(exact).exponent.double() - 1).clamp(min=info.smallest_normal)
    return ((exact / step).round() * step).to(dtype)


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("spread", [4, 12, None])
def test_a_pair_of_multiply_adds_is_rounded_once(name, dtype, spread):
    generator = torch.Generator().manual_seed(0)
    if spread:  # few bits in each, for many ties
        exponents = torch.randint(-spread, spread // 2, (2**16, 8), generator=generator)
        values = (torch.randint(-127, 128, (2**16, 8), generator=generator) * 2.0**exponents).to(dtype)
    else:
        values = random_words(0, 2**16).view(dtype)
    found = after(f"fma.rn.{name}x2 %r3, %r0, %r1, %r2;", values.view(torch.int32)).view(dtype)[:, 6:]
    a, b, c, _ = values.double().split(2, dim=1)
    total = a * b + c
    # Where a double cannot hold the sum, the part that it lost decides a tie. An odd double is no tie.
    lost = torch.where((a * b).abs() > c.abs(), c - (total - a * b), a * b - (total - c)).nan_to_num()
    total = torch.where((lost == 0) | (total.view(torch.int64) % 2 == 1), total, total.nextafter(lost * torch.inf))
    torch.testing.assert_close(found, nearest(total, dtype), rtol=0, atol=0, equal_nan=True)
