"""Building torch extensions for the simulated GPU, or saying why they cannot be."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from quantbench.errors import InputError

NEEDS_THE_CUDA_BUILD = "needs torch's CUDA 13 build where there is no GPU: pip install --force-reinstall torch"
_NEEDS_NVCC = "needs nvcc 13: put it on the PATH, or pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm]==13.0.*'"


def use_toolkit(wheel: Path) -> None:
    """Before torch.utils.cpp_extension is imported. `wheel` is the folder of NVIDIA's packages."""
    if home := _toolkit(wheel):
        os.environ["CUDA_HOME"] = home
    else:
        refuse_cuda_extensions(_NEEDS_NVCC)


def refuse_cuda_extensions(reason: str) -> None:
    from torch.utils import cpp_extension

    build = cpp_extension._jit_compile  # which `load` and `load_inline` both call

    def build_without_cuda(name: str, sources: Any, *arguments: Any, **options: Any) -> Any:
        listed = [sources] if isinstance(sources, str) else sources
        if any(str(source).endswith((".cu", ".cuh")) for source in listed):
            raise InputError(f"the CUDA extension {name} {reason}")
        return build(name, sources, *arguments, **options)

    cpp_extension._jit_compile = build_without_cuda


def _toolkit(wheel: Path) -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return home
    if not (nvcc := shutil.which("nvcc") or shutil.which("nvcc", path=wheel / "bin")):
        return None
    # torch would go by nvcc's path, which may be that of a wrapper script.
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True).stderr
    return os.path.normpath(top[1]) if (top := re.search(r"\bTOP=(.+)", plan)) else None
