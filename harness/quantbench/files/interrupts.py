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

    with _handling(signal.SIGTERM, terminate):
        yield


@contextmanager
def uninterrupted() -> Iterator[list[int]]:
    """For the saving at the end of a run, which is about to exit anyway. Yields the signals that were passed over."""
    arrived: list[int] = []

    def note(number: int, _: object) -> None:
        arrived.append(number)

    with _handling(signal.SIGTERM, note), _handling(signal.SIGINT, note):
        yield arrived


@contextmanager
def interrupted_only_afterwards() -> Iterator[None]:
    with uninterrupted() as arrived:
        yield
    for number in arrived:
        signal.raise_signal(number)


@contextmanager
def _handling(number: signal.Signals, handler: Callable[..., None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # where Python takes no signals
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)
