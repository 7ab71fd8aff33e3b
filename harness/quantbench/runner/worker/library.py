"""The kernels of a worker: loaded when they are needed, and each run under global settings of its own."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.files.schema import read_as
from quantbench.kernels.registry import Declaration, Kernel, load_kernels, with_file
from quantbench.operations import OPERATIONS
from quantbench.runner.worker.global_settings import OwnSettings
from quantbench.runner.worker.parent import Message


class KernelLibrary:
    def __init__(self, files: Sequence[str], import_path: Sequence[str] = ()) -> None:
        """`import_path` is the parent's, so that a kernel file finds the modules that it would find there."""
        sys.path[:] = dict.fromkeys([*import_path, *sys.path])
        self._unloaded = list(files)
        self._kernels = load_kernels()
        self._settings: dict[str | Kernel | None, OwnSettings] = {}  # of each file, and of each kernel

    def declarations(self) -> Message:
        while self._unloaded:
            self._load_next()
        names = [field.name for field in fields(Declaration)]
        return {"kernels": [{name: getattr(kernel, name) for name in names} for kernel in self._kernels]}

    def named(self, name: str) -> Kernel:
        while True:
            found = next((kernel for kernel in self._kernels if kernel.key == name), None)
            if found and not (found.is_replaceable and self._unloaded):
                return found
            if not self._unloaded:
                raise InputError(f"the kernel {name} is gone from its file: run again")
            self._load_next()

    def load_backend(self, kernel: Kernel) -> None:
        kernel.backend.load()

    @contextmanager
    def running(self, kernel: Kernel) -> Iterator[None]:
        """Whatever the kernel or its file has changed holds inside, and only there."""
        if kernel not in self._settings:
            self._settings[kernel] = OwnSettings(self._settings.get(kernel.file))
        with self._settings[kernel].applied():
            yield

    def _load_next(self) -> None:
        path, settings = Path(self._unloaded[0]), OwnSettings()
        with settings.applied():
            self._kernels = with_file(self._kernels, path)
        self._settings[self._kernels[-1].file] = settings
        del self._unloaded[0]


def library_settings(files: Sequence[Path]) -> Message:
    """For a worker that makes a `KernelLibrary`."""
    return {"files": [str(path.absolute()) for path in files], "import_path": sys.path}


def ask_for_declarations(ask: Callable[[str], Message]) -> list[Declaration]:
    try:
        return read_declarations(ask("declarations"))
    except (KernelFault, Unsupported) as error:
        raise InputError(f"a --kernel-file could not be loaded ({first_line(error)}): fix the file") from None


def read_declarations(reply: Message) -> list[Declaration]:
    kernels = read_as(list[Declaration], reply["kernels"])
    if any(kernel.op not in OPERATIONS for kernel in kernels):
        # Only an operation can list its cases, so a file that brings one is run here as well.
        with OwnSettings().applied():
            load_kernels([Path(file) for file in dict.fromkeys(kernel.file for kernel in kernels) if file])
    return kernels
