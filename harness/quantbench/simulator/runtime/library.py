"""Building the stand-in, and loading it so that it wins over NVIDIA's libraries. Imports no torch."""

import ctypes
import os
import re
import runpy
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from quantbench.files.cache import cache_folder, cached_file
from quantbench.files.saving import staging_beside
from quantbench.kernels.cpp import build

_HEADERS = ("cuda.h", "cuda_runtime_api.h", "cublas_api.h", "cublasLt.h")
_FUNCTION = re.compile(
    r"(?:CUresult\s+CUDAAPI|cudaError_t\s+CUDARTAPI|cublasStatus_t\s+CUBLASWINAPI)\s+(\w+)"
    r"|#define\s+cu\w+\s+(?:__CUDA\w+\()?(cu\w+_v\d)"
)
_LINK_NAMES = ("libcuda.so.1", "libcuda.so", "libcudart.so")
# They build with our flags, which their caches cannot see, and tune by a clock that is not a GPU's.
_OTHERS_CACHES = ("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TILELANG_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE")


@cache
def cuda_wheel() -> Path | None:
    """The folder of the CUDA 13 libraries that came with torch. None on any other build of it."""
    torch = _folder_of("torch")
    wheel = torch.with_name("nvidia") / "cu13"
    is_for_13 = str(runpy.run_path(str(torch / "version.py"))["cuda"]).startswith("13.")
    return wheel if is_for_13 and (wheel / "include" / "cuda_runtime_api.h").exists() else None


@cache
def stand_in(target: str) -> ctypes.CDLL:
    """The first call must come before torch is imported."""
    wheel = cuda_wheel()
    assert wheel
    assert "torch" not in sys.modules, "NVIDIA's own runtime is loaded by now"
    path = _built(wheel / "include")
    links = str(_links_to(path))
    os.environ |= {
        "CUDA_VISIBLE_DEVICES": "0",
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # so that each storage is an allocation of its exact size
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its helpers would start without the stand-in
        "TRITON_LIBCUDA_PATH": links,
    }
    for variable in _OTHERS_CACHES:
        usual = cache_folder().with_name("quantbench-simulated") / variable.lower()
        os.environ[variable] = str(Path(os.environ.get(variable) or usual, f"simulated-{target}"))
    _append("NVCC_APPEND_FLAGS", " ", "-lineinfo -cudart shared")
    _append("CPLUS_INCLUDE_PATH", ":", str(wheel / "include"))  # torch's headers want cuBLAS's and cuSPARSE's
    _append("LIBRARY_PATH", ":", links)
    # Global and first, so its functions win over libcudart's. Its soname answers every later request for the driver.
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def _built(include: Path) -> Path:
    """Every function of the headers that core.cpp leaves out fails with its own name."""
    declared = "".join((include / header).read_text(errors="replace") for header in _HEADERS)
    names = sorted({first or second for first, second in _FUNCTION.findall(declared)})
    stubs = [f'extern "C" [[gnu::weak]] int {name}() {{ return qb_lacks("{name}"); }}' for name in names]
    source = "\n".join(['extern "C" int qb_lacks(const char*);', *stubs])
    rest = cached_file("rest.cpp", source, lambda path: path.write_text(source))
    crt = _folder_of("triton") / "backends" / "nvidia" / "include"  # for the few headers that come only with nvcc
    linking = f"-Wl,-soname,{_LINK_NAMES[0]},--as-needed"
    return build(Path(__file__).with_name("core"), ("-O1", f"-I{include}", f"-idirafter{crt}", linking, str(rest)))


def _links_to(library: Path) -> Path:
    """A folder in which a linker finds it under NVIDIA's names."""
    folder = library.with_name("stand-in")
    for name in _LINK_NAMES:
        with staging_beside(folder / name) as staging:
            (staging / name).symlink_to(library)
            (staging / name).replace(folder / name)
    return folder


def _append(variable: str, separator: str, value: str) -> None:
    os.environ[variable] = separator.join(filter(None, [os.environ.get(variable), value]))


def _folder_of(package: str) -> Path:
    spec = find_spec(package)
    assert spec, f"{package} is not installed"
    return Path(str(spec.origin)).parent
