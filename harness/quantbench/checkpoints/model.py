"""A model as the suite sees it: sites that can be listed without loading anything, and loaded one at a time."""

import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.decoder import OTHER_TOWERS, built_in_models, model_name, shape_classes
from quantbench.checkpoints.architectures.shapes import Projections, ShapeClass
from quantbench.checkpoints.architectures.unread import unread_note
from quantbench.checkpoints.checkpoint import Checkpoint, open_quietly
from quantbench.errors import InputError
from quantbench.files.jsonfile import read_object
from quantbench.formats.encoding import draw_part, encode_part
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import DENSE, Scheme, choose_scheme
from quantbench.formats.splits import Section, require_split, split_obstacle

MAX_LAYER_WEIGHTS = 2**31
BARE_MODEL = "custom"
_BARE = "layers:"
_INLINE = "config:"
_BARE_LAYER = re.compile(r"([1-9]\d{0,9})x([1-9]\d{0,9}(?:\+[1-9]\d{0,9})*)")
_FORMATS_OF_DEFAULT_WORLD = ("dense", "fp8", "int8", "int4", "mxfp4", "nvfp4", "paro_int4", "paro_mxfp4")
_LAYER_PREFIX = re.compile(r"(.*?(?:layers|blocks)\.)\d+\.")  # transformers saves those of Kimi K2.5 as blocks


@dataclass(frozen=True, eq=False)
class Site:
    """The layers of one shape class that are stored alike. The first of them is measured for all."""

    name: str  # the class's name, followed by the projections' where their formats differ and so cannot merge
    shape: ShapeClass
    projections: Projections
    layers: Sequence[int]
    stored: Scheme | None = None  # None: float or synthetic weights, which take any format
    is_absent: bool = False  # the config has these layers and the checkpoint lacks them
    tag: str = ""  # tells apart the sites of one name in a mixed-precision checkpoint

    @property
    def key(self) -> str:
        return f"{self.name}/{self.tag}" if self.tag else self.name

    @property
    def shape_class(self) -> str:
        return self.shape.name

    def scheme(self, request: str) -> Scheme:
        return self.stored or choose_scheme(request, self.shape.in_features)

    def padded(self, scheme: Scheme, world: int) -> "Site":
        """As it is cut over `world` ranks."""
        if (shape := self.shape.padded(scheme, world)) is self.shape:
            return self
        sections = {module: rows for spelling in shape.spellings for module, rows in spelling.items()}
        return replace(self, shape=shape, projections={module: sections[module] for module in self.projections})

    def obstacle(self, scheme: Scheme, world: int) -> str | None:
        site = self.padded(scheme, world)
        k, axis = site.shape.in_features, site.shape.axis
        found = (split_obstacle(scheme, rows, k, axis, world) for rows in site.projections.values())
        return next((f"in {self.name}, {reason}" for reason in found if reason), None)


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    source: str  # for `open_model`
    sites: Sequence[Site]
    checkpoint: Checkpoint | None = field(default=None, repr=False)
    layer_prefix: str = ""
    config: Config | None = field(default=None, repr=False)  # None for bare layers

    def obstacle(self, world: int) -> str | None:
        """Why the architecture, or a format it is stored in, cannot be split this way."""
        return next(filter(None, (site.obstacle(site.stored or DENSE, world) for site in self.sites)), None)

    @property
    def default_world(self) -> int:
        """2 if it can be split in each of a fixed list of formats. Case ids hold it, so that list never changes."""
        for site, request in product(self.sites, _FORMATS_OF_DEFAULT_WORLD):
            with suppress(InputError):  # the format does not fit the layer at all
                if site.obstacle(site.scheme(request), 2):
                    return 1
        return 1 if self.is_bare else 2

    @property
    def is_bare(self) -> bool:
        """Layers that were given by their sizes, and so belong to no decoder."""
        return self.source.startswith(_BARE)

    def notes(self) -> list[str]:
        """What a reader of the times should know about the checkpoint. May read a few small tensors."""
        if not (checkpoint := self.checkpoint):  # so no tensor has confirmed the shapes
            return [f"{self.name}: {note}"] if self.config and (note := unread_note(self.config)) else []
        sites = [site for site in self.sites if not site.is_absent]
        measured = [name for site in sites for name in self._modules(site)]
        untimed = [stored.untimed for name in measured if (stored := checkpoint.describe(name))]
        if unheld := checkpoint.unheld_types():
            untimed.append(f"{self.name}: not timed, since no format of quantbench holds them: {unheld}")
        return list(dict.fromkeys(filter(None, [*checkpoint.warnings, *checkpoint.doubts(*measured), *untimed])))

    def _modules(self, site: Site) -> list[str]:
        return [f"{self.layer_prefix}{site.layers[0]}.{module}" for module in site.projections]

    def require_split(self, site: Site, scheme: Scheme, world: int) -> None:
        require_split(self.name, world, lambda size: self.obstacle(size) or site.obstacle(scheme, size))

    def load(self, site: Site, request: str, rank: int, world: int) -> tuple[Linear, Linear | None]:
        """One rank's shard, and the same shard in float where that is known."""
        scheme = site.scheme(request)
        self.require_split(site, scheme, world)
        seeds = [zlib.crc32(module.encode()) for module in site.projections]
        source = None
        if self.checkpoint is None:
            k = site.shape.in_features
            parts = [
                replace(draw_part(sum(section.rows for section in sections), k, scheme, seed), sections=sections)
                for sections, seed in zip(site.projections.values(), seeds, strict=True)
            ]
        else:
            loaded = self.checkpoint.linear(*self._modules(site)).without_smoothing()
            parts = list(loaded.parts)
            source = loaded if loaded.format == "dense" else None
            if site.stored is None and scheme.base != "dense":
                # The whole is quantized and then cut, as with a quantized checkpoint.
                parts = [
                    replace(encode_part(part.weight.decode(), scheme, seed), sections=part.sections)
                    for part, seed in zip(parts, seeds, strict=True)
                ]

        def shard(layer: Linear) -> Linear:
            if (padded := site.padded(scheme, world)) is not site:
                pairs = zip(layer.parts, padded.projections.values(), strict=True)
                layer = Linear(tuple(part.padded(sections, padded.shape.in_features) for part, sections in pairs))
            return layer if site.shape.axis == "replicated" else layer.shard(site.shape.axis, rank, world)

        return shard(Linear(tuple(parts))), shard(source) if source else None


