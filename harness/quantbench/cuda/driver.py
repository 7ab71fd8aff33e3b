"""Launching on a real GPU, on torch's current stream, so that a CUDA graph captures it."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantbench.cuda.launch import CudaLaunch
from quantbench.cuda.nvrtc import Binary
from quantbench.errors import KernelFault, Unsupported


class Gpu:
    def architecture(self) -> str:
        if not torch.cuda.is_available() or torch.version.hip:
            raise Unsupported("a CUDA kernel needs an NVIDIA GPU: without one, `pytest -m sm120` checks it on the CPU")
        return "sm{}{}".format(*torch.cuda.get_device_capability())

    def run(self, launch: CudaLaunch) -> None:
        driver = _driver()
        function = _loaded(launch.binary, launch.shared_carveout, torch.cuda.current_device())
        values = [_bytes_of(launch, place) for place in range(len(launch.arguments))]
        addresses = np.array([value.ctypes.data for value in values], np.uint64)
        _checked(launch.name, driver.cuLaunchKernelEx(_configuration(launch), function, addresses.ctypes.data, 0))


def _driver() -> Any:
    try:
        return import_module("cuda.bindings.driver")
    except ImportError:
        raise Unsupported("cuda-bindings is not installed: install quantbench's `cuda` extra") from None


def _bytes_of(launch: CudaLaunch, place: int) -> np.ndarray:
    argument = launch.arguments[place]
    if not isinstance(argument, Tensor):
        return np.array([np.uint64(0) if argument is None else argument])
    if not argument.is_cuda:
        raise KernelFault(f"argument {place + 1} of {launch.name} is on {argument.device}: move it to the GPU")
    return np.array([argument.data_ptr()], np.uint64)


@cache
def _loaded(binary: Binary, shared_carveout: int | None, device: int) -> Any:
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
    return function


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
        raise KernelFault(f"the CUDA driver refused {name}: {status.name}")
    return values[0] if values else None
