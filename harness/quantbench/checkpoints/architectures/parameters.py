"""A decoder's parameters: the linear layers that get quantized, and those that stay in float."""

from dataclasses import dataclass

from quantbench.checkpoints.architectures import compressed, gqa
from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.decoder import shape_classes
from quantbench.checkpoints.architectures.layers import SLIDING, attention_layers, layer_kinds
from quantbench.checkpoints.architectures.shapes import ShapeClass


@dataclass(frozen=True)
class Matrices:
    """One projection, in every layer and expert that has it."""

    shape: ShapeClass
    columns: int  # K on one rank
    rows: int  # N on one rank
    count: int
    module: str  # within a layer


@dataclass(frozen=True)
class Parameters:
    """What one rank holds."""

    linear: list[Matrices]
    embeddings: int  # with the output head, unless it is tied; split by vocabulary
    small: int  # norms, biases, routers, gates and convolutions; taken as whole on every rank

    @property
    def total(self) -> int:
        linear = sum(matrices.count * matrices.rows * matrices.columns for matrices in self.linear)
        return linear + self.embeddings + self.small


def count_parameters(config: Config, world: int = 1) -> Parameters:
    """Of the language model alone: no vision tower and no multi-token-prediction head."""
    shapes, hidden, layers = shape_classes(config), config.hidden, len(config.layers)
    linear = [matrices for shape in shapes for matrices in matrices_of(shape, world)]
    tables = 1 if config.get("tie_word_embeddings") and config.family.can_tie else 2
    embeddings = tables * -(-config.size("vocab_size") // world) * hidden
    small = (config.family.norms * layers + 1) * hidden + sum(len(shape.layers) * shape.beside for shape in shapes)
    small += sum(_copies(s) * s.shard_shape(s.spellings[0], 1)[1] for s in shapes if s.is_biased)
    if width := config.size("hidden_size_per_layer_input", default=0):
        embeddings += -(-config.size("vocab_size_per_layer_input") // world) * layers * width
        small += hidden * layers * width + width  # their projection and its norm
    return Parameters(linear, embeddings, small + _own_floats(config))


def _own_floats(config: Config) -> int:
    """What only one family has, and no shape class has beside it."""
    match config.model_type:
        case "deepseek_v4":
            return compressed.float_parameters(config)
        case "nemotron-nas":  # a norm before each attention and each MLP
            return (len(attention_layers(config)) + sum(map(bool, config.entries("mlp_widths")))) * config.hidden
        case "mimo_v2_flash" if config.get("add_swa_attention_sink_bias"):
            layers = zip(gqa.heads_of_layers(config), layer_kinds(config), strict=True)
            return sum(sizes.heads for sizes, kind in layers if kind == SLIDING)
        case "kimi_linear" if config.size("attn_res_block_size", default=0):
            # Each attention, each MLP and the output weighs the earlier residuals, with a norm and a vector.
            return 2 * (2 * len(config.layers) + 1) * config.hidden
    return 0


def matrices_of(shape: ShapeClass, world: int) -> list[Matrices]:
    return [
        Matrices(shape, *shape.shard_shape({module: sections}, world), _copies(shape), module)
        for module, sections in shape.spellings[0].items()
    ]


def _copies(shape: ShapeClass) -> int:
    return len(shape.layers) * (shape.routing.experts if shape.routing else 1)