def bare_source(*sizes: str) -> str:
    """For `open_model`: layers such as "4096x11008", or "4096x512+128+128" for merged projections."""
    return _BARE + ",".join(sizes)


def inline_source(**fields: object) -> str:
    """For `open_model`: a config.json that is in no file, such as a small problem's."""
    return _INLINE + json.dumps(fields)


def _bare_site(size: str) -> Site:
    if not (match := _BARE_LAYER.fullmatch(size)):
        raise InputError(f"a layer's size cannot be {size!r}: write KxN with both above zero, such as 4096x11008")
    k, part_rows = int(match[1]), list(map(int, match[2].split("+")))
    if k * sum(part_rows) > MAX_LAYER_WEIGHTS:
        raise InputError(f"{size} is over the limit of 2^31 weights a layer: check its sizes")
    projections: Projections = {f"part{number}": (Section(rows),) for number, rows in enumerate(part_rows)}
    return Site(size, ShapeClass(size, "replicated", k, [projections], [0]), projections, [0])


def open_model(name_or_path: str) -> Model:
    """A built-in name or a config.json gives synthetic weights; a checkpoint gives its own."""
    if name_or_path.startswith(_BARE):
        return Model(BARE_MODEL, name_or_path, list(map(_bare_site, name_or_path.removeprefix(_BARE).split(","))))
    if name_or_path.startswith(_INLINE + "{"):
        return _synthetic_model("small", name_or_path, Config(json.loads(name_or_path.removeprefix(_INLINE)), "small"))
    path, built_in = Path(name_or_path).expanduser(), built_in_models()
    if name_or_path.lower() in built_in and not path.exists():
        path = built_in[name_or_path.lower()]
    elif not path.exists() and "/" not in name_or_path and path.suffix.lower() != ".gguf":
        raise InputError(
            f"unknown model {name_or_path!r}: give a config.json, a checkpoint, a hub id "
            f"or one of {', '.join(built_in)}"
        )
    name = model_name(path)
    source = str(path.absolute()) if path.exists() else name_or_path  # a worker may be in another folder
    if path.suffix.lower() == ".json" and not path.name.endswith(".index.json") and not path.is_dir():
        return _synthetic_model(name, source, Config(read_object(path), str(path)))

    checkpoint = open_quietly(name_or_path)
    prefix = _layer_prefix(checkpoint)
    sites = [site for shape in _checked_shapes(checkpoint.config) for site in _sites(checkpoint, prefix, shape)]
    is_quantized = any(site.stored and site.stored.base != "dense" for site in sites)
    if not is_quantized and (unheld := checkpoint.unheld_types()):
        raise InputError(
            f"{checkpoint.origin} has no layer in Q4_0, Q8_0, MXFP4 or NVFP4, the GGUF types that can be timed. "
            f"It has {unheld}: time a file of those types, or give this one to `quantbench plan` or `quantbench choose`"
        )
    if all(site.is_absent for site in sites):
        raise checkpoint.config.error("none of the linear layers it describes is in the weights: use their own config")
    if not checkpoint.quant_method:
        sites = [replace(site, stored=None) for site in sites]
    elif not is_quantized:
        raise checkpoint.config.error(
            f"it says {checkpoint.quant_method}, but every linear layer is float: remove the quantization config"
        )
    return Model(name, source, sites, checkpoint, prefix, checkpoint.config)


