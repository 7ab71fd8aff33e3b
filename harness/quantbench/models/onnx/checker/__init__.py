"""The core of `quantbench check`, which also runs as a script: `python checker MODEL --vectors FILE`.

This folder is copied to, or started in, environments that hold only onnxruntime and numpy on Python 3.10 or later.
So its files import nothing else, and import one another relatively.
"""

try:
    from quantbench.errors import InputError
except ImportError:

    class InputError(ValueError):  # type: ignore[no-redef]
        """Bad input. The message is one line that names the cause and the fix."""


__all__ = ["InputError"]
