"""Whatever a user names is read up to a limit, even if it has no size and no end."""

import os
from pathlib import Path

import pytest

from quantbench import InputError
from quantbench.files import jsonfile
from quantbench.kernels.registry import load_kernels
from quantbench.models.capacity import engine_log
from quantbench.models.compare import inputs
from quantbench.models.language.texts import read_text
from quantbench.models.onnx.checker import vectors
from quantbench.results.gate.limits import read_tolerances

READERS = {
    "limits": lambda path: read_tolerances(path, Path()),
    "json": jsonfile.read_object,
    "report": lambda path: inputs.read_inputs([path]),
    "text": read_text,
    "log": engine_log.read_engine_log,
    "vectors": lambda path: vectors.read_vectors(path, None),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_device_without_end_is_refused_at_the_limit(reader, monkeypatch):
    for module in (jsonfile, inputs, engine_log):
        monkeypatch.setattr(module, "MAX_BYTES", 2**20)
    monkeypatch.setattr(vectors, "MAX_JSON_BYTES", 2**20)
    with pytest.raises(InputError, match=r"/dev/zero is over the (1|16) MiB limit"):
        READERS[reader](Path("/dev/zero"))


@pytest.mark.parametrize(
    ("reader", "content", "check"),
    [
        ("limits", b'"M1-" = "10%"', lambda read: read.by_pattern == {"M1-": 0.1}),
        ("json", b'{"a": 1}', lambda read: read == {"a": 1}),
        ("text", b"one\r\ntwo", lambda read: read == "one\ntwo"),
    ],
)
def test_a_pipe_is_read_once_and_whole(reader, content, check):
    out, into = os.pipe()
    os.write(into, content)
    os.close(into)
    assert check(READERS[reader](Path(f"/dev/fd/{out}")))
    os.close(out)


def test_a_kernel_file_has_a_limit_too(tmp_path):
    (tmp_path / "weights.py").touch()
    os.truncate(tmp_path / "weights.py", 2**30)
    with pytest.raises(InputError, match="over the 16 MiB limit for a kernel file"):
        load_kernels([tmp_path / "weights.py"])
