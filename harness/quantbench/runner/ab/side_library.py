"""A side's kernels, loaded beside this release's harness.

The kernels and all that they import are the side's own. Weights, inputs, checks and timers are ours, and so the same
for both sides: a revision cannot be compared by a looser check or a kinder clock.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from quantbench import errors
from quantbench.kernels.backends import BACKENDS, OUTSIDE
from quantbench.kernels.nvrtc.driver import Gpu
from quantbench.kernels.nvrtc.kernel import CudaKernel
from quantbench.kernels.registry import Call, Declaration, Kernel
from quantbench.results.migrations import backend_of
from quantbench.runner.ab.sides import Side
from quantbench.runner.worker.global_settings import OwnSettings
from quantbench.runner.worker.library import KernelFiles, KernelLibrary

_NAME = "quantbench"


class SideLibrary(KernelLibrary):
    def __init__(self, side: Side) -> None:
        super().__init__(KernelFiles())
        sys.dont_write_bytecode = True  # into the working tree
        self._side = side
        self._modules: dict[str, ModuleType] = {}  # the side's quantbench, while ours is in sys.modules
        self._is_active = False
        # What a kernel imports, opens by a relative path or compiles must be this side's too.
        roots = [side.root, f"{side.root}/src"] if side.root else []
        sys.path[:0] = [*(str(Path(file).parent) for file in side.kernel_files), *roots]
        (here := side.own_copy(Path.cwd())).mkdir(parents=True, exist_ok=True)
        os.chdir(here)
        os.environ["TORCH_EXTENSIONS_DIR"] = f"{side.scratch}/extensions"
        self._kernels, self._unloaded = [], [side.label]  # all at once, through the side's own registry

    @contextmanager
    def running(self, kernel: Kernel) -> Iterator[None]:
        with super().running(kernel), self._active():
            yield
        self._require_own_modules()

    def load_backend(self, kernel: Kernel) -> None:
        with self._active():  # so that the native core is built from the side's own source
            super().load_backend(kernel)

    def _load_next(self) -> None:
        side, settings = self._side, OwnSettings()
        try:
            with settings.applied(), self._active():
                if side.package:
                    self._import_package(Path(side.package))
                registry = importlib.import_module(f"{_NAME}.kernels.registry")
                theirs = registry.load_kernels(list(map(Path, side.kernel_files)))
        except errors.InputError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {errors.first_line(error)}"
            raise errors.InputError(f"the kernels of {side.label} do not load ({cause}): fix them") from None
        self._kernels = [_adopt(kernel) for kernel in theirs if side.package or not kernel.is_built_in]
        self._settings |= {kernel.file: settings for kernel in self._kernels if not kernel.is_built_in}
        self._unloaded.clear()
        self._require_own_modules()

    @contextmanager
    def _active(self) -> Iterator[None]:
        """`import quantbench` means the side's."""
        if self._is_active or not self._side.package:
            yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _require_own_modules(self) -> None:
        """An editable install would have a revision time the working tree's code, and find no difference."""
        if not (foreign := self._side.foreign_root):
            return
        for name, module in list(sys.modules.items()):
            path = str(getattr(module, "__dict__", {}).get("__file__"))
            is_installed = "-packages/" in path or path.startswith(f"{sys.base_prefix}/lib")
            is_harness = name.partition(".")[0] in (_NAME, "__main__", "__mp_main__")
            if path.startswith(f"{foreign}/") and not is_installed and not is_harness:
                raise errors.InputError(
                    f"{self._side.label} imports {name} from the working tree, so it would not run its own code: "
                    "keep that module beside the kernel file, or at the repository's root or in src/"
                )

    def _swap(self) -> None:
        leaving = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == _NAME}
        sys.modules.update(self._modules)
        self._modules, self._is_active = leaving, not self._is_active

    def _import_package(self, folder: Path) -> None:
        spec = importlib.util.spec_from_file_location(_NAME, folder / "__init__.py")
        assert spec
        assert spec.loader
        sys.modules[_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_NAME])
        # Before any of its kernels is imported, so that what they raise is what we catch.
        for module in (sys.modules[_NAME], importlib.import_module(errors.__name__)):
            for name in ("InputError", "Unsupported", "KernelFault"):
                setattr(module, name, getattr(errors, name))
        # Its `CudaKernel` is a class of its own, in a module that has moved between revisions.
        if not isinstance(CudaKernel.launcher, Gpu) and (theirs := getattr(sys.modules[_NAME], "cuda_kernel", None)):
            sys.modules[theirs.__module__].CudaKernel.launcher = CudaKernel.launcher


def _adopt(theirs: Any) -> Kernel:
    """An older revision's kernels lack the newer fields, whose defaults say what it did."""

    def prepare(operands: object, target: str) -> Call:
        return theirs.prepare(_in_their_classes(operands), target)

    declared = {field.name: getattr(theirs, field.name) for field in fields(Declaration) if hasattr(theirs, field.name)}
    declared["dtype"] = theirs.dtype and str(theirs.dtype).removeprefix("torch.")
    if "backend_name" not in declared:  # the first release told a back end by the kernel's name
        declared["backend_name"] = backend_of(theirs.name) if theirs.is_built_in else OUTSIDE.name
    elif declared["backend_name"] not in BACKENDS:
        declared["backend_name"] = OUTSIDE.name
    declared.setdefault("overlaps", declared["backend_name"] == "cuda_overlapped")
    return Kernel(**declared, function=prepare)


def _in_their_classes(value: Any) -> Any:
    """The same tensors, so that a kernel that calls `layer.dequantize()` runs the side's."""
    if type(value) is tuple:
        return tuple(map(_in_their_classes, value))
    if not is_dataclass(value) or not type(value).__module__.startswith(f"{_NAME}."):
        return value
    theirs = getattr(importlib.import_module(type(value).__module__), type(value).__name__)
    names = [field.name for field in fields(theirs) if hasattr(value, field.name)]
    return theirs(**{name: _in_their_classes(getattr(value, name)) for name in names})
