"""What a kernel computes. An operation owns its cases, operands, inputs, reference, limits, bytes and FLOP."""

from importlib import import_module

from quantbench.errors import InputError
from quantbench.operations.operation import Operation
from quantbench.operations.options import Option

DEFAULT_OPERATION = "linear"
OPERATIONS: dict[str, Operation] = {}


def register(operation: Operation) -> None:
    """A built-in operation's module calls this, and so may a file of --kernel-file."""
    OPERATIONS[operation.name] = operation


def operation_named(name: str) -> Operation:
    if name not in OPERATIONS:
        raise InputError(f"unknown operation {name!r}: choose from {', '.join(OPERATIONS)}")
    return OPERATIONS[name]


def operation_options() -> list[Option]:
    return list(dict.fromkeys(option for operation in OPERATIONS.values() for option in operation.options))


for _built_in in ("linear", "moe", "attention"):
    import_module(f"{__name__}.{_built_in}")
