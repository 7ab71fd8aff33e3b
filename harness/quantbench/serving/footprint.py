"""The model that a plan is for, and the bytes that it takes on one card in each format."""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantbench.architectures.config import MAX_DIMENSION, MAX_LAYERS, Config
from quantbench.architectures.decoder import built_in_models, model_name, shape_classes
from quantbench.architectures.kv import KvLayout, kv_layout, plain_layout
from quantbench.architectures.parameters import Matrices, Parameters, count_parameters
from quantbench.architectures.shapes import ShapeClass
from quantbench.checkpoints.locations import TensorInfo, locate
from quantbench.checkpoints.store import TensorStore
from quantbench.errors import InputError
from quantbench.formats.schemes import DENSE, FORMATS, FP8, INT4, INT8, NVFP4, Scheme, choose_scheme
from quantbench.formats.splits import require_split, split_obstacle
from quantbench.jsonfile import read_object
from quantbench.serving.limits import require_within

STORED = "stored"
Q8_0 = replace(INT8, scale_bits=16, block=(1, 32))  # llama.cpp's
KV_FORMATS = {
    "bf16": DENSE,
    "fp16": DENSE,
    "fp8": FP8,
    "nvfp4": NVFP4,
    "q8_0": Q8_0,
    "q4_0": replace(INT4, block=(1, 32), zero_bits=0),
}
_FIXED_SCHEMES = {"bf16": DENSE, "fp16": DENSE, "q8_0": Q8_0}
WEIGHT_FORMATS = (*_FIXED_SCHEMES, *(name for name in FORMATS if name != "dense"), STORED)

_TYPICAL_WIDTH = 4096  # for the share of scales, where no layer's shape is known
_OTHER_TOWERS = re.compile(r"visual|vision|audio|multi_modal|mtp")
_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def kv_bits(name: str) -> float:
    """For one element. A scale for a whole tensor or head weighs nothing beside the cache."""
    if name not in KV_FORMATS:
        raise InputError(f"unknown KV format {name!r}: choose from {', '.join(KV_FORMATS)}")
    scheme = KV_FORMATS[name]
    return scheme.code_bits + (scheme.scale_bits / scheme.block[1] if scheme.block[1] else 0)


@dataclass
class Footprint:
    name: str
    params: int
    source: str  # of that count
    world: int
    kv: KvLayout
    held: Parameters | None = None  # on one card; None where only the count is known
    share: float = 1.0  # of the model, on one card
    stored_bytes: int = 0  # in a checkpoint
    tower_bytes: int = 0  # the part of those that is outside the language model
    notes: list[str] = field(default_factory=list)

    def weight_bytes(self, request: str) -> int:
        if request.partition(":")[0] not in WEIGHT_FORMATS:
            raise InputError(f"unknown weight format {request!r}: choose from {', '.join(WEIGHT_FORMATS)}")
        if request == STORED:
            if not self.stored_bytes:
                raise InputError("--weights stored needs headers to read: give --config a folder with .safetensors")
            self.notes.append(f"stored is the checkpoint as it is: {self.stored_bytes:,} bytes by its headers")
            return round(self.stored_bytes * self.share)
        if self.held is None:
            bits = _scheme(request, _TYPICAL_WIDTH).bits_per_weight(_TYPICAL_WIDTH, _TYPICAL_WIDTH)
        else:
            stored = sum(each.count * self._matrix_bits(request, each) for each in self.held.linear)
            # Only llama.cpp quantizes the embeddings too.
            stored += self.held.embeddings * (Q8_0.bits_per_weight(1, 32) if request == "q8_0" else DENSE.code_bits)
            bits = (stored + self.held.small * DENSE.code_bits) / self.held.total
        return round((self.params * bits / 8 + self.tower_bytes) * self.share)

    def _matrix_bits(self, request: str, matrices: Matrices) -> float:
        shape = matrices.shape
        _scheme(request, _TYPICAL_WIDTH)  # a bad request is refused here, so that below only K can be at fault
        try:
            scheme = _scheme(request, shape.in_features)
        except InputError:
            scheme = DENSE
            self.notes.append(f"{request} cannot hold {shape.name} (K={shape.in_features}), so that stays in 16 bits")
        if obstacle := _obstacle(shape, scheme, self.world):
            self.notes.append(f"an engine may pad or refuse {request} on {self.world} cards: {obstacle}")
        return scheme.stored_bits(matrices.rows, matrices.columns)


def _scheme(request: str, in_features: int) -> Scheme:
    return _FIXED_SCHEMES.get(request) or choose_scheme(request, in_features)


def _obstacle(shape: ShapeClass, scheme: Scheme, world: int) -> str | None:
    found = (split_obstacle(scheme, rows, shape.in_features, shape.axis, world) for rows in shape.spellings[0].values())
    return next((f"in {shape.name}, {reason}" for reason in found if reason), None)


