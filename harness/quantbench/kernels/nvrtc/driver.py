"""Launching on a real GPU, on torch's current stream, so that a CUDA graph captures it."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantbench.errors import KernelFault, Unsupported
from quantbench.kernels.nvrtc.compiler import Binary
from quantbench.kernels.nvrtc.launch import CudaLaunch

_ADVICE = {
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "its block needs too many registers: use fewer threads, or __launch_bounds__",
    "CUDA_ERROR_INVALID_CLUSTER_SIZE": "this GPU cannot hold its cluster: use fewer blocks or less shared memory",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "it is compiled for another GPU: leave the architecture out of its options",
    "CUDA_ERROR_INVALID_IMAGE": "the driver may be older than NVRTC: update it, or set QUANTBENCH_NVRTC",
}


class Gpu:
    def architecture(self) -> str:
        if not torch.cuda.is_available() or torch.version.hip:
            raise Unsupported("a CUDA kernel needs an NVIDIA GPU: without one, `pytest -m sm120` checks it on the CPU")
        _driver()  # so that whoever asks learns now that nothing can be launched
        return "sm{}{}".format(*torch.cuda.get_device_capability())

    def run(self, launch: CudaLaunch) -> None:
        driver, device = _driver(), torch.cuda.current_device()
        _enter_context(launch.name, device)
        function, most = _loaded(launch.binary, launch.shared_carveout, device)
        if launch.shared_bytes > most:
            raise KernelFault(
                f"{launch.name} asks for shared_mem={launch.shared_bytes}, and this GPU has room for {most}: use less"
            )
        values = [_bytes_of(launch, place) for place in range(len(launch.arguments))]
        addresses = np.array([value.ctypes.data for value in values], np.uint64)
        _checked(launch.name, driver.cuLaunchKernelEx(_configuration(launch), function, addresses.ctypes.data, 0))


@cache
def _driver() -> Any:
    try:
        return import_module("cuda.bindings.driver")
    except ImportError:
        raise Unsupported("cuda-bindings is not installed: install quantbench's `cuda` extra") from None


def _enter_context(name: str, device: int) -> None:
    """A thread has none until torch's runtime first works in it. torch's is the device's primary one."""
    driver = _driver()
    if not int(_checked(name, driver.cuCtxGetCurrent())):
        handle = _checked(name, driver.cuDeviceGet(device))
        _checked(name, driver.cuCtxSetCurrent(_checked(name, driver.cuDevicePrimaryCtxRetain(handle))))


def _bytes_of(launch: CudaLaunch, place: int) -> np.ndarray:
    argument = launch.arguments[place]
    if not isinstance(argument, Tensor):
        return np.array([np.uint64(0) if argument is None else argument])
    if not argument.is_cuda:
        raise KernelFault(f"argument {place + 1} of {launch.name} is on {argument.device}: move it to the GPU")
    return np.array([argument.data_ptr()], np.uint64)


@cache
def _loaded(binary: Binary, shared_carveout: int | None, device: int) -> tuple[Any, int]:
    """The function, and the most dynamic shared memory that it can have."""
    driver, name = _driver(), binary.entry
    attribute = driver.CUfunction_attribute
    module = _checked(name, driver.cuModuleLoadData(binary.cubin))
    function = _checked(name, driver.cuModuleGetFunction(module, name.encode()))
    static = _checked(name, driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the field
    most = properties.shared_memory_per_block_optin - static
    settings = {attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: most}
    if shared_carveout is not None:
        settings[attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = shared_carveout
    for setting, value in settings.items():
        _checked(name, driver.cuFuncSetAttribute(function, setting, value))
    return function, most


def _configuration(launch: CudaLaunch) -> Any:
    driver = _driver()
    config, attributes = driver.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_bytes
    config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    if launch.cluster != (1, 1, 1):
        attributes.append(cluster := driver.CUlaunchAttribute())
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster
    if launch.overlaps:
        attributes.append(overlap := driver.CUlaunchAttribute())
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _checked(name: str, result: tuple) -> Any:
    status, *values = result
    if int(status):
        advice = _ADVICE.get(status.name, "check its launch, or run it under compute-sanitizer")
        raise KernelFault(f"the CUDA driver refused {name} ({status.name}): {advice}")
    return values[0] if values else None
