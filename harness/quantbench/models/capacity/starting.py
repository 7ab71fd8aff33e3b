"""Whether an engine starts a model on a card, by the table in engine_table.py."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.decoder import shape_classes
from quantbench.checkpoints.architectures.names import as_stored
from quantbench.checkpoints.architectures.shapes import ShapeClass
from quantbench.checkpoints.gguf.header import is_gguf
from quantbench.checkpoints.quantization.reader import QuantizationConfig
from quantbench.errors import InputError
from quantbench.formats.schemes import DENSE, Scheme, is_variant_of, rounded_up
from quantbench.kernels.targets import CPU, TARGETS
from quantbench.models.capacity.engine_table import SERVING_ENGINES, EngineKernel, ServingEngine
from quantbench.models.capacity.sources import open_source

FLOAT_NAMES = ("bf16", "fp16")
GGUF = "gguf"

_SPELLINGS = {"f16": "fp16", "float16": "fp16", "bfloat16": "bf16", "dense": "bf16"}


def target_named(spelling: str) -> str:
    if (target := spelling.lower().replace("_", "")) not in TARGETS:
        raise InputError(f"there is no target {target!r}: choose from {', '.join(TARGETS)}")
    return target


def float_name(target: str | None) -> str:
    """Volta has no bfloat16."""
    return "fp16" if target == "sm70" else "bf16"


def format_named(spelling: str, target: str | None) -> str:
    """Of weights or of a cache, as a row on that target has it."""
    name = _SPELLINGS.get(spelling.lower(), spelling.lower())
    return float_name(target) if name == "bf16" else name


def engine_for(named: str | None, kv: str, is_gguf: bool = False) -> str:
    """Where none is named: llama.cpp for what only it has, and else vLLM."""
    return named or ("llamacpp" if is_gguf or kv in SERVING_ENGINES["llamacpp"].caches else "vllm")


@dataclass(frozen=True)
class ServedLayer:
    scheme: Scheme
    activations: str | None
    shape: ShapeClass | None = None  # None where only the count of parameters is known
    number: int = 0  # of its decoder layer

    @property
    def is_routed(self) -> bool:
        return bool(self.shape and self.shape.routing)


@dataclass(frozen=True)
class StartUp:
    engine: str  # with its version
    kernel: str = ""  # the engine's, for the linear layers
    obstacle: str = ""  # why it is not known to start, in which case there is no kernel


@dataclass(frozen=True)
class TargetEngine:
    """An engine on some cards, with one model."""

    engine_name: str
    target: str
    world: int
    kv: str
    config: Config | None = None  # None for a GGUF, or where only the count of parameters is known

    @property
    def engine(self) -> ServingEngine:
        return SERVING_ENGINES[self.engine_name]

    @property
    def notes(self) -> list[str]:
        return [caveat] if (caveat := self.engine.caveats.get(self.target)) else []

    @property
    def needs_float16(self) -> bool:
        """A float cache has the type of the model."""
        return "fp16" in (float_name(self.target), self.kv)

    def saturates(self, scheme: Scheme, activations: str | None) -> bool:
        """Without VNNI, oneDNN adds two INT8 products in 16 bits. That is exact only for weights of 7 bits."""
        is_integer = scheme.base == "int8" and _element(activations) == "int8"
        return is_integer and self.target == CPU and _lacks_vnni()

    def activations_for(self, scheme: Scheme, is_routed: bool) -> list[str | None]:
        """What a checkpoint in this format may declare, the usual way first. There is always one."""
        kernels = [kernel for kernel in self._kernels(scheme, is_routed) if kernel.has_experts or not is_routed]
        heeded = [kernel for kernel in kernels if not kernel.ignores_activations]
        return list(dict.fromkeys(kernel.activations for kernel in heeded or kernels)) or [None]

    def start(self, layers: Iterable[ServedLayer], method: str = "") -> StartUp:
        """`method` is a checkpoint's quant_method. With none, the checkpoint is yet to be made."""
        if obstacle := self._obstacle_to_all(method):
            return self._refused(obstacle)
        if method == GGUF:
            return StartUp(self.engine.title, "ggml")
        layers = list(layers)
        starts = [self._start_layer(layer, bool(method)) for layer in layers]
        if obstacle := next((start.obstacle for start in starts if start.obstacle), _unlike_experts(layers)):
            return self._refused(obstacle)
        quantized = [start for start, layer in zip(starts, layers, strict=True) if layer.scheme.base != DENSE.base]
        return StartUp(self.engine.title, " and ".join(dict.fromkeys(start.kernel for start in quantized or starts)))

    def start_as_stored(self, source: str) -> StartUp:
        """Of a checkpoint, a config or a GGUF file."""
        if is_gguf(source):
            return self.start([], GGUF)
        if not (opened := open_source(source)).quantization:
            return self.start([ServedLayer(DENSE, None)])
        quantization = QuantizationConfig(opened.quantization, opened.config)
        try:
            return self.start(_declared_layers(opened.config, quantization), quantization.method)
        except InputError:
            return self._refused("quantbench cannot read its quantization config")

    def _refused(self, obstacle: str) -> StartUp:
        return StartUp(self.engine.title, obstacle=obstacle)

    def _obstacle_to_all(self, method: str) -> str:
        if not self._kernels(DENSE, False):
            return f"it has no code for {self.target}"
        if method and method not in self.engine.methods:
            return f"it does not load {method} files"
        if self.kv not in FLOAT_NAMES and self.target not in self.engine.caches.get(self.kv, ()):
            return f"it has no {self.kv} KV cache for {self.target}"
        if not (config := self.config):
            return ""
        heads = config.size("num_attention_heads", default=1)
        head = config.size("head_dim", default=config.size("hidden_size", default=0) // heads)
        if self.target in self.engine.refused_heads.get((self.kv, head), ()):
            return f"its {self.kv} KV cache takes no heads of {head} on {self.target}"
        if self.needs_float16 and config.model_type in self.engine.refuses_float16:
            cause = self.target if float_name(self.target) == "fp16" else "an fp16 KV cache"
            return f"it refuses {config.model_type} in float16, which {cause} needs"
        return ""

    def _kernels(self, scheme: Scheme, is_routed: bool) -> list[EngineKernel]:
        if scheme.base == "int4" and scheme.code_bits not in (4, 8):  # GPTQ's other widths have the same label
            return []
        here = (kernel for kernel in self.engine.kernels if self.target in kernel.targets)
        here = (kernel for kernel in here if is_routed or not kernel.only_experts)
        return [kernel for kernel in here if any(is_variant_of(scheme.label, one) for one in kernel.formats.split())]

    def _start_layer(self, layer: ServedLayer, is_declared: bool) -> StartUp:
        if not (known := self._kernels(layer.scheme, layer.is_routed)):
            return self._refused(f"no kernel is known for that format on {self.target}")
        if layer.scheme.act_order and not self.engine.takes_act_order:
            return self._refused("it refuses groups in act-order")
        fitting = [kernel for kernel in known if _element(kernel.activations) == _element(layer.activations)]
        if not is_declared:  # a kernel that leaves x in float is no less accurate than what was measured
            fitting += [kernel for kernel in known if kernel.ignores_activations or not kernel.activations]
        if not fitting:
            usual = f"with x {f'as {known[0].activations}' if known[0].activations else 'in float'}"
            return self._refused(known[0].failure or f"it runs {layer.scheme.format} on {self.target} only {usual}")
        kernel = next((kernel for kernel in fitting if kernel.has_experts or not layer.is_routed), None)
        if kernel is None:
            return self._refused(f"no kernel is known for experts in that format on {self.target}")
        if layer.scheme.row_alignment > 1 and layer.shape and not _has_whole_blocks(layer, self.world):
            return self._refused(f"blocks of {layer.scheme.row_alignment} do not divide {layer.shape.name}")
        if kernel.needs_marlin_tiles and layer.shape and not _has_marlin_tiles(layer.shape, self.world):
            return self._refused(f"Marlin's tiles do not divide {layer.shape.name}")
        return self._refused(kernel.failure) if kernel.failure else StartUp(self.engine.title, kernel.name)


def _declared_layers(config: Config, quantization: QuantizationConfig) -> list[ServedLayer]:
    layers = []
    for shape in (as_stored(config, shape) for shape in shape_classes(config)):
        for number in shape.layers:
            for declared in (quantization.of(f"model.layers.{number}.{module}") for module in shape.spellings[0]):
                scheme, activations = (declared.scheme, declared.activations) if declared else (DENSE, None)
                layers.append(ServedLayer(scheme, activations, shape, number))
    return layers


def start_notes(starts: Iterable[tuple[str, StartUp | None]]) -> list[str]:
    """From each row's name and start: why some are not known to start."""
    refused: dict[StartUp, dict[str, None]] = {}
    for name, start in starts:
        if start and start.obstacle:
            refused.setdefault(start, {})[name] = None
    return [
        f"{start.engine} is not known to start {', '.join(names)}: {start.obstacle}" for start, names in refused.items()
    ]


@cache
def _lacks_vnni() -> bool:
    """Of this machine's CPU."""
    import cpuinfo

    flags = cpuinfo.get_cpu_info().get("flags", ())
    return "sse2" in flags and not any("vnni" in flag for flag in flags)


def _element(activations: str | None) -> str:
    """Such as "e4m3". Any way of scaling it starts where one does."""
    return (activations or "").partition("/")[0].rpartition(":")[2].replace("uint7", "int8")


def _has_marlin_tiles(shape: ShapeClass, world: int) -> bool:
    k, n = shape.shard_shape(shape.spellings[0], world)
    return k % 128 == 0 or (k % 64 == 0 and rounded_up(n, 64) % 128 == 0)


def _has_whole_blocks(layer: ServedLayer, world: int) -> bool:
    """Along K, and along N for all but the last of the projections that are merged."""
    assert layer.shape
    shards = [layer.shape.shard_shape({name: rows}, world) for name, rows in layer.shape.spellings[0].items()]
    rows, columns = layer.scheme.block
    return not any(k % (columns or 1) for k, _ in shards) and not any(n % rows for _, n in shards[:-1])


def _unlike_experts(layers: Sequence[ServedLayer]) -> str:
    labels: dict[int, str] = {}
    for layer in layers:
        if layer.is_routed and (first := labels.setdefault(layer.number, layer.scheme.label)) != layer.scheme.label:
            return f"it needs one format for all projections of an expert, not {first} and {layer.scheme.label}"
    return ""
