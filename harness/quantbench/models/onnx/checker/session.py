"""A model on ONNX Runtime's CPU provider, with the options that a deployment has by default."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from . import InputError
from .outline import read_outline

Arrays = dict[str, np.ndarray]
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}


class Input(NamedTuple):
    name: str
    shape: list[Any]  # each a number, a name or None
    dtype: np.dtype


class Session:
    def __init__(self, path: Path, threads: int = 1) -> None:
        self.outline = read_outline(path)
        self.name, self.threads = path.name, threads
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # its errors also arrive as exceptions
        # Sessions are timed in turns, and an idle one must not spin on the cores that the next needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(
                str(self.outline.path), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its exceptions share no narrower base
            raise CannotRun(f"ONNX Runtime {onnxruntime.__version__} cannot load {self.name}", error) from None
        self.inputs = [Input(tensor.name, tensor.shape, self._dtype(tensor)) for tensor in self._session.get_inputs()]
        types = {output.name: output.type for output in self._session.get_outputs()}
        self.outputs = [name for name, kind in types.items() if kind.startswith("tensor(") and "str" not in kind]
        if not (self.inputs and self.outputs):
            raise InputError(f"{self.name} has no input, or no output of numbers, so nothing can be compared")

    def run(self, inputs: Arrays) -> Arrays:
        try:
            return dict(zip(self.outputs, self._session.run(self.outputs, inputs), strict=True))
        except Exception as error:
            raise CannotRun(f"{self.name} does not run on these inputs", error) from None

    def _dtype(self, argument: Any) -> np.dtype:
        name = argument.type.removeprefix("tensor(").removesuffix(")")
        if (name := _NUMPY_NAMES.get(name, name)) not in np.sctypeDict or name == "bfloat16":
            raise InputError(f"{self.name} takes {argument.name} as {argument.type}: export it with numpy's types")
        return np.dtype(name)


class CannotRun(InputError):
    def __init__(self, what: str, error: Exception) -> None:
        reason = " ".join(str(error).split()).rpartition("Status Message: ")[2]
        super().__init__(f"{what} ({reason if len(reason) < 300 else '...' + reason[-300:]})")
