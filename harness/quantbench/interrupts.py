"""SIGTERM, as a CI time limit sends it, ends a run as Ctrl-C does: what was measured is still saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    pass


@contextmanager
def terminating_gently() -> Iterator[None]:
    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # a second one must not cut the saving short
        raise Terminated("stopped by SIGTERM")

    with _handling_sigterm(terminate):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For the saving at the end of a run, which is about to exit anyway."""
    with _handling_sigterm(lambda *_: None):
        yield


@contextmanager
def _handling_sigterm(handler: Callable[..., None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # where Python takes no signals
        yield
        return
    before = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
