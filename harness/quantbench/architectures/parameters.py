"""A decoder's parameters: the linear layers that get quantized, and those that stay in float."""

from dataclasses import dataclass

from quantbench.architectures import gqa
from quantbench.architectures.config import Config
from quantbench.architectures.decoder import shape_classes
from quantbench.architectures.shapes import ShapeClass

_NORMS_EACH_HEAD = ("qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next", "gemma3")
_FOUR_NORMS_A_LAYER = ("gemma2", "gemma3")
_IGNORE_ATTENTION_BIAS = ("mistral", "mixtral", "phi3", "qwen2", "qwen2_moe")
_READ_MLP_BIAS = ("", "llama", "granite", "smollm3", "deepseek_v2")


@dataclass(frozen=True)
class Matrices:
    """One projection, in every layer and expert that has it."""

    shape: ShapeClass
    columns: int  # K on one rank
    rows: int  # N on one rank
    count: int


@dataclass(frozen=True)
class Parameters:
    """What one rank holds."""

    linear: list[Matrices]
    embeddings: int  # with the output head, unless it is tied; split by vocabulary
    small: int  # norms, biases, routers and GDN's gates and convolution; taken as whole on every rank

    @property
    def total(self) -> int:
        return sum(each.count * each.rows * each.columns for each in self.linear) + self.embeddings + self.small


def count_parameters(config: Config, world: int = 1) -> Parameters:
    """Of the language model alone: no vision tower and no multi-token-prediction head."""
    shapes = shape_classes(config)
    linear = [
        Matrices(shape, *shape.shard_shape({module: sections}, world), _copies(shape))
        for shape in shapes
        for module, sections in shape.spellings[0].items()
    ]
    tables = 1 if config.fields.get("tie_word_embeddings") else 2
    embeddings = tables * -(-config.size("vocab_size") // world) * config.hidden
    norms = (4 if config.model_type in _FOUR_NORMS_A_LAYER else 2) * len(config.layers) + 1
    small = sum(len(shape.layers) * _beside(config, shape) + _biases(config, shape) for shape in shapes)
    return Parameters(linear, embeddings, norms * config.hidden + small)


def _copies(shape: ShapeClass) -> int:
    return len(shape.layers) * (shape.routing.experts if shape.routing else 1)


def _beside(config: Config, shape: ShapeClass) -> int:
    """The small parameters of one layer that come with this class."""
    family = config.model_type
    if shape.name == "attn_qkv":
        heads, kv_heads, head_dim = gqa.head_sizes(config)
        sinks, whole_norms = heads * (family == "gpt_oss"), (heads + kv_heads) * head_dim * (family == "olmo2")
        return sinks + whole_norms + 2 * head_dim * (family in _NORMS_EACH_HEAD)
    if shape.name == "mla_a":
        return config.size("q_lora_rank", default=0) + config.size("kv_lora_rank")
    if shape.name == "gdn_in":
        heads, head_dim = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
        convolved = shape.shard_shape(shape.spellings[0], 1)[1] - heads * head_dim  # q, k and v, without z
        # Two gates, each a projection and a constant for every head; the output's norm; the convolution.
        return 2 * heads * (config.hidden + 1) + head_dim + convolved * config.size("linear_conv_kernel_dim")
    if shape.name == "moe_down" and shape.routing:
        return shape.routing.experts * (config.hidden + (family == "gpt_oss"))  # the router
    if shape.name == "shared_down" and config.size("shared_expert_intermediate_size", default=0):
        return config.hidden  # its gate
    return 0


def _biases(config: Config, shape: ShapeClass) -> int:
    fields, family = config.fields, config.model_type
    if shape.name in ("attn_qkv", "attn_out", "mla_a"):
        is_biased = fields.get("attention_bias") and family not in _IGNORE_ATTENTION_BIAS
        is_biased = is_biased or (shape.name == "attn_qkv" and fields.get("qkv_bias"))
    elif shape.routing:
        is_biased = family == "gpt_oss"
    else:
        is_biased = shape.name.startswith(("mlp_", "shared_")) and fields.get("mlp_bias") and family in _READ_MLP_BIAS
    return _copies(shape) * shape.shard_shape(shape.spellings[0], 1)[1] if is_biased else 0
