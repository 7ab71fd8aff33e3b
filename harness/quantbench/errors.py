"""The exceptions that users see."""


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the fix."""


class Unsupported(Exception):
    """Raised by a kernel, while preparing or for one M, to skip the case with this reason."""


class CoresBusy(Unsupported):
    """Other processes left a kernel's threads no moment in which all had a core, so it has no true time."""


class NotSimulated(Unsupported):
    """The simulated GPU could not run a launch. The case is then neither right nor wrong, and never green."""


class KernelFault(AssertionError):
    """A kernel gave a wrong answer, or a time that cannot be true."""


class InterpreterError(KernelFault):
    """Triton's interpreter stopped. That is the kernel's fault only if the kernel does not compile either."""


class DeviceLost(KernelFault):
    """A kernel faulted on the GPU, which then runs nothing more in this process."""


class HazardWarning(UserWarning):
    """A kernel is silently wrong, or crashes, on what engines give it and the contract does not."""

    __module__ = "quantbench"


def first_line(error: BaseException) -> str:
    """A library's message, cut down to fit inside one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_refusal(error: BaseException) -> bool:
    """Ours, or that of pytest.skip and pytest.importorskip."""
    return isinstance(error, Unsupported) or type(error).__name__ == "Skipped"