def _synthetic_model(name: str, source: str, config: Config) -> Model:
    sites = [Site(shape.name, shape, shape.spellings[0], shape.layers) for shape in _checked_shapes(config)]
    return Model(name, source, sites, config=config)


def _checked_shapes(config: Config) -> list[ShapeClass]:
    if not config.fields:
        raise config.error("it is missing or empty: put the model's config.json beside its weights")
    shapes = shape_classes(config)
    for shape in shapes:
        k, n = shape.shard_shape(shape.spellings[0], 1)
        if k * n > MAX_LAYER_WEIGHTS:
            raise config.error(f"{shape.name} has {k} x {n} weights, over the limit of 2^31 a layer: check its sizes")
    return shapes


def _layer_prefix(checkpoint: Checkpoint) -> str:
    matches = filter(None, map(_LAYER_PREFIX.match, checkpoint.store.tensors))
    prefixes = Counter(match[1] for match in matches if not OTHER_TOWERS.search(match[1]))
    return prefixes.most_common(1)[0][0] if prefixes else ""


def _sites(checkpoint: Checkpoint, prefix: str, shape: ShapeClass) -> Iterator[Site]:
    alike: dict[tuple[str, Scheme | None], tuple[Projections, list[int]]] = {}
    for layer in shape.layers:
        by_scheme = _projections_by_scheme(checkpoint, f"{prefix}{layer}.", shape)
        for scheme, projections in by_scheme.items():
            short_names = [module.rpartition(".")[2].replace("_proj", "") for module in projections]
            name = ".".join([shape.name, *short_names]) if len(by_scheme) > 1 else shape.name
            alike.setdefault((name, scheme), (projections, []))[1].append(layer)

    for (name, scheme), (projections, layers) in alike.items():
        rivals = [other for other_name, other in alike if other_name == name and other != scheme]
        tag = ""
        if scheme is None:
            tag = "absent" if rivals else ""
        elif any(rivals):
            tag = scheme.label if any(rival and rival.format == scheme.format for rival in rivals) else scheme.format
        yield Site(name, shape, projections, layers, scheme, is_absent=scheme is None, tag=tag)


def _projections_by_scheme(
    checkpoint: Checkpoint, layer: str, shape: ShapeClass
) -> Mapping[Scheme | None, Projections]:
    for spelling in shape.spellings:
        unheld = {module: rows for module, rows in spelling.items() if checkpoint.is_unheld(layer + module)}
        held = (module for module in spelling if module not in unheld)
        described = {module: stored for module in held if (stored := checkpoint.describe(layer + module))}
        if len(described) + len(unheld) < len(spelling):
            continue
        by_scheme: dict[Scheme | None, Projections] = defaultdict(dict, {None: unheld} if unheld else {})
        for module, stored in described.items():
            expected = sum(section.rows for section in spelling[module]), shape.in_features
            if stored.shape != expected:
                raise checkpoint.config.error(
                    f"it implies [N, K] = {list(expected)} for {layer}{module}, which is {list(stored.shape)}: "
                    "use the config that was saved with these weights"
                )
            # Float layers are cast to the kernel's dtype, so their own width sets none apart.
            by_scheme[DENSE if stored.scheme.base == "dense" else stored.scheme][module] = spelling[module]
        return by_scheme
    return {None: shape.spellings[0]}