def parse_count(text: str) -> int:
    """ "8B", "135M", "8e9" or "8,030,261,248". A bare number under 10,000 is in billions."""
    word = re.sub(r"[,_](?=\d{3}(\D|$))", "", text.strip().lower())
    multiple = _MULTIPLES.get(word[-1:])
    try:
        number = float(word[:-1] if multiple else word)
    except ValueError:
        number = math.nan
    count = number * (multiple or (1e9 if number < 1e4 else 1))
    if not 1e3 <= count <= 1e14:
        raise InputError(f"--params cannot be {text!r}: give a count from 1K to 100T, such as 8B, 135M or 8.03e9")
    return round(count)


def describe_model(
    config: str | None, params: str | None, layers: int | None, kv_heads: int | None, head_dim: int | None, world: int
) -> Footprint:
    count = None if params is None else parse_count(params)
    shape = {"--layers": layers, "--kv-heads": kv_heads, "--head-dim": head_dim}
    if config is not None:
        if given := [option for option, value in shape.items() if value is not None]:
            raise InputError(f"--config and {given[0]} both give the shape: drop one, or edit a copy of the config")
        return _from_config(config, count, world)
    if count is None or layers is None or kv_heads is None or head_dim is None:
        missing = ", ".join(option for option, value in ({"--params": count} | shape).items() if value is None)
        raise InputError(f"the model's shape is not known: give --config, or else add {missing}")
    require_within("--layers", layers, 1, MAX_LAYERS)
    require_within("--kv-heads", kv_heads, 1, MAX_DIMENSION)
    require_within("--head-dim", head_dim, 1, MAX_DIMENSION)
    return _from_count("model", count, plain_layout(layers, kv_heads, head_dim, world), world)


def _from_count(name: str, count: int, kv: KvLayout, world: int) -> Footprint:
    note = (
        "with only a count, every parameter is taken as quantized; embeddings usually stay in 16 bits, "
        "so the quantized rows are too small. A whole config.json puts that right"
    )
    return Footprint(name, count, "--params", world, kv, share=1 / world, notes=[note])


def _from_config(source: str, count: int | None, world: int) -> Footprint:
    name, config, tensors = _open(source)
    kv_layout(config)  # its complaints come first, since --params cannot make up for them
    try:
        whole = count_parameters(config).total
    except InputError as error:
        if count is None:
            raise InputError(f"{error}, or give the count with --params") from None
        return _from_count(name, count, kv_layout(config, world), world)

    shapes = shape_classes(config)
    require_split(name, world, lambda size: next(filter(None, (_obstacle(s, DENSE, size) for s in shapes)), None))
    held = count_parameters(config, world)
    source = "--params" if count else "the config"
    model = Footprint(name, count or whole, source, world, kv_layout(config, world), held, held.total / whole)
    if count:
        model.notes.append(f"the config gives {whole:,} parameters; each kind of layer is scaled to match --params")
    if tensors:
        sizes = {tensor: _tensor_bytes(info) for tensor, info in tensors.items()}
        model.stored_bytes = sum(sizes.values())
        if not count and (towers := sum(size for tensor, size in sizes.items() if _OTHER_TOWERS.search(tensor))):
            model.tower_bytes = towers
            model.notes.append(f"every row includes its {towers:,} bytes of vision, audio or MTP tensors")
    elif not count and {"text_config", "num_nextn_predict_layers"} & config.fields.keys():
        model.notes.append("only the language model is counted: give the checkpoint to include vision or MTP tensors")
    return model


def _open(source: str) -> tuple[str, Config, dict[str, TensorInfo]]:
    path, built_in = Path(source).expanduser(), built_in_models()
    if not source or not path.exists():
        if source.lower() not in built_in:
            raise InputError(
                f"there is no model {source!r}: give a config.json, a checkpoint folder or one of {', '.join(built_in)}"
            )
        path = built_in[source.lower()]
    if path.suffix.lower() == ".gguf":
        raise InputError(f"{path} is a GGUF file: give the config.json of the model that it was made from")
    if not path.is_dir() and not path.name.lower().endswith((".safetensors", ".index.json")):
        return model_name(path), Config(read_object(path), str(path)), {}
    location, only_file = locate(path)
    config_file = location.fetch("config.json")
    has_weights = any(name.lower().endswith(".safetensors") for name in location.files)
    tensors = TensorStore(location, only_file).tensors if has_weights else {}
    return model_name(path), Config(read_object(config_file), str(config_file)), tensors


def _tensor_bytes(info: TensorInfo) -> int:
    width = re.search(r"\d+", info.dtype)  # "BF16", "F8_E4M3"; only "BOOL" has none
    return math.prod(info.shape) * (int(width[0]) if width else 8) // 8
