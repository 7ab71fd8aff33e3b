"""A fake of the parts of torch.cuda that the timer uses. Its tensors are on the CPU and its clock is made up."""

from contextlib import contextmanager

import torch

from quantbench.runner.devices import Device

FAKE_GPU = Device("sm90", "fake", "sm90", 2**20, "cpu")
LAUNCH_MS = 0.01


class FakeCuda:
    def __init__(self, monkeypatch):
        self.now_ms = 0.0
        self.log = []
        self._capturing = None
        fake = self

        class Event:
            def __init__(self, enable_timing):
                self.done = False

            def record(self):
                self.at, self.done = fake.now_ms, False
                fake.log.append("event")

            def synchronize(self):
                self.done = True

            def elapsed_time(self, end):
                assert end.done, "read before the device reached it"
                return end.at - self.at

        class Graph(list):
            def replay(self):
                for work in self:
                    work()

        names = {"Event": Event, "CUDAGraph": Graph, "graph": self._capture, "synchronize": self.synchronize}
        names |= {"current_stream": lambda: "stream", "set_stream": lambda stream: None}
        for name, value in (names | {"_sleep": lambda cycles: self.run("hold", 1.0)}).items():
            monkeypatch.setattr(torch.cuda, name, value)

    @contextmanager
    def _capture(self, graph):
        self._capturing = graph
        try:
            yield
        finally:
            self._capturing = None

    def synchronize(self):
        if self._capturing is not None:
            raise RuntimeError("operation not permitted when stream is capturing")

    def run(self, name, milliseconds):
        self.log.append(name)
        self.now_ms += milliseconds

    def launch(self, name, milliseconds, effect=lambda: None, side_stream=False):
        """Under capture, work on the current stream is only noted down. Launched from Python, it costs extra."""

        def work():
            self.run(name, milliseconds)
            effect()

        if self._capturing is not None and not side_stream:
            self._capturing.append(work)
        else:
            self.now_ms += LAUNCH_MS
            work()
