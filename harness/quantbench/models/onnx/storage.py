"""Loading a model with its external data, and replacing such a pair of files in one step."""

import fcntl
import glob
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from onnx.inliner import inline_local_functions

from quantbench.errors import InputError
from quantbench.models.onnx.checker.outline import Outline, read_outline
from quantbench.models.onnx.graphs import graphs_in

MAX_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph
_SMALLEST_EXTERNAL = 1024  # shape inference cannot read a constant that is external
_ALIGNMENT = 64
_DIGEST_LENGTH = 12


def load_skeleton(source: Outline) -> ModelProto:
    model = onnx.load(source.path, format="protobuf", load_external_data=False)
    return inline_local_functions(model) if model.functions else model


def load_model(source: Outline) -> ModelProto:
    """onnx.load refuses a data file that is a link, and a Hugging Face cache holds nothing else."""
    model = load_skeleton(source)
    for tensor in filter(uses_external_data, _tensors(model)):
        place = ExternalDataInfo(tensor)
        with (source.path.parent / place.location).open("rb") as file:
            file.seek(place.offset or 0)
            tensor.raw_data = file.read(place.length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model


def write_model(model: ModelProto, path: Path, external: bool) -> None:
    """This uses up `model`. A data file is named for its content, so it never replaces one that another model needs."""
    large = [(tensor, size) for tensor in _tensors(model) if (size := len(tensor.raw_data)) >= _SMALLEST_EXTERNAL]
    if large and (external or sum(size for _, size in large) > MAX_INLINE_BYTES):
        digest, offsets, unnamed = hashlib.sha256(), [], path.with_name(f"{path.name}.data")
        with unnamed.open("wb") as file:
            for tensor, _ in large:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offsets.append(file.tell())
                file.write(content := tensor.raw_data)
                digest.update(b"%d:" % len(content) + content)
        data = unnamed.rename(path.with_name(f"{path.name}.{digest.hexdigest()[:_DIGEST_LENGTH]}.data"))
        for (tensor, size), offset in zip(large, offsets, strict=True):
            tensor.ClearField("raw_data")
            tensor.ClearField("external_data")
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", data.name), ("offset", offset), ("length", size)):
                tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def publish(staged: Path, folder: Path) -> Path:
    """The data goes first, under its new name. Renaming the model then switches both at once."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # another run would take our data for a leftover
        for path in (*read_outline(staged).data_files, staged):
            with path.open("rb") as file:
                os.fsync(file.fileno())
            path.replace(folder / path.name)
            os.fsync(descriptor)
        _remove_unused_data(folder / staged.name)
    finally:
        os.close(descriptor)
    return folder / staged.name


def _remove_unused_data(model: Path) -> None:
    unused = set(model.parent.glob(f"{glob.escape(model.name)}.{'[0-9a-f]' * _DIGEST_LENGTH}.data"))
    for other in model.parent.glob("*.[oO][nN][nN][xX]") if unused else ():  # an old output may live on as a copy
        with suppress(InputError):
            unused -= set(read_outline(other).data_files)
    for path in unused:
        path.unlink()


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in graphs_in(model.graph):
        yield from graph.initializer
        for node in graph.node:
            for attribute in node.attribute:
                yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
