"""The process-wide settings that a kernel may change. They hold for that kernel, and for nothing else."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import Any

import torch

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # read it, and write it

_VARIABLE = "$"


def _flag(path: str) -> Setting:
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, torch.backends)
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)  # even "cpu" slows every call of torch


# Writing one may change those after it, and never those before.
_FLAGS = (
    "cudnn.allow_tf32",
    *(f"{owner}fp32_precision" for owner in ("", "cudnn.", "mkldnn.", "cuda.matmul.", "mkldnn.matmul.")),
    *(f"{owner}.{part}.fp32_precision" for owner in ("cudnn", "mkldnn") for part in ("conv", "rnn")),
    *(f"cuda.matmul.allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    "cuda.matmul.allow_fp16_accumulation",
    *(f"{owner}.{name}" for owner in ("cudnn", "mkldnn") for name in ("enabled", "deterministic")),
    "cudnn.benchmark",
    "quantized.engine",
)
_SETTINGS: dict[str, Setting] = {
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{path: _flag(path) for path in _FLAGS},
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (torch.get_default_device, _set_default_device),
    "deterministic": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "blas": (torch.backends.cuda.preferred_blas_library, torch.backends.cuda.preferred_blas_library),
    "denormals": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    **{
        f"{place} autocast": (partial(torch.is_autocast_enabled, place), partial(torch.set_autocast_enabled, place))
        for place in ("cpu", "cuda")
    },
    "folder": (os.getcwd, os.chdir),
}
if sys.platform == "linux":
    _SETTINGS["cores"] = (partial(os.sched_getaffinity, 0), partial(os.sched_setaffinity, 0))


class OwnSettings:
    """What one kernel, or one kernel file, has changed."""

    def __init__(self, inherited: "OwnSettings | None" = None) -> None:
        self._changes: dict[str, Any] = dict(inherited._changes) if inherited else {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        outer = _read_all()
        _write_all(outer | self._changes)
        try:
            yield
        finally:
            now = _read_all()
            self._changes = {name: now.get(name) for name in outer | now if now.get(name) != outer.get(name)}
            _write_all(outer)


def _read(name: str) -> Any:
    with suppress(RuntimeError, OSError):  # torch refuses its old TF32 flags once the new ones disagree with them
        return _SETTINGS[name][0]()
    return None


def _read_all() -> dict[str, Any]:
    return {name: _read(name) for name in _SETTINGS} | {_VARIABLE + name: value for name, value in os.environ.items()}


def _write_all(wanted: dict[str, Any]) -> None:
    for name, (_, write) in _SETTINGS.items():
        if wanted[name] is not None and _read(name) != wanted[name]:
            write(wanted[name])
    for name in {*os.environ, *(name[1:] for name in wanted if name.startswith(_VARIABLE))}:
        if (value := wanted.get(_VARIABLE + name)) is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value
