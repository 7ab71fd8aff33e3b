"""The simulated GPU behind CUDA's own API. core/core.cpp calls the method `_on_WHAT` for each thing that it asks."""

import atexit
import ctypes
import inspect
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import torch

from quantbench.errors import KernelFault, NotSimulated
from quantbench.kernels.nvrtc.compiler import Binary
from quantbench.kernels.triton.settings import SETTINGS
from quantbench.operations.memory import host_bytes
from quantbench.simulator.compiler_figures import SHARED_LIMITS, Figures, GridLaunch
from quantbench.simulator.counting import note_operator
from quantbench.simulator.cuda_launches import figures_of, usage_of
from quantbench.simulator.extensions import use_toolkit
from quantbench.simulator.gpu import PtxLaunch, SimulatedGpu, Work
from quantbench.simulator.new_memory import fill_with_nan
from quantbench.simulator.ptx import Allocation, describe
from quantbench.simulator.ptx.faults import readable
from quantbench.simulator.ptx.loading import variable_memory
from quantbench.simulator.ptx.tensor_maps import TiledMap
from quantbench.simulator.runtime.aten import divert_operators
from quantbench.simulator.runtime.attributes import DEFAULT_SHARED_BYTES, device_attributes, resident_blocks
from quantbench.simulator.runtime.cublas import BlasMatrix, product
from quantbench.simulator.runtime.images import DeviceCode, code_in, image_at
from quantbench.simulator.runtime.library import cuda_wheel, stand_in

_INVALID_VALUE, _LAUNCH_FAILURE = 1, 719
# Attributes of a function, as the driver numbers them. The runtime's that can be set have the same numbers.
_MOST_THREADS, _STATIC_SHARED, _CONSTANT, _LOCAL, _REGISTERS, _PTX_VERSION, _BINARY_VERSION = range(7)
_DYNAMIC_SHARED, _LAST_OF_CUDA_13_0 = 8, 15

_Question = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64))


