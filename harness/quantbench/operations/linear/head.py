"""The output head, which gives the logits. It is split by vocabulary, and is by far a model's largest linear layer."""

from contextlib import suppress
from dataclasses import replace
from functools import cache

from quantbench.checkpoints.architectures.shapes import HEAD, single
from quantbench.checkpoints.checkpoint import Checkpoint
from quantbench.checkpoints.model import Model, Site
from quantbench.errors import InputError, Unsupported
from quantbench.formats.encoding import draw_part, encode_part
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import blocks_along, rounded_up
from quantbench.formats.splits import Section
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.memory import host_bytes

_VOCABULARY_MULTIPLE = 64  # vLLM pads to it before it splits
_BYTES_A_WEIGHT = 18  # at most: as stored, in float32 for a kernel, two copies of that, and one on its way


@cache  # a site is known by its identity
def head_site(model: Model) -> Site | None:
    """None if the config has no vocabulary, or the checkpoint no head that can be read."""
    if model.config is None:
        return None
    with suppress(InputError):
        vocabulary, hidden, module, stored = model.config.size("vocab_size"), model.config.hidden, HEAD, None
        if model.checkpoint:
            module = _module(model.checkpoint, model.layer_prefix, bool(model.config.get("tie_word_embeddings")))
            described = model.checkpoint.describe(module)
            if described is None or described.shape[1] != hidden:
                return None
            vocabulary, stored = described.shape[0], described.scheme if described.scheme.base != "dense" else None
        shape = single(HEAD, "column", module, hidden, Section(vocabulary), [0])
        return Site(HEAD, shape, shape.spellings[0], shape.layers, stored)
    return None


def head_rows(site: Site, world: int) -> int:
    """Rank 0's."""
    ((section,),) = site.projections.values()
    padded = rounded_up(section.rows, _VOCABULARY_MULTIPLE)
    return min(section.rows, blocks_along(padded, world))


def load_head(model: Model, site: Site, request: str, world: int) -> LinearOperands:
    """Only rank 0's rows are drawn or quantized."""
    rows, columns, scheme = head_rows(site, world), site.shape.in_features, site.scheme(request)
    if (needed := rows * columns * _BYTES_A_WEIGHT) > host_bytes():
        raise Unsupported(
            f"{HEAD} may need {needed / 1e9:.0f} GB with its copies, and there are {host_bytes() / 1e9:.0f}: "
            "use a larger --tp"
        )
    if model.checkpoint is None:
        return LinearOperands(Linear((draw_part(rows, columns, scheme, seed=0),)))
    (whole,) = model.checkpoint.linear(*site.projections).without_smoothing().parts
    part = replace(whole, weight=whole.weight.take_rows([range(rows)]), sections=())
    if site.stored:
        return LinearOperands(Linear((part,)))
    encoded = part if scheme.base == "dense" else encode_part(part.weight.decode(), scheme)
    return LinearOperands(Linear((encoded,)), Linear((part,)))


def _module(checkpoint: Checkpoint, layer_prefix: str, is_tied: bool) -> str:
    heads = (name.rpartition(".")[0] for name in checkpoint.store.tensors if f"{HEAD}." in name)
    embeddings = layer_prefix.removesuffix("layers.") + "embed_tokens"
    return min(heads, key=len, default=embeddings if is_tied else HEAD)
