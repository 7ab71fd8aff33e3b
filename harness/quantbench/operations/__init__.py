"""What a kernel computes. An operation owns its cases, operands, inputs, reference, limits, bytes and FLOP."""

from quantbench.errors import InputError
from quantbench.operations.attention import AttentionOperation
from quantbench.operations.linear import LinearOperation
from quantbench.operations.moe import MoeOperation
from quantbench.operations.operation import Operation
from quantbench.operations.options import Option

DEFAULT_OPERATION = LinearOperation.name
OPERATIONS: dict[str, Operation] = {}


def register(operation: Operation) -> None:
    """A file of --kernel-file may call this too."""
    OPERATIONS[operation.name] = operation


def operation_named(name: str) -> Operation:
    if name not in OPERATIONS:
        raise InputError(f"unknown operation {name!r}: choose from {', '.join(OPERATIONS)}")
    return OPERATIONS[name]


def operation_options() -> list[Option]:
    return list(dict.fromkeys(option for operation in OPERATIONS.values() for option in operation.options))


register(LinearOperation())
register(MoeOperation())
register(AttentionOperation())
