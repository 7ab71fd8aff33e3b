"""The kernels and sizes that mutants are checked on, and the wider calls that show whether a result has changed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from quantbench.checkpoints.model import bare_source, inline_source, open_model
from quantbench.kernels.registry import Declaration
from quantbench.operations import operation_named
from quantbench.operations.moe.small import small_model
from quantbench.operations.operation import Problem
from quantbench.operations.options import OptionValues
from quantbench.runner.cases.case import Case

_open_model = cache(open_model)


@dataclass(frozen=True)
class Setup:
    """As the options of one run of pytest."""

    kernel: str
    request: str
    model: str = bare_source("2560x128+64+64")
    options: OptionValues = ()
    world: int = 1
    activation: str = "silu"

    @property
    def name(self) -> str:
        return f"{self.kernel}/{self.request}"

    def case(self, kernel: Declaration, target: str, batch: int) -> Case:
        operation, model = operation_named(kernel.op), _open_model(self.model)
        problem = Problem(operation, model, self.world, operation.sites(model)[0], self.request, self.options)
        return Case(target, problem, kernel, batch)

    def wider(self, op: str) -> Iterator[tuple["Setup", int]]:
        """Sizes and M that no check has."""
        if op == "linear":
            sizes = {"384x48+16+32": (4, 130), "4224x80": (12, 24), "33024x16": (4,), "160x21": (7,)}
            setups = {replace(self, model=bare_source(size)): batches for size, batches in sizes.items()}
        elif op == "moe":
            layers = {(6, 3, 384, 128): (4, 90), (40, 2, 160, 96): (7,), (2, 2, 128, 128): (600,)}
            setups = {replace(self, model=small_model(*sizes, self.activation)): m for sizes, m in layers.items()}
        else:
            heads = {(14, 2, 80, 700, 333): (3,), (20, 1, 256, 290, None): (7,)}
            setups = {_attention(self.kernel, self.request, *sizes): batches for sizes, batches in heads.items()}
        return ((setup, batch) for setup, batches in setups.items() for batch in batches)


def _moe(kernel: str, request: str, activation: str, is_expert_parallel: bool = False) -> Setup:
    options, world = ((("expert_parallel", 1),), 2) if is_expert_parallel else ((), 1)
    return Setup(kernel, request, small_model(8, 2, 256, 256, activation), options, world, activation)


def _attention(kernel: str, request: str, heads: int, kv: int, dim: int, context: int, window: int | None) -> Setup:
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv, "head_dim": dim, "sliding_window": window}
    model = inline_source(**sizes, hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    return Setup(kernel, request, model, (("context", context),))


# For a mutant that has no effect at the sizes below, if its reading names one.
OTHER_LAYERS = {
    "ragged N": bare_source("160x21"),
    "narrow parts": bare_source("384x48+16+32"),
    "four parts": bare_source("256x64+64+64+64"),
    "many experts": small_model(256, 2, 128, 128),
    "wide pairs": small_model(8, 8, 5120, 128),
}

SETUPS = {
    "cpu": [
        Setup("native_int4", "int4"),
        Setup("native_nvfp4", "nvfp4"),
        Setup("native_fp8", "fp8:block"),
        Setup("native_fp8", "fp8"),
        Setup("native_int8", "int8"),
        Setup("native_bf16", "dense"),
        Setup("native_paro_mxfp4_two_pass", "paro_mxfp4"),
        _moe("native_moe_paro_int4", "paro_int4", "silu", is_expert_parallel=True),
        _moe("native_moe_mxfp4", "mxfp4", "gpt_oss"),
        _moe("native_moe_nvfp4", "nvfp4", "gelu_tanh"),
        _attention("native_attention", "dense", 8, 1, 64, 600, None),
        _attention("native_attention", "fp8", 4, 2, 64, 300, 128),
        _attention("native_attention", "nvfp4", 4, 2, 64, 150, None),
    ],
    "sm120": [
        Setup("cuda_int4", "int4"),
        Setup("cuda_nvfp4", "nvfp4"),
        Setup("cuda_nvfp4_w4a4", "nvfp4"),
        Setup("cuda_mxfp4_w4a4", "mxfp4"),
        Setup("cuda_fp8", "fp8"),
        Setup("cuda_int8", "int8"),
        Setup("cuda_paro_mxfp4_single_overlapped", "paro_mxfp4"),
        _moe("cuda_moe_int4", "int4", "silu", is_expert_parallel=True),
        _moe("cuda_moe_mxfp4", "mxfp4", "gpt_oss"),
        Setup("triton_int4", "int4"),
        Setup("triton_int8", "int8"),
        Setup("triton_fp8_block", "fp8:block"),
        Setup("triton_nvfp4_w4a4", "nvfp4"),
        Setup("triton_paro_mxfp4_fused", "paro_mxfp4"),
        _attention("triton_attention", "fp8", 4, 2, 64, 300, None),
        _attention("triton_attention", "nvfp4", 4, 2, 64, 300, 128),
    ],
    "sm70": [
        Setup("triton_nvfp4", "nvfp4"),
        Setup("triton_paro_int4", "paro_int4"),
        *(Setup(f"cuda_{request}", request) for request in ("int4", "mxfp4", "nvfp4", "fp8", "int8")),
    ],
}
