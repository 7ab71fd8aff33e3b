"""The timer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantbench.errors import InputError
from quantbench.runner.devices import Device, cpu_device, gpu_device
from quantbench.runner.timing.sampling import Measurement, collect
from quantbench.runner.timing.timers import Copies, Timing, make_timer


def time_call(
    function: Callable[..., Any], *inputs: Any, hot: bool = False, eager: bool = False, max_seconds: float = 0.2
) -> Measurement:
    """Time `function(*inputs)` where its tensors are, with a cold cache. `.seconds` is the median of `.samples`.

    `hot` leaves the cache alone. On a GPU, `eager` launches from Python and does not replay a graph.
    """
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    device = gpu_device() if any(tensor.is_cuda for tensor in tensors) else cpu_device(torch.get_num_threads())
    assert device
    timing = Timing(hot=hot, eager=eager, threads=torch.get_num_threads(), max_seconds=max_seconds)
    with torch.no_grad():
        timer = CallTimer(function, inputs, device, timing)
        return Measurement(collect(lambda: timer.sample()[0], timing))


class CallTimer:
    """Each call gets the same values, in buffers of the timer's, so a function may work in place."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], device: Device, timing: Timing) -> None:
        if not any(isinstance(value, Tensor) for value in inputs):
            raise InputError("none of the inputs is a tensor, so its device is unknown: pass its tensors as inputs")
        self._values = tuple(value.detach().to(device.torch_device) for value in inputs if isinstance(value, Tensor))
        self._buffers = tuple(value.clone() for value in self._values)
        buffers = iter(self._buffers)
        arguments = [next(buffers) if isinstance(value, Tensor) else value for value in inputs]
        # What the function holds on to cannot be copied. As one byte, it has the cache flushed before every call.
        copies = Copies(lambda _: lambda *_: function(*arguments), 1, device, timing.hot)
        copies.hot = False  # or a GPU would repeat the call on buffers that it has already changed
        self.timer = make_timer(device, copies, self._buffers, timing)
        self.sample()  # compiling and allocating must not be timed

    def sample(self) -> tuple[float, object]:
        for buffer, value in zip(self._buffers, self._values, strict=True):
            buffer.copy_(value)
        return self.timer.sample()
