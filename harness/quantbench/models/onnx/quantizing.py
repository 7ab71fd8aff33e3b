"""One setting applied to one model, by ONNX Runtime's quantizers."""

import logging
import math
import tempfile
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto

from quantbench.errors import InputError, first_line
from quantbench.models.onnx import graphs
from quantbench.models.onnx.checker.outline import Outline
from quantbench.models.onnx.settings import Dynamic, NBits, Setting
from quantbench.models.onnx.sources import LABEL_KEY, SETTING_KEY
from quantbench.models.onnx.storage import load_model, load_skeleton, write_model
from quantbench.models.onnx.tying import share_head
from quantbench.models.onnx.weights import Reader, expose_weights, readers_in, tied_tables, widen_table


@dataclass(frozen=True)
class WrittenModel:
    quantized_nodes: int
    weighted_nodes: int
    notes: list[str]


def require_known_nodes(sources: Sequence[Outline], patterns: Sequence[str]) -> None:
    """ONNX Runtime ignores a name that it does not find."""
    names = []
    for source in sources if patterns else ():
        graphs.name_nodes(model := load_skeleton(source))
        names += [node.name for node in graphs.nodes_in(model)]
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            raise InputError(f"--exclude {pattern} matches no node: use a node's name, or a pattern such as '*head*'")


def write_quantized(source: Outline, label: str, setting: Setting, exclude: Sequence[str], path: Path) -> WrittenModel:
    model = load_model(source)
    graphs.name_nodes(model)
    graphs.store_constants(model)
    readers = readers_in(model)
    if isinstance(setting, Dynamic) and _computes_in_half(readers.values()):
        raise InputError(f"dynamic INT8 needs float32, and {source.path.name} is fp16: use --preset int4 or q8")
    excluded = {name for name in readers if any(_matches(name, pattern) for pattern in exclude)}
    chosen = {name for name, reader in readers.items() if _applies(setting, reader)} - excluded
    total, has_convolutions = len(readers), any(reader.node.op_type == "Conv" for reader in readers.values())

    ties, notes = {}, []  # a head's name -> the embeddings that will read it
    for embeddings, heads in tied_tables(readers.values()):
        table, names = heads[0].weight.stored.name, {reader.node.name for reader in embeddings + heads}
        chosen -= {reader.node.name for reader in embeddings}
        if names & excluded or heads[0].node.name not in chosen:
            chosen -= names
            notes.append(f"{table} is both the embedding and the head. It is stored once, so it is float for both.")
        else:
            ties[heads[0].node.name] = [(reader.node.name, reader.weight.types[-1]) for reader in embeddings]
            notes.append(f"{table} is both the embedding and the head. It is stored once, quantized as the head.")

    quantized = 0
    if chosen:
        graphs.split_gemms(model, {name: readers[name].weight.types[-1] for name in chosen})
        for reader in map(readers.__getitem__, sorted(chosen)):
            if isinstance(setting, Dynamic) and reader.weight.is_half:
                widen_table(model, reader.node)
        expose_weights(model, chosen)
        graphs.drop_unused(model.graph)
        float_heads = [deepcopy(node) for node in graphs.nodes_in(model) if node.name in ties]
        try:
            with _without_logging():
                if isinstance(setting, Dynamic):
                    model = _dynamic(model, setting, chosen, path.parent)
                else:
                    _nbits(model, setting, chosen)
        except (OSError, InputError):
            raise
        except Exception as error:  # assertions, mostly
            raise InputError(
                f"ONNX Runtime could not quantize {source.path.name} ({first_line(error)}): try another --preset"
            ) from None
        quantized = graphs.count_quantized(model) + sum(map(len, ties.values()))
        for head in float_heads:
            share_head(model, head, ties[head.name])
        graphs.drop_unused(model.graph)
    if not quantized:
        fix = "it needs a MatMul or Gemm with a float weight"
        if exclude and total:
            fix = "exclude less"
        elif has_convolutions:
            fix = "try --preset int8 --quantize-conv"
        raise InputError(f"no node of {source.path.name} was quantized ({setting}): {fix}")
    onnx.helper.set_model_props(model, source.metadata | {LABEL_KEY: label, SETTING_KEY: str(setting)})
    write_model(model, path, external=bool(source.locations))
    return WrittenModel(quantized, total, notes)


