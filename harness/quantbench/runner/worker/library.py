"""The kernels of a worker: loaded when they are needed, and each run under global settings of its own."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.kernels.registry import Declaration, Kernel, load_kernels, with_file
from quantbench.operations import OPERATIONS
from quantbench.runner.worker.global_settings import OwnSettings


@dataclass(frozen=True)
class KernelFiles:
    paths: tuple[str, ...] = ()
    import_path: tuple[str, ...] = ()  # the parent's, so that a kernel file finds the modules that it would find there

    @classmethod
    def of(cls, files: Sequence[Path]) -> "KernelFiles":
        return cls(tuple(str(path.absolute()) for path in files), tuple(sys.path))


class KernelLibrary:
    def __init__(self, files: KernelFiles) -> None:
        sys.path[:] = dict.fromkeys([*files.import_path, *sys.path])
        self._unloaded = list(files.paths)
        self._kernels = load_kernels()
        self._settings: dict[str | Kernel | None, OwnSettings] = {}  # of each file, and of each kernel

    def declarations(self) -> list[Declaration]:
        while self._unloaded:
            self._load_next()
        names = [field.name for field in fields(Declaration)]
        return [Declaration(**{name: getattr(kernel, name) for name in names}) for kernel in self._kernels]

    def named(self, name: str, is_built_in: bool = False) -> Kernel:
        """A file's kernel may have the name of a built-in one. No file is run for the sake of the latter."""
        while True:
            found = next((kernel for kernel in self._kernels if kernel.key == name), None)
            if found and (is_built_in or not found.is_built_in or not self._unloaded):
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


def declarations_from(ask: Callable[[], list[Declaration]]) -> list[Declaration]:
    """In the parent. `ask` gets them from a worker."""
    try:
        return with_operations_loaded(ask())
    except (KernelFault, Unsupported) as error:
        first, *printed = str(error).splitlines() or [""]
        cause = f"{first}, after {printed[-1].strip()!r}" if printed else first_line(error)
        raise InputError(f"the kernels could not be loaded ({cause}): check each --kernel-file") from None


def with_operations_loaded(kernels: list[Declaration]) -> list[Declaration]:
    """Only an operation can list its cases, so a file that brings one is run in the parent as well."""
    if any(kernel.op not in OPERATIONS for kernel in kernels):
        with OwnSettings().applied():
            load_kernels([Path(file) for file in dict.fromkeys(kernel.file for kernel in kernels) if file])
    return kernels
