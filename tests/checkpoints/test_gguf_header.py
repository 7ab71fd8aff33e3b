"""GGUF headers, against what the gguf package writes and reads."""

import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantbench import InputError
from quantbench.checkpoints.gguf.header import LongArray, is_gguf, read_gguf_header
from support.gguf_conversion import finish

SHAPES = {"Q4_0": (4, 64), "Q4_K": (3, 2, 256), "MXFP4": (5, 32), "F16": (3, 7), "F32": (9,)}


def write(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(2)
    writer.add_head_count_kv([2, 0])
    writer.add_token_list([f"t{number}" for number in range(4097)])
    for name, shape in SHAPES.items():
        kind = gguf.GGMLQuantizationType[name]
        writer.add_tensor(name, np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8), raw_dtype=kind)
    finish(writer)
    return path


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "whole.gguf")


def refused(path):
    with pytest.raises(InputError) as caught:
        read_gguf_header(path)
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_the_header_says_what_the_package_reads(tmp_path, order):
    header = read_gguf_header(write(tmp_path / "a.gguf", endianess=order))
    expected = [
        (t.name, SHAPES[t.name], t.tensor_type.name, t.n_bytes, t.data_offset)
        for t in gguf.GGUFReader(tmp_path / "a.gguf").tensors
    ]
    assert [(t.name, t.shape, t.type, t.nbytes, t.offset) for t in header.tensors.values()] == expected
    assert (header.setting("block_count"), header.setting("attention.head_count_kv")) == (2, [2, 0])
    assert header.metadata["tokenizer.ggml.tokens"] == LongArray(4097)
    assert header.is_big_endian == (order == gguf.GGUFEndian.BIG)


def test_any_part_of_a_split_file_stands_for_all(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    for part in parts:
        header = read_gguf_header(part)
        assert (header.path, list(header.tensors), header.architecture) == (parts[0], list(SHAPES), "llama")
    assert [tensor.path for tensor in header.tensors.values()] == [parts[i] for i in (1, 1, 2, 2, 3)]
    parts[2].write_bytes(parts[1].read_bytes())
    assert "do not belong together" in refused(parts[0])
    parts[2].unlink()
    assert "m-00003-of-00004.gguf is missing" in refused(parts[0])
    assert "one of 4 parts" in refused(parts[0].rename(tmp_path / "renamed.gguf"))


def test_a_type_that_the_package_does_not_know_is_sized_by_its_room(whole, tmp_path):
    entry = struct.pack("<3QI", 256, 2, 3, gguf.GGMLQuantizationType.Q4_K)
    (tmp_path / "fork").write_bytes(whole.read_bytes().replace(entry, entry[:-4] + struct.pack("<I", 137)))
    assert is_gguf(tmp_path / "fork")
    tensor = read_gguf_header(tmp_path / "fork").tensors["Q4_K"]
    assert (tensor.type, tensor.nbytes) == ("type 137", 6 * 144)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<html>Not found</html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:2000], "ends inside its header"),
        (lambda data: data[:-40], "cut short, and lacks F32"),
        (lambda data: data[:4] + b"\1\0\0\0" + data[8:], "version 1"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "the limit is 65536"),
        (lambda data: data.replace(struct.pack("<Q", 4097), struct.pack("<Q", 2**60)), "strings; the limit"),
        (lambda data: data.replace(b"F16", b"F32"), "F32 is there twice"),
    ],
)
def test_damage_is_named_in_one_line(whole, tmp_path, damage, cause):
    (tmp_path / "bad.gguf").write_bytes(damage(whole.read_bytes()))
    assert cause in refused(tmp_path / "bad.gguf")


@settings(max_examples=60)
@given(st.integers(-1700, 200), st.integers(0, 255))
def test_any_changed_byte_is_read_or_refused(whole, position, byte):
    data = bytearray(whole.read_bytes())
    data[position] = byte
    changed = whole.with_name("changed.gguf")
    changed.write_bytes(data)
    try:
        tensors = read_gguf_header(changed).tensors.values()
    except InputError:
        assert str(changed) in refused(changed)
    else:
        assert all(tensor.offset + tensor.nbytes <= len(data) for tensor in tensors)
