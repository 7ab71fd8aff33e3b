"""Barriers in shared memory."""

from quantbench.simulator.ptx.instructions.memory import SHARED_SPACES, pointer
from quantbench.simulator.ptx.lowering import Lowering, translates
from quantbench.simulator.ptx.program import DISCARDED
from quantbench.simulator.ptx.types import U32, U64

_ACTIONS = ("init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait", "pending_count")


@translates("mbarrier")
def _mbarrier(op: Lowering) -> None:
    action = op.take(*_ACTIONS) or op.need("expect_tx", "complete_tx")
    op.need("b64")
    op.take(*SHARED_SPACES)
    op.take("release", "acquire", "relaxed")
    op.take("cta", "cluster")
    if action == "pending_count":
        op.emit("shr", U64, *op.registers(U64), op.constant(32))
    elif action.startswith("arrive"):
        _arrive(op, drops=action == "arrive_drop")
    elif action.endswith("wait"):
        op.take("parity")  # the lowest bit of a state is the parity too
        result, address, phase, *_ = op.operands(3, 4 if action == "try_wait" else 3)
        op.emit("mbarrier_wait", (), op.target(result), pointer(op, address), op.source(phase, U64))
    elif action == "inval":
        op.emit("mbarrier_inval", (), DISCARDED, pointer(op, *op.operands(1)))
    else:
        address, count = op.operands(2)
        handler = "mbarrier_init" if action == "init" else "mbarrier_bytes"
        op.emit(handler, (), DISCARDED, pointer(op, address), op.source(count, U32), mode=action == "complete_tx")


def _arrive(op: Lowering, drops: bool) -> None:
    op.take("noComplete")
    state, address, *given = op.operands(2, 3)
    amount = op.source(given[0] if given else "1", U32)
    count, expected = (op.constant(1), amount) if given and op.take("expect_tx") else (amount, op.constant(0))
    op.emit("mbarrier_arrive", (), op.target(state), pointer(op, address), count, expected, mode=drops)


@translates("cp.async.mbarrier")
def _arrive_after_copies(op: Lowering) -> None:
    """Without .noinc it adds the arrival that it takes away."""
    op.need("arrive")
    op.need("b64")
    op.take("shared", "shared::cta")
    address = pointer(op, *op.operands(1))
    op.emit("mbarrier_track_copies", (), DISCARDED, address)
    if op.take("noinc"):
        op.emit("mbarrier_arrive", (), DISCARDED, address, op.constant(1), op.constant(0))
