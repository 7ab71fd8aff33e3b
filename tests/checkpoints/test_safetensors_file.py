"""Reading one tensor of a safetensors file, without mapping the file."""

import json
import resource
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantbench.checkpoints.safetensors_file import read_header, read_tensor
from support.one_layer import CODES, K, N, read
from support.samples import (
    DOWN_PROJ,
    random_weight,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_tensors_are_read_as_the_library_reads_them(tmp_path):
    tensors = {str(dtype): CODES.view(dtype).clone() for dtype in (torch.bfloat16, torch.int64, torch.float8_e4m3fn)}
    save_file(tensors | {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3)}, path := tmp_path / "a.safetensors")
    for (name, info), expected in zip(sorted(read_header(path).items()), sorted(load_file(path).items()), strict=True):
        found, expected = read_tensor(path, name, info), expected[1]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert torch.equal(found.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))
    assert torch.equal(read_tensor(path, "", read_header(path)["torch.int64"], 7), CODES[7].view(torch.int64))


def test_a_file_larger_than_memory_is_read_a_tensor_at_a_time(tmp_path):
    weight, hole = random_weight(N, K), 2**38
    entries = {
        "huge": {"dtype": "U8", "shape": [hole], "data_offsets": [0, hole]},
        f"{DOWN_PROJ}.weight": {"dtype": "F32", "shape": [N, K], "data_offsets": [hole, hole + weight.nbytes]},
    }
    header = json.dumps(entries).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(hole, 1)
        file.write(weight.numpy().tobytes())
    limits, used = resource.getrlimit(resource.RLIMIT_AS), int(Path("/proc/self/statm").read_text().split()[0])
    room = hole // 4  # too little to map the file, and enough for a stack and an arena on each of many cores
    resource.setrlimit(resource.RLIMIT_AS, (used * resource.getpagesize() + room, limits[1]))
    try:
        assert torch.equal(read(tmp_path).dequantize(), weight)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        (tmp_path / "model.safetensors").unlink()
