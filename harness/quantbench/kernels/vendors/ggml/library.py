"""ggml's C interface, from the libraries that llama-cpp-python builds. Its Python code is never imported."""

import ctypes
import re
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from itertools import count, takewhile
from pathlib import Path

import torch

from quantbench.errors import Unsupported, first_line
from quantbench.kernels.cpp import Signatures, declare

_PACKAGE, _OLDEST = "llama-cpp-python", "0.3.38"  # ggml aborts on a type that it does not know
_REBUILD = f"pip install --upgrade --force-reinstall --no-deps --no-cache-dir --no-binary {_PACKAGE} {_PACKAGE}"


class TensorType(IntEnum):
    F32 = 0
    Q4_0 = 2
    Q4_1 = 3
    Q8_0 = 8
    BF16 = 30
    MXFP4 = 39
    NVFP4 = 40
    F8_E4M3 = 43


class ContextSettings(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: Signatures = {
    "ggml_log_set": (None, [c_void_p, c_void_p]),
    "ggml_init": (c_void_p, [ContextSettings]),
    "ggml_free": (None, [c_void_p]),
    "ggml_new_tensor_2d": (c_void_p, [c_void_p, c_int, c_int64, c_int64]),
    "ggml_nbytes": (c_size_t, [c_void_p]),
    "ggml_get_data": (c_void_p, [c_void_p]),
    "ggml_mul_mat": (c_void_p, [c_void_p, c_void_p, c_void_p]),
    "ggml_mul_inplace": (c_void_p, [c_void_p, c_void_p, c_void_p]),
    "ggml_new_graph_custom": (c_void_p, [c_void_p, c_size_t, c_bool]),
    "ggml_build_forward_expand": (None, [c_void_p, c_void_p]),
    "ggml_backend_cpu_reg": (c_void_p, []),
    "ggml_backend_reg_dev_get": (c_void_p, [c_void_p, c_size_t]),
    "ggml_backend_reg_get_proc_address": (c_void_p, [c_void_p, c_char_p]),
    "ggml_backend_dev_supports_op": (c_bool, [c_void_p, c_void_p]),
    "ggml_backend_cpu_buffer_type": (c_void_p, []),
    "ggml_backend_buft_name": (c_char_p, [c_void_p]),
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p, [c_void_p, c_void_p]),
    "ggml_backend_buffer_free": (None, [c_void_p]),
    "ggml_backend_tensor_set": (None, [c_void_p, c_void_p, c_size_t, c_size_t]),
    "ggml_backend_cpu_init": (c_void_p, []),
    "ggml_backend_cpu_set_n_threads": (None, [c_void_p, c_int]),
    "ggml_backend_graph_compute": (c_int, [c_void_p, c_void_p]),
    "ggml_backend_free": (None, [c_void_p]),
    "ggml_cpu_has_avx2": (c_int, []),
    "ggml_cpu_has_avx512": (c_int, []),
}
_NO_LOG = CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)  # it reports each tensor that it repacks


@cache
def ggml() -> ctypes.CDLL:
    spec = find_spec("llama_cpp")
    if not spec or not spec.origin:
        raise Unsupported(f"{_PACKAGE} is not installed: pip install 'quantbench[ggml]'")
    if _numbers(version(_PACKAGE)) < _numbers(_OLDEST):
        raise Unsupported(f"{_PACKAGE} is older than {_OLDEST}: {_REBUILD}")
    try:
        library = declare(ctypes.CDLL(str(Path(spec.origin).parent / "lib" / "libggml-cpu.so")), _SIGNATURES)
    except (OSError, AttributeError) as error:
        raise Unsupported(f"ggml cannot be loaded ({first_line(error)}): {_REBUILD}") from None
    vectors = torch.backends.cpu.get_cpu_capability()
    if not {"AVX2": library.ggml_cpu_has_avx2(), "AVX512": library.ggml_cpu_has_avx512()}.get(vectors, True):
        raise Unsupported(f"ggml was built without this CPU's {vectors}, so it is no fair peer: {_REBUILD}")
    library.ggml_log_set(_NO_LOG, None)
    return library


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)]


def cpu_device() -> int:
    return ggml().ggml_backend_reg_dev_get(ggml().ggml_backend_cpu_reg(), 0)


def weight_buffer_types() -> list[int]:
    """In the order in which llama.cpp tries them: those that repack for this CPU, and then the plain one."""
    address = ggml().ggml_backend_reg_get_proc_address(
        ggml().ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
    )
    extras = CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(cpu_device())  # ends with null
    return [*takewhile(bool, (extras[index] for index in count())), ggml().ggml_backend_cpu_buffer_type()]