class RuntimeGpu(SimulatedGpu):
    """A function is known by its image, which is the address of a fat binary or a module's handle, and its name."""

    place = "cuda:0"

    def __init__(self, target: str) -> None:
        self._library = library = stand_in(target)
        super().__init__(target)
        self._recording: list[Work] = []
        self._graphs: dict[int, list[Work]] = {}
        self._modules: dict[int, bytes] = {}
        self._shared_limits: dict[tuple[int, int], int] = {}
        self._variables: set[Allocation] = set()  # whose addresses host code has
        self._code = cache(self._read_code)
        library.qb_find.restype, library.qb_find.argtypes = ctypes.c_uint64, [ctypes.c_uint64, ctypes.c_void_p]
        for attribute, value in device_attributes(target).items():
            library.qb_set_attribute(attribute, value)
        self._callback = _Question(self._answer)
        library.qb_connect(self._callback, f"Simulated {target}".encode(), ctypes.c_size_t(host_bytes()))
        atexit.register(library.qb_disconnect)  # torch frees its graphs after Python has ended
        use_toolkit(Path(str(cuda_wheel())))
        divert_operators(self)

    @property
    def is_capturing(self) -> bool:
        return bool(self._graphs) and torch.cuda.is_current_stream_capturing()

    def enqueue(self, work: Work) -> None:
        self._on_stream(self.is_capturing, work)

    def allocation_at(self, address: int) -> Allocation | None:
        size = ctypes.c_size_t()
        if start := self._library.qb_find(address, ctypes.byref(size)):
            return Allocation(start, size.value)
        return next((found for found in self._variables if 0 <= address - found.start < found.size), None)

    def event_milliseconds(self) -> float:
        """The host's clock, since a library that tunes itself wants some answer."""
        return time.monotonic() * 1e3

    def raise_fault(self) -> None:
        if self._fault:
            self._library.qb_set_fault(0)
        super().raise_fault()

    def _answer(self, what: bytes, values: Any) -> int:
        method = getattr(self, f"_on_{what.decode()}")
        try:
            with self.keeping_faults():
                return method(*values[: _parameter_count(method)]) or 0
        except BaseException as error:  # ctypes would print it, and return at random
            self.keep_fault(error)
            self._library.qb_set_message(str(error).encode())
            self._library.qb_set_fault(_LAUNCH_FAILURE)
            return _LAUNCH_FAILURE

    def _on_stream(self, is_captured: int, work: Work) -> None:
        if is_captured:
            self._recording.append(work)
        else:
            work()

    def _other_work(self, is_captured: int, work: Work) -> None:
        """Anything but a kernel, such as a copy or an event. No launch overlaps it, or what came before."""
        self.begin_other_work()
        self._on_stream(is_captured, partial(self._run_other_work, work))

    def _run_other_work(self, work: Work) -> None:
        work()
        self.end_other_work()

    def _on_lack(self, name: int) -> None:
        raise NotSimulated(f"the simulated GPU lacks {ctypes.string_at(name).decode()}")

    def _on_export_table(self) -> None:
        raise NotSimulated("a library has a CUDA runtime of its own linked in: link it with -cudart shared")

    def _on_new_memory(self, start: int, size: int) -> None:
        fill_with_nan(start, size)

    def _on_synchronize(self) -> None:
        self._other_work(False, lambda: None)

    def _on_event(self, is_captured: int, to: int) -> None:
        self._other_work(is_captured, lambda: None)
        ctypes.c_double.from_address(to).value = self.event_milliseconds()

    def _on_capture(self, graph: int) -> None:
        self._recording = self._graphs[graph] = []

    def _on_forget(self, graph: int) -> None:
        self._graphs.pop(graph).clear()

    def _on_nodes(self, graph: int, count: int) -> None:
        ctypes.c_size_t.from_address(count).value = len(self._graphs[graph])

    def _on_replay(self, is_captured: int, graph: int) -> None:
        for work in (self.end_other_work, *self._graphs[graph], self.end_other_work):
            self._on_stream(is_captured, work)

    def _on_copy(self, is_captured: int, to: int, source: int, size: int) -> None:
        self._require_room("a copy", size, to, source)
        self._on_stream(is_captured, partial(note_operator, "cudaMemcpy", 2 * size))
        self._other_work(is_captured, partial(ctypes.memmove, to, source, size))

    def _on_fill(self, is_captured: int, to: int, byte: int, size: int) -> None:
        self._require_room("a memset", size, to)
        self._on_stream(is_captured, partial(note_operator, "cudaMemset", size))
        self._other_work(is_captured, partial(ctypes.memset, to, byte, size))

    def _on_product(self, is_captured: int, fields: int, compute_type: int, alpha: int, beta: int) -> None:
        a, b, c = map(BlasMatrix._make, (ctypes.c_int64 * len(BlasMatrix._fields) * 3).from_address(fields))
        for matrix in (a, b, c):
            self._require_room("a matrix for cuBLAS", matrix.nbytes, matrix.address)
        self._on_stream(is_captured, partial(note_operator, "cuBLAS", a.nbytes + b.nbytes + c.nbytes))
        self._other_work(is_captured, product(a, b, c, compute_type, alpha, beta))

    def _on_variable(self, image: int, name: int, to: int) -> None:
        binary = self._binary(image, name)
        self._variables.add(found := Allocation(*variable_memory(binary.ptx, binary.entry).buffer_info()))
        ctypes.c_void_p.from_address(to).value = found.start

    def _require_room(self, what: str, size: int, *addresses: int) -> None:
        for address in addresses:
            found = self._view_or_allocation(self._inputs, address)
            if found and address + size > found.start + found.size:
                raise KernelFault(f"{what} of {size} bytes passes the end of a tensor of {found.size}")

    def _on_tensor_map(
        self, to: int, data_type: int, rank: int, address: int, dims: int, strides: int, box: int, steps: int,
        interleave: int, swizzle: int, fill: int,
    ) -> None:  # fmt: skip
        wide = (_array(ctypes.c_uint64, dims, rank), _array(ctypes.c_uint64, strides, rank - 1))
        narrow = (_array(ctypes.c_uint32, box, rank), _array(ctypes.c_uint32, steps, rank))
        encoded = TiledMap(data_type, address, *wide, *narrow, interleave, swizzle, fill).encoded()
        ctypes.memmove(to, encoded, len(encoded))

    def _on_load(self, module: int, image: int) -> None:
        self._modules[module] = image_at(image)

    def _on_load_file(self, module: int, path: int) -> None:
        self._modules[module] = Path(ctypes.string_at(path).decode()).read_bytes()

    def _read_code(self, image: int) -> DeviceCode:
        return code_in(self._modules.get(image) or image_at(image), int(self.target[2:]))

    def _binary(self, image: int, name: int) -> Binary:
        if not name:
            raise NotSimulated("a kernel or a variable is used that nothing registered with the simulated GPU")
        entry, code = ctypes.string_at(name).decode(), self._code(image)
        if not code.ptx:
            raise NotSimulated(f"{readable(entry)} comes with no PTX for {self.target}: build it with -lineinfo")
        return Binary(ptx=code.ptx, cubin=code.cubin, entry=entry)

    def _usage(self, binary: Binary) -> tuple[int, int]:
        """Registers and spilled bytes, which only machine code has."""
        if not binary.cubin:
            raise NotSimulated(f"{readable(binary.entry)} has no machine code for {self.target}: build it for that")
        return usage_of(binary, self.target)[:2]

    def _most_dynamic_bytes(self, image: int, name: int) -> int:
        binary = self._binary(image, name)
        static_bytes = describe(binary.ptx, binary.entry).static_shared_bytes
        return self._shared_limits.get((image, name), DEFAULT_SHARED_BYTES - static_bytes)

    def _on_get(self, image: int, name: int, attribute: int, to: int) -> None:
        binary = self._binary(image, name)
        function, (registers, spills) = describe(binary.ptx, binary.entry), self._usage(binary)
        answers = {
            _MOST_THREADS: function.most_threads,
            _STATIC_SHARED: function.static_shared_bytes,
            _CONSTANT: 0,
            _LOCAL: spills,
            _REGISTERS: registers,
            **dict.fromkeys((_PTX_VERSION, _BINARY_VERSION), int(self.target[2:])),
            _DYNAMIC_SHARED: self._most_dynamic_bytes(image, name),
        }
        if attribute not in answers:
            raise NotSimulated(f"the simulated GPU lacks attribute {attribute} of a function")
        ctypes.c_int.from_address(to).value = answers[attribute]

    def _on_set(self, image: int, name: int, attribute: int, value: int) -> int:
        """A refusal is no fault, since host code may try less."""
        if attribute != _DYNAMIC_SHARED:
            return _INVALID_VALUE if attribute > _LAST_OF_CUDA_13_0 else 0  # Triton tries one, and then falls back
        binary, most = self._binary(image, name), SHARED_LIMITS[self.target]
        if value + describe(binary.ptx, binary.entry).static_shared_bytes > most:
            message = f"{readable(binary.entry)} asks for {value} bytes of shared memory, and {self.target} has {most}"
            self._library.qb_set_message(message.encode())
            return _INVALID_VALUE
        self._shared_limits[image, name] = value
        return 0

    def _on_occupancy(self, image: int, name: int, threads: int, dynamic_bytes: int, to: int) -> None:
        binary = self._binary(image, name)
        shared_bytes = dynamic_bytes + describe(binary.ptx, binary.entry).static_shared_bytes
        blocks = resident_blocks(self.target, threads, self._usage(binary)[0], shared_bytes)
        ctypes.c_int.from_address(to).value = blocks

    def _on_launch(
        self,
        image: int,
        name: int,
        is_captured: int,
        pointers: int,
        shared_bytes: int,
        sizes: int,
        overlaps: int,
        is_cooperative: int,
    ) -> None:
        binary, extents = self._binary(image, name), _array(ctypes.c_uint32, sizes, 9)
        function, (grid, block, cluster) = describe(binary.ptx, binary.entry), (extents[:3], extents[3:6], extents[6:])
        if shared_bytes > (most := self._most_dynamic_bytes(image, name)):
            raise KernelFault(
                f"{function.name} is launched with {shared_bytes} bytes of dynamic shared memory, and may have {most}: "
                "raise cudaFuncAttributeMaxDynamicSharedMemorySize"
            )
        places = _array(ctypes.c_void_p, pointers, len(function.parameter_sizes))
        arguments = list(map(ctypes.string_at, places, function.parameter_sizes))
        if binary.cubin:
            figures = figures_of(function.name, binary, block, shared_bytes, self.target)
            self.seen.append(GridLaunch(figures, grid, self._largest_allocation(arguments), "CUDA"))
            if is_cooperative:
                self._require_residence(figures, grid, block)
        launch = PtxLaunch(binary.ptx, binary.entry, grid, block, arguments, shared_bytes, cluster)
        launch = replace(launch, overlaps=bool(overlaps), is_cooperative=bool(is_cooperative))
        self.launch(launch, partial(self._on_stream, is_captured))

    def _require_residence(self, figures: Figures, grid: list[int], block: list[int]) -> None:
        on_one = resident_blocks(self.target, prod(block), figures.registers, figures.shared_bytes)
        if prod(grid) > (most := on_one * SETTINGS[self.target].processors):
            raise KernelFault(f"a cooperative launch has {prod(grid)} blocks, and {most} fit at once: launch fewer")

    def _largest_allocation(self, arguments: list[bytes]) -> int:
        words = (raw[at : at + 8] for raw in arguments for at in range(0, len(raw) - 7, 8))
        found = (self.allocation_at(int.from_bytes(word, "little")) for word in words)
        return max((allocation.size for allocation in found if allocation), default=0)


@cache
def _parameter_count(method: Callable[..., object]) -> int:
    return len(inspect.signature(method).parameters)


def _array(element: Any, address: int, count: int) -> list[int]:
    return list((element * count).from_address(address)) if count else []
