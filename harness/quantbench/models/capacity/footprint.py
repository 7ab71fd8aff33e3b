"""The model that a plan is for, and the bytes that it takes on one card in each format."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantbench.checkpoints.architectures.config import MAX_DIMENSION, MAX_LAYERS, Config
from quantbench.checkpoints.architectures.decoder import OTHER_TOWERS, model_name, shape_classes
from quantbench.checkpoints.architectures.kv import KvLayout, kv_layout, plain_layout
from quantbench.checkpoints.architectures.names import as_stored
from quantbench.checkpoints.architectures.parameters import Matrices, Parameters, count_parameters, matrices_of
from quantbench.checkpoints.architectures.shapes import HEAD, ShapeClass, single
from quantbench.checkpoints.architectures.unread import unread_note
from quantbench.checkpoints.gguf.header import is_gguf, read_gguf_header
from quantbench.checkpoints.quantization.fields import unknown_fields
from quantbench.checkpoints.quantization.per_module import ModuleQuantization, SettingError
from quantbench.checkpoints.quantization.reader import QuantizationConfig
from quantbench.errors import InputError
from quantbench.formats.schemes import DENSE, FORMATS, Q8_0, Scheme, choose_scheme
from quantbench.formats.splits import Section, require_split, split_obstacle
from quantbench.models.capacity.gguf_cache import gguf_layout
from quantbench.models.capacity.sources import Source, open_source
from quantbench.models.options import require_within

STORED = "stored"
_FIXED_SCHEMES = {"bf16": DENSE, "fp16": DENSE, "q8_0": Q8_0}
WEIGHT_FORMATS = (*_FIXED_SCHEMES, *(name for name in FORMATS if name != "dense"), STORED)

_TYPICAL_WIDTH = 4096  # for the share of scales, where no layer's shape is known
_LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")
_LLAMACPP_MIX = re.compile(r"(ud-)?[it]?q\d(_\w+)+|mxfp4_moe")
_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_NOTHING_STORED = "--weights stored needs headers or a quantization_config to read: give --config a checkpoint"


@dataclass
class Footprint:
    name: str
    params: int
    source: str  # of that count
    world: int
    kv: KvLayout
    held: Parameters | None = None  # on one card; None where only the count is known
    share: float = 1.0  # of the model, on one card
    stored_bytes: int = 0  # of a checkpoint, on one card
    stored_note: str = _NOTHING_STORED  # where those come from, or why there are none
    tower_bytes: int = 0  # of the checkpoint's tensors that are outside the language model
    is_gguf: bool = False
    is_quantized: bool = False  # by its quantization config
    notes: list[str] = field(default_factory=list)

    def weight_bytes(self, request: str) -> int:
        if request.partition(":")[0] not in WEIGHT_FORMATS:
            if _LLAMACPP_MIX.fullmatch(request):
                raise InputError(
                    f"{request} has no one size: llama.cpp's quantizer chooses a type for each tensor. "
                    "Give the .gguf file to --config, with --weights stored"
                )
            raise InputError(f"unknown weight format {request!r}: choose from {', '.join(WEIGHT_FORMATS)}")
        if request == STORED:
            if not self.stored_bytes:
                raise InputError(self.stored_note)
            self.notes.append(self.stored_note)
            return self.stored_bytes
        if self.held is None:
            bits = _scheme(request, _TYPICAL_WIDTH).bits_per_weight(_TYPICAL_WIDTH, _TYPICAL_WIDTH)
        else:
            stored = sum(matrices.count * self._matrix_bits(request, matrices) for matrices in self.held.linear)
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
        if (padded := shape.padded(scheme, self.world)) is not shape:
            self.notes.append(f"{request} counts the zeros that fill each card's share of an expert to whole blocks")
            matrices = next(wider for wider in matrices_of(padded, self.world) if wider.module == matrices.module)
        return scheme.stored_bits(matrices.rows, matrices.columns)


def _scheme(request: str, in_features: int) -> Scheme:
    return _FIXED_SCHEMES.get(request) or choose_scheme(request, in_features)


def _obstacle(shape: ShapeClass, scheme: Scheme, world: int) -> str | None:
    shape = shape.padded(scheme, world)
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
        return read_footprint(config, world, count)
    if count is None or layers is None or kv_heads is None or head_dim is None:
        missing = ", ".join(option for option, value in ({"--params": count} | shape).items() if value is None)
        raise InputError(f"the model's shape is not known: give --config, or else add {missing}")
    require_within("--layers", layers, 1, MAX_LAYERS)
    require_within("--kv-heads", kv_heads, 1, MAX_DIMENSION)
    require_within("--head-dim", head_dim, 1, MAX_DIMENSION)
    return _from_count("model", count, plain_layout(layers, kv_heads, head_dim, world), world)


def read_footprint(source: str, world: int, count: int | None = None) -> Footprint:
    if not is_gguf(source):
        return _from_config(open_source(source), count, world)
    if count:
        raise InputError("a GGUF's header gives its exact count: drop --params")
    return _from_gguf(Path(source).expanduser(), world)


def _from_count(name: str, count: int, kv: KvLayout, world: int) -> Footprint:
    note = (
        "with only a count, every parameter is taken as quantized; embeddings usually stay in 16 bits, "
        "so the quantized rows are too small. A whole config.json puts that right"
    )
    return Footprint(name, count, "--params", world, kv, share=1 / world, notes=[note])


def _from_config(source: Source, count: int | None, world: int) -> Footprint:
    name, config = source.name, source.config
    kv_layout(config)  # its complaints come first, since --params cannot make up for them
    try:
        whole = count_parameters(config).total
    except InputError as error:
        if count is None:
            raise InputError(f"{error}, or give the count with --params") from None
        model = _from_count(name, count, kv_layout(config, world), world)
    else:
        shapes = shape_classes(config)
        require_split(name, world, lambda size: next(filter(None, (_obstacle(s, DENSE, size) for s in shapes)), None))
        held = count_parameters(config, world)
        origin = "--params" if count else "the config"
        model = Footprint(name, count or whole, origin, world, kv_layout(config, world), held, held.total / whole)
        if count:
            model.notes.append(f"the config gives {whole:,} parameters; each kind of layer is scaled to match --params")
        else:
            _add_towers(model, source)
    _add_stored(model, source)
    model.notes += filter(None, [*source.notes, unread_note(config)])
    return model


def _add_towers(model: Footprint, source: Source) -> None:
    layers = len(source.config.layers)

    def is_outside(tensor: str) -> bool:
        number = _LAYER_NUMBER.search(tensor)  # DeepSeek and GLM store an MTP layer as one more
        return bool(OTHER_TOWERS.search(tensor) or (number and int(number[1]) >= layers))

    model.tower_bytes = sum(size for tensor, size in source.tensor_bytes.items() if is_outside(tensor))
    if model.tower_bytes:
        model.notes.append(
            f"every row includes its {model.tower_bytes:,} bytes of vision, audio or MTP tensors, as they are stored; "
            "an engine loads an MTP layer only to speculate"
        )
    elif not source.tensor_bytes and any(
        value and re.search("vision|audio|text_config|mtp|nextn", name) for name, value in source.config.given.items()
    ):
        model.notes.append("every row counts only the language model: give the checkpoint to add vision or MTP tensors")


def _add_stored(model: Footprint, source: Source) -> None:
    config, share = source.config, model.share
    if source.quantization:
        model.is_quantized = True
        quantization = QuantizationConfig(source.quantization, config)
        try:
            own, whole = (_declared_bits(config, quantization, world) for world in (model.world, 1))
        except InputError as error:
            if not source.tensor_bytes:
                model.stored_note = str(error)
                model.notes.append(f"there is no stored row, and no row uses the quantization_config, since {error}")
        else:
            share = own.total() / whole.total()
            model.stored_bytes = round(own.total() / 8 * model.params / count_parameters(config).total)
            model.stored_note = f"stored is what its quantization_config ({quantization.method}) says: {_mix(own)}"
            if unknown := unknown_fields(source.quantization):
                model.stored_note += f". It may be wrong: quantbench does not know {', '.join(unknown[:20])}"
    if size := sum(source.tensor_bytes.values()):
        model.stored_bytes = round(size * share)
        model.stored_note = f"stored is the checkpoint as it is: {size:,} bytes by its headers"
    if model.is_quantized and model.stored_bytes:
        model.notes.append(
            f"only the row stored ({model.stored_bytes / 2**30:.2f} GiB) follows the quantization_config: "
            "in any other, every linear layer has that row's format"
        )


def _declared_bits(config: Config, quantization: QuantizationConfig, world: int) -> Counter[str]:
    """On one card, by format."""
    bits: Counter[str] = Counter()

    def ask(module: str) -> ModuleQuantization | None:
        try:
            return quantization.of(module)
        except SettingError as error:
            raise InputError(f"{config.origin} cannot be sized: {module} {error}") from None

    def add(declared: ModuleQuantization | None, rows: int, columns: int, count: int) -> None:
        scheme = declared.scheme if declared else DENSE
        label = f"{scheme.code_bits}-bit" if scheme.base in ("dense", "int4") else scheme.format
        bits[label] += count * (declared or DENSE).stored_bits(rows, columns)

    for shape in (as_stored(config, shape) for shape in shape_classes(config)):
        for position, module in enumerate(shape.spellings[0]):
            for declared, layers in Counter(ask(f"model.layers.{layer}.{module}") for layer in shape.layers).items():
                matrices = matrices_of(shape.padded(declared.scheme, world) if declared else shape, world)[position]
                add(declared, matrices.rows, matrices.columns, matrices.count // len(shape.layers) * layers)
    held = count_parameters(config, world)
    head_rows = 0 if config.get("tie_word_embeddings") else -(-config.size("vocab_size") // world)
    if head_rows:
        add(ask(HEAD), head_rows, config.hidden, 1)
    add(None, 1, 1, held.embeddings - head_rows * config.hidden + held.small)
    return bits


def _mix(sizes: Mapping[str, int]) -> str:
    parts = (f"{size / sum(sizes.values()):.1%} {name}" for name, size in Counter(sizes).most_common())
    return f"its bytes are {', '.join(parts)}"


def _from_gguf(path: Path, world: int) -> Footprint:
    """Over several cards llama.cpp deals out whole layers, so each has an even share of everything."""
    header, notes = read_gguf_header(path), list[str]()
    kv = gguf_layout(header, notes)
    linear, embeddings, small, sizes = [], 0, 0, Counter[str]()
    for name, tensor in header.tensors.items():
        sizes[tensor.type] += tensor.nbytes
        if name.endswith(("token_embd.weight", ".embed_tokens.weight")) or name == "output.weight":
            embeddings += tensor.elements
        elif tensor.elements and len(tensor.shape) > 1 and not re.search(r"\.bias$|gate_inp|conv|norm|ssm_[ad]$", name):
            *experts, rows, columns = tensor.shape
            shape = single(re.sub(r"^blk\.\d+\.|\.weight$", "", name), "replicated", name, columns, Section(rows), [0])
            linear.append(Matrices(shape, columns, rows, math.prod(experts), name))
        else:
            small += tensor.elements
    if not (held := Parameters(linear, embeddings, small)).total:
        raise header.error("it holds no tensors: name the model's own file")
    if world > 1:
        notes.append(f"the layers are taken as dealt evenly over {world} cards, as llama.cpp's --split-mode layer does")
        shared = ("elements", "sliding_elements", "index_elements", "convolution_elements", "recurrent_elements")
        kv = replace(kv, **{name: -(-getattr(kv, name) // world) for name in (*shared, "state_bytes")})
    name = model_name(header.path)
    model = Footprint(name, held.total, "its header", world, kv, held, 1 / world, is_gguf=True, notes=notes)
    model.stored_bytes = round(sizes.total() / world)
    model.stored_note = (
        f"stored is the file's {sizes.total():,} bytes of tensors, {8 * sizes.total() / held.total:.2f} bits a weight; "
        f"{_mix(sizes)}"
    )
    return model
