"""A warpgroup's asynchronous product."""

import re

from quantbench.simulator.ptx.lowering import Lowering, translates
from quantbench.simulator.ptx.program import DISCARDED, STAYS_FINITE, Program
from quantbench.simulator.ptx.types import PRED, U32, U64, integer

# The mode of wgmma.h.
_A_IN_REGISTERS, _A_TRANSPOSED, _B_TRANSPOSED, _NEGATED = 1, 2, 4, 8
_ELEMENTS = ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8")
_MOVES_A_PAIR = re.compile(r"\bmov\.b32[^{]*\{[^,]*,[^,]*\}")
_ON_SUMS = {"shr": "half_of_sums", "concatenate": "pair_of_sums"}


def let_pairs_move_before_their_wait(program: Program) -> None:
    """Triton unpacks float16 sums that are still in flight, and leaves it to ptxas to take that out."""
    if any(product.handler == "wgmma" and product.types[0].bits == 16 for product in program.instructions):
        for move in program.instructions:
            if move.handler in _ON_SUMS and _MOVES_A_PAIR.search(move.statement.text):
                move.types = (U64,) if move.handler == "shr" else move.types
                move.handler = _ON_SUMS[move.handler]


@translates("wgmma")
def _wgmma(op: Lowering) -> None:
    op.need("sync")
    op.need("aligned")
    action = op.need("fence", "commit_group", "wait_group", "mma_async")
    if action == "mma_async":
        _multiply(op)
    elif action == "wait_group":
        op.emit("await_wgmma", (), mode=integer(*op.operands(1)))
    elif action == "commit_group":
        op.operands(0)
        op.emit("commit_wgmma", ())
    else:
        op.operands(0)
        op.emit("syncwarp", (), op.constant(2**32 - 1))


def _multiply(op: Lowering) -> None:
    d, a, b = op.type("f32", "f16", "s32"), op.type(*_ELEMENTS), op.type(*_ELEMENTS)
    op.require(a.bits == b.bits and d.is_float == a.is_float == b.is_float and len(op.texts) >= 4)
    shapes = {f"m64n{n}k{256 // a.bits}": n for n in range(8, 257, 8)}
    n = shapes[op.need(*shapes)]
    is_in_registers = op.texts[1].startswith("{")
    transposes = [] if a.bits != 16 else [_B_TRANSPOSED] if is_in_registers else [_A_TRANSPOSED, _B_TRANSPOSED]
    sums, left, right, keeps, *options = op.operands(4 + 2 * a.is_float + len(transposes))
    signs, are_transposed = list(map(integer, options[:2])), map(integer, options[2:])
    op.require(set(signs) <= {1, -1})
    mode = sum(bit for bit, is_set in zip(transposes, are_transposed, strict=True) if is_set)
    mode |= _A_IN_REGISTERS * is_in_registers | _NEGATED * (signs.count(-1) == 1)
    of_a = [op.source(text, U32) for text in op.vector(left, 4)] if is_in_registers else [op.source(left, U64)]
    of_d = map(op.target, op.vector(sums, n * d.bits // 64))
    flags = 0 if d.is_float else op.flags(satfinite=STAYS_FINITE)
    sources = op.source(keeps, PRED), op.source(right, U64), *of_a
    op.emit("wgmma", (d, a, b), DISCARDED, *sources, *of_d, mode=mode, offset=n, flags=flags)
