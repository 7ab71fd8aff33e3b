"""The simulated GPU, passing for a real one. Its clock is made up, so none of its times may leave a test's folder."""

import torch

from quantbench.runner.timing import bandwidth, sampling
from quantbench.runner.timing.clocks import Clocks
from quantbench.simulator.runtime.bridge import RuntimeGpu
from support.card_kernels import KERNEL_MS, LAUNCH_MS

_L2_ATTRIBUTE, _L2_BYTES = 38, 2**14  # so small that a test's layer needs only a few copies
_HOLD_MS = 1.0
_WITHOUT_A_LAUNCH_MS = 100.0  # so long that the search for a ceiling ends at its first size


class MadeUpCard(RuntimeGpu):
    """Launches move its clock. torch's operators do not, unless nothing else lies between two events."""

    def __init__(self, target):
        super().__init__(target)
        self._library.qb_set_attribute(_L2_ATTRIBUTE, _L2_BYTES)
        self._now_ms = self._last_event_ms = 0.0
        self.reset()
        torch.cuda._sleep = lambda cycles: self.spend("hold", _HOLD_MS)
        bandwidth._LEAST_GPU_BYTES = 0
        sampling.read_clocks = lambda device: [Clocks(1500, 9000, 0x04)]  # a fake of NVML

    def reset(self):
        self.begin_case()
        self._library.qb_set_fault(0)
        self.log, self.launches = [], []  # all that the device did, by name; the launches among that
        self.milliseconds_of = lambda launch: KERNEL_MS

    def spend(self, name, milliseconds):
        self.log.append(name)
        self._now_ms += milliseconds

    def event_milliseconds(self):
        self.spend("event", _WITHOUT_A_LAUNCH_MS if self._now_ms == self._last_event_ms else 0)
        self._last_event_ms = self._now_ms
        return self._now_ms

    def launch(self, launch, enqueue=None):
        self._now_ms += LAUNCH_MS  # which a graph's replay does not pay
        super().launch(launch, enqueue)

    def _execute(self, launch, *settings):
        self.launches.append(launch)
        self.spend(launch.entry, self.milliseconds_of(launch))
        super()._execute(launch, *settings)
