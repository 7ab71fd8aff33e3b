"""Branches, barriers, and what the lanes of a warp do together."""

from quantbench.simulator.ptx.instructions.integers import EQUAL, GREATER, LESS
from quantbench.simulator.ptx.lowering import Lowering, translates
from quantbench.simulator.ptx.types import PRED, U32

_SHUFFLES = ("up", "down", "bfly", "idx")
_DIFFERS = LESS | GREATER


@translates("bra")
def _branch(op: Lowering) -> None:
    op.take("uni")
    op.branch(op.names.label(*op.operands(1)))


@translates("brx")
def _branch_by_index(op: Lowering) -> None:
    op.need("idx")
    op.take("uni")
    op.require(not op.guard)
    index, table = op.operands(2)
    for position, label in enumerate(op.names.jump_table(table)):
        is_chosen = op.value("compare", U32, op.source(index, U32), op.constant(position), mode=EQUAL)
        op.branch(op.names.label(label)).guard = is_chosen
    op.stop("trap")


@translates("exit")
def _exit(op: Lowering) -> None:
    op.emit("exit", (), *map(op.target, op.operands(0)))


@translates("trap")
def _trap(op: Lowering) -> None:
    op.operands(0)
    op.stop("trap")


@translates("nanosleep")
def _sleep(op: Lowering) -> None:
    op.need("u32")
    op.emit("sleep", (), op.source(op.operands(1)[0], U32))


@translates("griddepcontrol")
def _depend_on_earlier_grid(op: Lowering) -> None:
    op.operands(0)
    op.emit("await_earlier_launch" if op.take("wait") else op.need("launch_dependents"), ())


@translates("setmaxnreg")
def _move_registers(op: Lowering) -> None:
    """Every warp has all its registers here."""
    op.need("inc", "dec")
    for modifier in ("sync", "aligned", "u32"):
        op.need(modifier)
    op.operands(1)


@translates("bar", "barrier")
def _barrier(op: Lowering) -> None:
    op.take("aligned")
    if op.take("warp"):
        op.need("sync")
        op.emit("syncwarp", (), op.source(op.operands(1)[0], U32))
        return
    if op.take("cluster"):
        op.take("release", "relaxed", "acquire")
        op.operands(0)
        op.emit(f"cluster_{op.need('arrive', 'wait')}", ())
        return
    op.take("cta")
    kind = op.need("sync", "arrive", "red")
    texts = op.operands(3, 4)[1:-1] if kind == "red" else op.operands(1, 2)
    number, threads = (op.source(text, U32) for text in (*texts, "0")[:2])
    if kind != "red":
        op.emit("barrier", (), number, threads, op.constant(0), mode=kind == "arrive")
        return
    how, vote = op.need("popc", "and", "or"), op.source(op.texts[-1], PRED)
    op.need("u32" if how == "popc" else "pred")
    op.emit("barrier", (), number, threads, op.value("xor", PRED, vote, op.constant(how == "and")))
    votes, result = op.value("barrier_votes", ()), op.target(op.texts[0])
    if how == "popc":
        op.emit("move", U32, result, votes)
    else:
        op.emit("compare", U32, result, votes, op.constant(0), mode=EQUAL if how == "and" else GREATER)


@translates("shfl")
def _shuffle(op: Lowering) -> None:
    op.need("sync")
    op.need("b32")
    results, *sources = op.operands(5)
    mode = _SHUFFLES.index(op.need(*_SHUFFLES))
    op.emit("shuffle", (), *op.targets(results), *(op.source(text, U32) for text in sources), mode=mode)


@translates("vote")
def _vote(op: Lowering) -> None:
    op.need("sync")
    how = op.need("ballot", "all", "any", "uni")
    op.need("b32" if how == "ballot" else "pred")
    result, vote, members = op.registers(PRED, U32)
    if how == "ballot":
        op.emit("ballot", (), result, vote, members)
    elif how == "uni":
        agreeing = op.value("match", PRED, vote, members, mode=1)
        op.emit("compare", U32, result, agreeing, op.constant(0), mode=_DIFFERS)
    else:
        votes = op.value("ballot", (), op.value("xor", PRED, vote, op.constant(how == "all")), members)
        op.emit("compare", U32, result, votes, op.constant(0), mode=EQUAL if how == "all" else _DIFFERS)


@translates("match")
def _match(op: Lowering) -> None:
    op.need("sync")
    of_type, needs_all = op.type("b32", "b64"), op.need("any", "all") == "all"
    results, value, members = op.operands(3)
    alike = op.value("match", of_type, op.source(value, of_type), op.source(members, U32), mode=needs_all)
    result, agree = op.targets(results)
    op.emit("move", U32, result, alike)
    op.emit("compare", U32, agree, alike, op.constant(0), mode=_DIFFERS)


@translates("redux")
def _reduce(op: Lowering) -> None:
    op.need("sync")
    how, of_type = op.need("add", "min", "max", "and", "or", "xor"), op.type("u32", "s32", "b32")
    op.emit(f"reduce_{how}", of_type, *op.registers(of_type, U32))


@translates("elect")
def _elect(op: Lowering) -> None:
    op.need("sync")
    results, members = op.operands(2)
    (result, is_leader), lane = op.targets(results), op.target("%laneid")
    leader = op.value("reduce_min", U32, lane, op.source(members, U32))
    op.emit("move", U32, result, leader)
    op.emit("compare", U32, is_leader, leader, lane, mode=EQUAL)


@translates("activemask")
def _active_mask(op: Lowering) -> None:
    op.need("b32")
    op.emit("active_mask", (), *op.registers())