def _computes_in_half(readers: Collection[Reader]) -> bool:
    """By the weights as its products see them. A model that casts them to float32 first does not."""
    products = [reader.weight for reader in readers if reader.node.op_type != "Gather"]
    return sum(math.prod(weight.stored.dims) * (1 if weight.is_half else -1) for weight in products) > 0


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _applies(setting: Setting, reader: Reader) -> bool:
    node = reader.node
    if node.op_type == "Gather":
        return reader.is_embedding and (isinstance(setting, Dynamic) or setting.embeddings)
    if isinstance(setting, Dynamic):  # BatchNormalization has no dynamic form, so it always stays float
        return not reader.weight.is_half and (node.op_type != "Conv" or setting.convolutions)
    return node.op_type in ("MatMul", "Gemm")


@contextmanager
def _as_temporary_folder(folder: Path) -> Iterator[None]:
    """ONNX Runtime copies the model to the temporary folder, where it would outlive a kill."""
    before, tempfile.tempdir = tempfile.tempdir, str(folder.absolute())
    try:
        yield
    finally:
        tempfile.tempdir = before


def _dynamic(model: ModelProto, setting: Dynamic, chosen: set[str], scratch: Path) -> ModelProto:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    nodes = [node for node in graphs.nodes_in(model) if node.name in chosen]
    # Older runtimes, 1.23 among them, have ConvInteger only for unsigned weights.
    unsigned = {node.input[1]: [{"quant_type": QuantType.QUInt8}] for node in nodes if node.op_type == "Conv"}
    with _as_temporary_folder(scratch), tempfile.TemporaryDirectory() as folder:
        # It appends to a data file that exists, and refuses a name that exists in the working folder.
        path = Path(folder, f"{uuid.uuid4().hex}.onnx")
        quantize_dynamic(
            model,
            path,
            nodes_to_quantize=sorted(chosen),
            per_channel=setting.per_channel,
            reduce_range=setting.signed,
            weight_type=QuantType.QInt8 if setting.signed else QuantType.QUInt8,
            use_external_data_format=True,
            extra_options={
                "EnableSubgraph": True,
                "DefaultTensorType": TensorProto.FLOAT,
                "TensorQuantOverrides": unsigned,
            },
        )
        quantized = onnx.load(path)
    graphs.sort_nodes(quantized.graph)
    return quantized


def _nbits(model: ModelProto, setting: NBits, chosen: set[str]) -> None:
    try:
        from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer
    except ImportError as error:
        raise InputError(f"MatMulNBits needs a package ({error}): pip install onnx-ir 'onnxruntime>=1.23'") from None

    operators = ("MatMul", "Gather") if setting.embeddings else ("MatMul",)
    config = DefaultWeightOnlyQuantConfig(  # given a config, the quantizer ignores its own `bits`
        block_size=setting.block_size,
        is_symmetric=setting.symmetric,
        accuracy_level=setting.accuracy_level or None,
        op_types_to_quantize=operators,
        bits=setting.bits,
    )
    # Its nodes_to_include only adds to what it would take anyway.
    others = [node.name for node in graphs.nodes_in(model) if node.name not in chosen]
    versions = {opset.domain: opset.version for opset in model.opset_import}
    MatMulNBitsQuantizer(model, nodes_to_exclude=others, algo_config=config).process()
    for opset in model.opset_import:  # for Gather it claims opset 21, without converting the nodes to it
        opset.version = versions.get(opset.domain, opset.version)


@contextmanager
def _without_logging() -> Iterator[None]:
    """The quantizers log a line a node, and would configure the caller's root logger to show them."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
