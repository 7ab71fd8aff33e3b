"""One setting applied to one model, by ONNX Runtime's quantizers."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from onnx import ModelProto, NodeProto, TensorProto

from quantbench.errors import InputError, first_line
from quantbench.models.onnx import graphs
from quantbench.models.onnx.checker.outline import Outline
from quantbench.models.onnx.settings import Dynamic, NBits, Setting
from quantbench.models.onnx.storage import load_model, load_skeleton


def require_known_nodes(sources: Sequence[Outline], patterns: Sequence[str]) -> None:
    """ONNX Runtime ignores a name that it does not find."""
    names = []
    for source in sources if patterns else ():
        graphs.name_nodes(model := load_skeleton(source))
        names += [node.name for node in graphs.nodes_in(model)]
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            raise InputError(f"--exclude {pattern} matches no node: use a node's name, or a pattern such as '*head*'")


def quantize(source: Outline, setting: Setting, exclude: Sequence[str], scratch: Path) -> tuple[ModelProto, int, int]:
    """The model, how many nodes were quantized, and how many have a weight."""
    if source.is_half and isinstance(setting, Dynamic):
        raise InputError(f"dynamic INT8 needs float32, and {source.path.name} is fp16: use --preset int4 or q8")
    model = load_model(source)
    graphs.name_nodes(model)
    graphs.expose_weights(model)
    weighted = graphs.weighted_nodes(model)
    constants = graphs.constants_in(model)
    chosen = {
        node.name
        for node in weighted
        if _applies(setting, node, constants) and not any(_matches(node.name, pattern) for pattern in exclude)
    }
    quantized, total = 0, len(weighted)
    if chosen:
        graphs.split_gemms(model, chosen)
        graphs.drop_spare_initializers(model)
        try:
            with _without_logging():
                model = (
                    _dynamic(model, setting, chosen, scratch)
                    if isinstance(setting, Dynamic)
                    else _nbits(model, setting, chosen)
                )
        except (OSError, InputError):
            raise
        except Exception as error:  # assertions, mostly
            raise InputError(
                f"ONNX Runtime could not quantize {source.path.name} ({first_line(error)}): try another --preset"
            ) from None
        quantized = graphs.count_quantized(model)
    if not quantized:
        has_convolutions = any(node.op_type == "Conv" for node in weighted)
        fix = (
            "try --preset int8 --quantize-conv" if has_convolutions else "it needs a MatMul or Gemm with a float weight"
        )
        raise InputError(
            f"no node of {source.path.name} was quantized ({setting}): {'exclude less' if exclude and total else fix}"
        )
    return model, quantized, total


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _applies(setting: Setting, node: NodeProto, constants: dict[str, TensorProto]) -> bool:
    if node.op_type == "Gather":
        is_embedding = len(constants[node.input[0]].dims) == 2 and not any(axis.i for axis in node.attribute)
        return is_embedding and (isinstance(setting, Dynamic) or setting.embeddings)
    if isinstance(setting, Dynamic):  # BatchNormalization has no dynamic form, so it always stays float
        return node.op_type != "Conv" or setting.convolutions
    return node.op_type in ("MatMul", "Gemm")


def _dynamic(model: ModelProto, setting: Dynamic, chosen: set[str], scratch: Path) -> ModelProto:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    nodes = [node for node in graphs.nodes_in(model) if node.name in chosen]
    # Older runtimes, 1.23 among them, have ConvInteger only for unsigned weights.
    unsigned = {node.input[1]: [{"quant_type": QuantType.QUInt8}] for node in nodes if node.op_type == "Conv"}
    with TemporaryDirectory(dir=scratch) as folder:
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
        return onnx.load(path)


def _nbits(model: ModelProto, setting: NBits, chosen: set[str]) -> ModelProto:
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
    graphs.drop_spare_initializers(model)
    return model


@contextmanager
def _without_logging() -> Iterator[None]:
    """The quantizers log a line a node, and would configure the caller's root logger to show them."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
