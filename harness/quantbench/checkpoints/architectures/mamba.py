"""Mamba-2, as Nemotron-H has it."""

from collections.abc import Sequence

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.shapes import Projections, ShapeClass, single
from quantbench.formats.splits import Section


def _sections(config: Config) -> tuple[Section, Section]:
    """(x, which is as large as the gate; B, which is as large as C)"""
    heads, groups = config.size("mamba_num_heads"), config.size("mamba_n_groups", "n_groups")
    inner = Section(heads * config.size("mamba_head_dim"), heads)
    return inner, Section(groups * config.size("ssm_state_size"), groups, replicate=groups == 1)


def _kernel(config: Config) -> int:
    return config.size("mamba_d_conv", "conv_kernel")


def shape_classes(config: Config, layers: Sequence[int]) -> list[ShapeClass]:
    inner, group = _sections(config)
    projection: Projections = {"mixer.in_proj": (inner, inner, group, group, Section(inner.heads, inner.heads))}
    taps = _kernel(config) + (1 if config.get("mamba_conv_bias", config.get("use_conv_bias")) else 0)
    # The convolution; A, D and the step's bias for each head; the output's norm.
    beside = (inner.rows + 2 * group.rows) * taps + 3 * inner.heads + inner.rows
    is_biased = bool(config.get("use_bias"))
    return [
        ShapeClass("mamba_in", "column", config.hidden, [projection], layers, is_biased=is_biased, beside=beside),
        single("mamba_out", "row", "mixer.out_proj", inner.rows, Section(config.hidden), layers, is_biased),
    ]


def state_elements(config: Config, world: int) -> tuple[int, int]:
    """(convolution, recurrent) of one request in one layer, on one rank"""
    inner, group = (section.shard(world).rows for section in _sections(config))
    return (inner + 2 * group) * (_kernel(config) - 1), inner * config.size("ssm_state_size")
