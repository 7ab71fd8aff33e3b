"""The limits of the machine that sends the requests. None of them is ever counted against the server."""

import errno
import os
import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from quantbench.errors import InputError

_WANTED_FILES = 10_240  # the most that macOS grants
_SPARE_FILES = 16  # for the event loop, name look-ups and imports
_BY_ERRNO = {
    errno.EMFILE: "its limit on open files: raise `ulimit -n`",
    errno.ENFILE: "the system's limit on open files: raise fs.file-max",
    errno.ENOBUFS: "its limit on socket buffers: free memory",
    errno.ENOMEM: "its limit on memory: free some",
}
_NO_PORT = (errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.EAGAIN)


def allow_connections(count: int) -> None:
    """Raises the soft limit on open files, which is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    soft = max(soft, _WANTED_FILES if hard == resource.RLIM_INFINITY else min(_WANTED_FILES, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    if (needed := len(os.listdir("/dev/fd")) + count + _SPARE_FILES) > soft:  # noqa: PTH208 - only counted
        raise InputError(
            f"concurrency {count} needs {needed} open files, and this client's hard limit on open files is {soft}: "
            "raise `ulimit -Hn`, or lower the concurrency"
        )


@contextmanager
def naming_thread_limit() -> Iterator[None]:
    """Around asyncio.run, which looks a host's name up in a thread."""
    try:
        yield
    except (RuntimeError, ExceptionGroup) as error:
        if "start new thread" not in repr(error):
            raise
        raise own_limit("its limit on threads: raise `ulimit -u`, give the server's IP address") from None


def own_limit(limit: str) -> InputError:
    return InputError(f"this client, not the server, has reached {limit}, or lower the concurrency")


def limit_behind(causes: Sequence[BaseException]) -> str | None:
    """`causes` has one error for each of the host's addresses."""
    numbers = [getattr(cause, "errno", None) for cause in causes]
    # All, since a machine without IPv6 says the same of ::1.
    if all(number in _NO_PORT for number in numbers):
        return "its limit on local ports: wait a minute, widen net.ipv4.ip_local_port_range"
    return next((_BY_ERRNO[number] for number in numbers if number in _BY_ERRNO), None)
