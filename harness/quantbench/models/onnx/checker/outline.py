"""What an ONNX file holds, less its weights. Read from protobuf's wire format, since `onnx` may not be installed."""

import mmap
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from . import InputError

Message = dict[str, list[Any]]  # a field's name -> its integers, or the slices of the file that it covers

# The fields that are read, by their numbers in onnx.proto.
_MODEL = {7: "graph", 14: "metadata_props", 25: "functions"}
_FUNCTION = {7: "node"}
_GRAPH = {1: "node", 5: "initializer"}
_NODE = {1: "input", 2: "output", 4: "op_type", 5: "attribute"}
_ATTRIBUTE = {1: "name", 3: "i", 5: "tensors", 10: "tensors", 6: "graphs", 11: "graphs"}  # one, or a list
_TENSOR = {1: "dims", 2: "data_type", 8: "name", 13: "external_data", 14: "data_location"}
_ENTRY = {1: "key", 2: "value"}
_FLOAT16, _EXTERNAL = 10, 1


class Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    axis: int


@dataclass
class Outline:
    path: Path
    nodes: list[Node] = field(default_factory=list)  # those of subgraphs too
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of constants
    is_half: bool = False  # has an fp16 matrix
    locations: set[str] = field(default_factory=set)  # of external data, relative to the model
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def data_files(self) -> list[Path]:
        return sorted({self.path.parent / location for location in self.locations})

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in (self.path, *self.data_files))


def read_outline(path: Path) -> Outline:
    outline = Outline(path)
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if b"version https://git-lfs" in content[:64]:
                raise InputError(f"{path} is a Git LFS pointer, not the model: run `git lfs pull` in its repository")
            _Reader(content, outline).model()
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): name an .onnx file") from None
    except (ValueError, IndexError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is not an ONNX model, or is cut short: export or download it again") from None

    if any(Path(location).is_absolute() or ".." in Path(location).parts for location in outline.locations):
        raise InputError(f"{path} names a data file outside its own folder: save it again with the data beside it")
    if path.is_symlink() and not all(file.is_file() for file in outline.data_files):
        outline.path = path.resolve()  # only the model was linked, and its data lies beside the original
    for data_file in outline.data_files:
        if not data_file.is_file():
            raise InputError(f"{path} keeps its weights in {data_file.name}, which is missing: put that beside it")
    return outline


class _Reader:
    def __init__(self, content: mmap.mmap, outline: Outline) -> None:
        self._content, self._outline = content, outline

    def model(self) -> None:
        model = self._message(slice(0, len(self._content)), _MODEL)
        self._graph(model["graph"][0])
        self._outline.metadata = self._entries(model["metadata_props"])
        for function in model["functions"]:
            for node in self._message(function, _FUNCTION)["node"]:
                self._node(node)

    def _graph(self, span: slice) -> None:
        graph = self._message(span, _GRAPH)
        for tensor in graph["initializer"]:
            self._tensor(tensor)
        for node in graph["node"]:
            self._node(node)

    def _node(self, span: slice) -> None:
        node, axis = self._message(span, _NODE), 0
        inputs, outputs = self._texts(node["input"]), self._texts(node["output"])
        for attribute in (self._message(part, _ATTRIBUTE) for part in node["attribute"]):
            if self._texts(attribute["name"]) == ["axis"] and attribute["i"]:
                axis = attribute["i"][0]
            for tensor in attribute["tensors"]:
                self._tensor(tensor, outputs)
            for graph in attribute["graphs"]:
                self._graph(graph)
        self._outline.nodes.append(Node(self._texts(node["op_type"])[0], inputs, outputs, axis))

    def _tensor(self, span: slice, names: list[str] | None = None) -> None:
        """One that a node holds goes by the `names` of that node's outputs."""
        tensor = self._message(span, _TENSOR)
        shape = [size for dim in tensor["dims"] for size in (self._packed(dim) if isinstance(dim, slice) else [dim])]
        self._outline.shapes.update(dict.fromkeys(names or self._texts(tensor["name"]), shape))
        self._outline.is_half |= tensor["data_type"] == [_FLOAT16] and len(shape) > 1
        if tensor["data_location"] == [_EXTERNAL]:
            self._outline.locations.add(self._entries(tensor["external_data"]).get("location", ""))

    def _entries(self, spans: list[slice]) -> dict[str, str]:
        pairs = (self._message(span, _ENTRY) for span in spans)
        return {"".join(self._texts(pair["key"])): "".join(self._texts(pair["value"])) for pair in pairs}

    def _texts(self, spans: list[slice]) -> list[str]:
        return [self._content[span].decode(errors="replace") for span in spans]

    def _message(self, span: slice, fields: dict[int, str]) -> Message:
        message: Message = defaultdict(list)
        position = span.start
        while position < span.stop:
            key, position = self._varint(position)
            if key & 7 == 0:
                number, position = self._varint(position)
                message[fields.get(key >> 3, "")].append(number)
                continue
            length, start = self._varint(position) if key & 7 == 2 else ({1: 8, 5: 4}.get(key & 7, -1), position)
            position = start + length
            if not start <= position <= span.stop or key < 8:
                raise ValueError("not a field")
            message[fields.get(key >> 3, "")].append(slice(start, position))
        return message

    def _packed(self, span: slice) -> list[int]:
        numbers, position = [], span.start
        while position < span.stop:
            number, position = self._varint(position)
            numbers.append(number)
        return numbers

    def _varint(self, start: int) -> tuple[int, int]:
        number = 0
        for index in range(10):
            byte = self._content[start + index]
            number |= (byte & 127) << 7 * index
            if byte < 128:
                return number - (number >> 63 << 64), start + index + 1  # two's complement
        raise ValueError("not a number")
