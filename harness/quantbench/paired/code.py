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
from quantbench.formats.linear import Linear
from quantbench.kernels.registry import Call, Kernel, slow
from quantbench.paired.sides import Side

_NAME = "quantbench"


class Code:
    def __init__(self, side: Side) -> None:
        self._side = side
        self._modules: dict[str, ModuleType] = {}  # the side's quantbench, while ours is in sys.modules
        self._is_active = False
        # What a kernel imports, opens by a relative path or compiles must be this side's too.
        roots = [side.root, f"{side.root}/src"] if side.root else []
        sys.path[:0] = [*(str(Path(file).parent) for file in side.kernel_files), *roots]
        (here := side.own_copy(Path.cwd())).mkdir(parents=True, exist_ok=True)
        os.chdir(here)
        os.environ["TORCH_EXTENSIONS_DIR"] = f"{side.scratch}/extensions"
        with self.active():
            if side.package:
                self._import_package(Path(side.package))
            registry = importlib.import_module(f"{_NAME}.kernels.registry")
            theirs = registry.load_kernels(list(map(Path, side.kernel_files)))
        self.kernels = {each.name: self._adopt(each) for each in theirs if side.package or not each.is_built_in}
        self.require_own_modules()

    @contextmanager
    def active(self) -> Iterator[None]:
        """`import quantbench` means the side's, and its exceptions become ours."""
        if self._is_active or not self._side.package:
            yield
            return
        self._swap()
        try:
            yield
        except Exception as error:
            if type(error).__module__ == errors.__name__ and hasattr(errors, type(error).__name__):
                raise getattr(errors, type(error).__name__)(str(error)) from None
            raise
        finally:
            self._swap()

    def require_own_modules(self) -> None:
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

    def _adopt(self, theirs: Any) -> Kernel:
        def prepare(layer: Linear, target: str) -> Call:
            with self.active():
                return theirs.prepare(_in_their_classes(layer), target)

        prepare.__name__ = theirs.name
        function = slow(prepare) if theirs.is_slow else prepare
        return Kernel(function, theirs.formats, theirs.targets, theirs.dtype, theirs.activations)


def _in_their_classes(value: Any) -> Any:
    """The same tensors, so that a kernel that calls `layer.dequantize()` runs the side's."""
    if type(value) is tuple:
        return tuple(map(_in_their_classes, value))
    if not is_dataclass(value):
        return value
    theirs = getattr(importlib.import_module(type(value).__module__), type(value).__name__)
    names = [field.name for field in fields(theirs) if hasattr(value, field.name)]
    return theirs(**{name: _in_their_classes(getattr(value, name)) for name in names})
