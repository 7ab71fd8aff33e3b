"""Loads, stores, atomics, cp.async and addresses."""

from quantbench.simulator.ptx.instructions.integers import EQUAL
from quantbench.simulator.ptx.lowering import Lowering, translates
from quantbench.simulator.ptx.program import ACQUIRES, BLOCK_SCOPED, DISCARDED, ORDERS, POLLS, RELEASES, Space, start_of
from quantbench.simulator.ptx.types import HALVES, SCALARS, TYPES, U32, U64, integer

SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")
_SPACES = {
    "global": Space.GLOBAL,
    "local": Space.LOCAL,
    "const": Space.CONSTANT,
    **dict.fromkeys(SHARED_SPACES, Space.SHARED),
}
_SCOPES = ("cta", "cluster", "gpu", "sys")
_FENCES = {"acquire": ACQUIRES, "release": RELEASES, "acq_rel": ACQUIRES | RELEASES, "sc": ACQUIRES | RELEASES}
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
_CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::{eviction}" for level in ("L1", "L2") for eviction in _EVICTIONS),
)
_PROXIES = ("alias", "tensormap::generic")
_RESTRICTIONS = ("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
_VECTORS = ("v2", "v4", "v8")


def space_of(op: Lowering) -> Space:
    return _SPACES.get(op.take(*_SPACES) or "", Space.GENERIC)


def locate(op: Lowering, text: str) -> tuple[int, dict[str, int]]:
    """The register of an address, and the fields that go with it."""
    symbol, register, offset = op.address(text)
    if op.take("param", "param::entry", "param::func"):
        space = symbol.space if symbol else Space.CONSTANT if op.is_in_kernel else Space.LOCAL
    else:
        space = space_of(op) or (symbol.space if symbol else Space.GENERIC)
    return register, {"mode": space, "offset": offset}


def pointer(op: Lowering, text: str) -> int:
    """A register that holds an address, with its offset added."""
    _, base, offset = op.address(text)
    return op.value("add", U64, base, op.constant(offset)) if offset else base


def without_hints(op: Lowering, *counts: int) -> list[str]:
    """The operands. Caches change no value."""
    while op.take(*_CACHE_HINTS):
        pass
    if op.take("L2::cache_hint"):
        return op.operands(*(count + 1 for count in counts))[:-1]
    return op.operands(*counts)


def _scoped(op: Lowering, semantics: str | None) -> int:
    """The flags of an access or a fence."""
    return BLOCK_SCOPED if op.take(*_SCOPES) in ("cta", "cluster") else _FENCES.get(semantics or "", 0)


@translates("ld", "ldu", "st")
def _load_or_store(op: Lowering) -> None:
    if op.opcode == "ld" and op.take("b128"):  # for clusterlaunchcontrol, which reads only the low half
        op.modifiers += ["v2", "b64"]
        op.texts[0] = f"{{{op.texts[0]}, _}}"
    of_type, count = op.type(*SCALARS, "b8", "u8", "s8"), int((op.take(*_VECTORS) or "v1")[1:])
    op.require(of_type.bits * count <= 256)
    flags = POLLS if op.has(("cg", "cv")) else 0
    if semantics := op.take("volatile", "relaxed", "acquire", "release"):
        flags = ORDERS | _scoped(op, semantics)
    op.take("weak")
    if op.opcode == "st":
        address, values = without_hints(op, 2)
        registers = [op.source(text, of_type) for text in op.vector(values, count)]
    else:
        values, address = without_hints(op, 2)
        registers = [op.target(text) for text in op.vector(values, count)]
    register, fields = locate(op, address)
    op.emit("store" if op.opcode == "st" else "load", of_type, register, *registers, count=count, flags=flags, **fields)


@translates("atom", "red")
def _atomic(op: Lowering) -> None:
    name = op.need("add", "and", "or", "xor", "min", "max", "inc", "dec", "exch", "cas")
    of_type, count = op.type(*SCALARS, *HALVES), int((op.take(*_VECTORS) or "v1")[1:])
    semantics = op.take("acquire", "release", "acq_rel")
    flags = (ORDERS if semantics else 0) | _scoped(op, semantics)
    op.take("relaxed")
    if of_type.is_float:
        op.take("noftz")
        op.require(name in ("add", "min", "max"))
        name = f"float_{name}"
    op.require(of_type.whole.bits * count <= 128)
    texts = without_hints(op, 2 + (op.opcode == "atom") + (name == "cas"))
    if op.opcode == "atom":
        results, texts = [op.target(text) for text in op.vector(texts[0], count)], texts[1:]
    else:
        results = [DISCARDED] * count
    register, fields = locate(op, texts[0])
    bs, cs = ([op.source(element, of_type) for element in op.vector(text, count)] for text in (texts[1], texts[-1]))
    types = (of_type.whole if of_type.is_float else of_type, of_type)
    op.emit(f"atomic_{name}", types, register, *results, *bs, *cs, count=count, flags=flags, **fields)


@translates("cp")
def _copy(op: Lowering) -> None:
    op.need("async")
    if step := op.take("commit_group", "wait_group", "wait_all"):
        pending = op.operands(1 if step == "wait_group" else 0)
        if step != "wait_group":
            op.emit("commit_copies", ())
        if step != "commit_group":
            op.emit("await_copies", (), op.constant(integer(pending[0]) if pending else 0))
        return
    flags = POLLS if op.need("ca", "cg") == "cg" else 0
    op.need("global")
    op.require(op.has(("shared", "shared::cta")))
    to, source, size, *read = without_hints(op, 3, 4)
    count = integer(size)
    op.require(count in (4, 8, 16))
    read_bytes = op.source(read[0], U32) if read else op.constant(count)
    if read_bytes in op.program.predicates or (read and read[0].startswith("!")):  # which says that none are read
        read_bytes = op.value("select", U32, op.constant(0), op.constant(count), read_bytes)
    base = pointer(op, source)
    register, fields = locate(op, to)
    op.emit("copy_async", (), register, base, read_bytes, count=count, flags=flags, **fields)


@translates("cvta")
def _convert_address(op: Lowering) -> None:
    handler = "sub" if op.take("to") else "add"
    space = Space.CONSTANT if op.take("param", "param::entry") else _SPACES[op.need(*_SPACES)]
    op.need("u64")
    op.emit(handler, U64, *op.registers(U64), op.constant(0 if space == Space.GLOBAL else start_of(space)))


@translates("isspacep")
def _is_in_space(op: Lowering) -> None:
    space = _SPACES[op.need(*_SPACES)]
    result, address = op.registers(U64)
    into = op.value("min", U64, op.value("shr", U64, address, op.constant(40)), op.constant(Space.GLOBAL))
    op.emit("compare", U64, result, into, op.constant(space), mode=EQUAL)


@translates("mapa")
def _map_to_block(op: Lowering) -> None:
    op.take("shared::cluster")
    op.emit("map_to_block", (), *op.registers(TYPES[op.need("u32", "u64")], U32))


@translates("membar", "fence")
def _fence(op: Lowering) -> None:
    if op.take("proxy", "mbarrier_init"):  # neither orders the accesses of two threads
        if op.take("async", "async::generic"):
            op.emit("proxy_fence", ())
        while op.take(*_PROXIES, *_SPACES, *_SCOPES, *_RESTRICTIONS, "acquire", "release"):
            pass
        op.operands(0, 2)
        return
    op.take(*_RESTRICTIONS)
    op.require(op.has(_SCOPES) or op.take("gl"))
    op.operands(0)
    op.emit("fence", (), flags=_scoped(op, op.take(*_FENCES) or "acq_rel"))


@translates("prefetch", "prefetchu", "applypriority")
def _prefetch(op: Lowering) -> None:
    op.take("global", "local", "const", "param")
    op.need("L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap")
    op.operands(2 if op.opcode == "applypriority" else 1)


@translates("createpolicy")
def _create_policy(op: Lowering) -> None:
    op.need("fractional", "range", "cvt")
    op.take("global", "L2")
    op.need("b64")
    while op.take(*_CACHE_HINTS):
        pass
    op.emit("move", U64, op.target(op.operands(1, 2, 4)[0]), op.constant(0))
