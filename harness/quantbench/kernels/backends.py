"""The back ends: who built a kernel's code, and what follows from that. Nothing is inferred from a kernel's name."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from quantbench.errors import Unsupported, first_line


@dataclass(frozen=True)
class Backend:
    name: str
    packages: tuple[str, ...]  # their versions are saved with each run
    # Raises Unsupported if it cannot run here. Its time is not held against --case-timeout.
    load: Callable[[], object] = lambda: None
    compiler: str | None = None  # what compiles and runs its launches without a GPU
    optional_module: str | None = None  # where it is not installed, the kernels have no cases, and `doctor` names them
    is_opt_in: bool = False  # its kernels have cases only if -k names them, with the last word of this back end's name
    takes_minutes: bool = False  # to compile or to tune, so `doctor` tries its kernels only if asked to

    @property
    def is_absent(self) -> bool:
        return bool(self.optional_module and not find_spec(self.optional_module))


def _importing(*modules: str) -> Callable[[], None]:
    def load() -> None:
        for module in modules:
            if not find_spec(module):
                raise Unsupported(f"{module} is not installed")
            import_module(module)

    return load


def _optional(module: str, package: str, is_slow: bool = False) -> Backend:
    """Someone else's kernels, which run where their package is installed. `is_slow` if it compiles for minutes."""

    def load() -> None:
        try:
            import_module(module)
        except (ImportError, OSError) as error:  # as when it was built for another torch or CUDA
            raise Unsupported(f"{package} cannot be imported ({first_line(error)})") from None

    return Backend(module, (package,), load, optional_module=module, is_opt_in=is_slow, takes_minutes=is_slow)


def _native_core() -> object:
    return import_module(f"{__package__}.native.library").default_core()


def _ggml() -> object:
    return import_module(f"{__package__}.vendors.ggml.library").ggml()


OUTSIDE = Backend("outside", ("torch", "triton"), compiler="triton")  # whether it uses Triton shows when it runs
_TORCH = Backend("torch", ("torch",))
_ONNX_RUNTIME = Backend("onnxruntime", ("onnxruntime", "onnx"), _importing("onnxruntime", "onnx"))
_NATIVE = Backend("native", ("quantbench",), _native_core)
_GGML = Backend("ggml", ("llama-cpp-python",), _ggml, optional_module="llama_cpp", is_opt_in=True)
_CUDA_PACKAGES = ("quantbench", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
_FLASHINFER = _optional("flashinfer", "flashinfer-python", is_slow=True)

# Each module of this package that registers kernels -> their back end. Cases run in this order.
BUILT_IN = {
    "native": _NATIVE,
    "torch.linear_cpu": _TORCH,
    "ort.linear": _ONNX_RUNTIME,
    "vendors.ggml": _GGML,
    "ort.moe": _ONNX_RUNTIME,
    "native.moe": _NATIVE,
    "torch.decode_matmul": _TORCH,
    "cuda": Backend("cuda", _CUDA_PACKAGES, compiler="cuda"),
    "cuda.overlapped": Backend("cuda_overlapped", _CUDA_PACKAGES, compiler="cuda", is_opt_in=True),
    "triton": Backend("triton", ("triton",), _importing("triton"), compiler="triton"),
    "torch.linear_gpu": _TORCH,
    "torch.moe": _TORCH,
    "torch.attention": _TORCH,
    "vendors.flashinfer_attention": _FLASHINFER,
    "vendors.tensorrt": _optional("tensorrt_llm", "tensorrt_llm"),
    "vendors.vllm": _optional("vllm", "vllm"),
    "vendors.flashinfer_linear": _FLASHINFER,
    "vendors.gemlite": _optional("gemlite", "gemlite", is_slow=True),
}
BACKENDS = {backend.name: backend for backend in (*BUILT_IN.values(), OUTSIDE)}
