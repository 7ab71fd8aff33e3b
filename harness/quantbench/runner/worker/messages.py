"""What crosses the pipe between a client and its worker: one line of JSON each way. Imports no torch."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar

from quantbench.errors import (
    CoresBusy,
    DeviceLost,
    InputError,
    InterpreterError,
    KernelFault,
    NotSimulated,
    Unsupported,
)

AnyWorker = TypeVar("AnyWorker", contravariant=True)
Reply = TypeVar("Reply")

# A worker sends one of these in the place of a reply, and its client raises it. Each stands before its base class.
ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (DeviceLost, InterpreterError, CoresBusy, NotSimulated, Unsupported, KernelFault, InputError)
}


@dataclass(frozen=True)
class Request(ABC, Generic[AnyWorker, Reply]):
    """A subclass's fields are sent to the worker, and what its `run` returns there is sent back."""

    least_timeout: ClassVar[float] = 0  # seconds. Only a kernel's own code is held to --case-timeout

    @abstractmethod
    def run(self, worker: AnyWorker) -> Reply: ...

    def read_reply(self, content: Any) -> Reply:
        return validated(self.run.__annotations__["return"], content)


def as_line(message: object) -> str:
    """[the name of its type, its fields]"""
    return json.dumps(
        [type(message).__name__, str(message) if isinstance(message, Exception) else message], default=vars
    )


def validated(kind: type[Reply], content: Any) -> Reply:
    """Not `read_as`, which is for files: here a figure may be infinite, and a path need not be UTF-8."""
    return _adapter(kind).validate_python(content)  # type: ignore[arg-type]


@cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
