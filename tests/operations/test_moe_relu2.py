"""Experts with squared ReLU: Nemotron-H's, which have no gate, and gated ones."""

import json

import pytest
import torch
from transformers import NemotronHConfig, Qwen3MoeConfig
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from quantbench import InputError, Unsupported
from quantbench.checkpoints.model import inline_source
from quantbench.errors import KernelFault
from quantbench.kernels.registry import load_kernels
from quantbench.operations.inputs import Draw
from quantbench.operations.moe.small import small_model
from quantbench.operations.operation import Tiling
from quantbench.operations.trial import Arithmetic
from support.checking import as_kernel, built_in, check_and_time
from support.moe_zoo import BY_EXPERT, FEW_SAMPLES, MOE, QUANTIZERS, plain_loop, problem_of, small_experts
from support.samples import relative_error, write_checkpoint

BF16, FP16, FP32, CPU = torch.bfloat16, torch.float16, torch.float32, torch.device("cpu")
EXACT, BOTH, slow = Arithmetic(FP32), ["relu2", "gated_relu2"], pytest.mark.slow
E, H, WIDTH = 5, 128, 192
SIZES = {"hidden_size": H, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 32}
SIZES |= {"num_experts_per_tok": 2, "moe_intermediate_size": WIDTH, "experts_implementation": "eager"}


def randomized(module):
    generator = torch.Generator().manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return module


def nemotron(folder, is_stacked=False, **fields):
    config = NemotronHConfig(**SIZES, n_routed_experts=E, layers_block_type=["moe"], **fields)
    module, home = randomized(NemotronHExperts(config)), "backbone.layers.0.mixer.experts"
    stacks = module.state_dict().items()
    if is_stacked:
        tensors = {f"{home}.{name}": stack for name, stack in stacks}
    else:
        tensors = {f"{home}.{n}.{name}.weight": stack[n].clone() for name, stack in stacks for n in range(E)}
    return write_checkpoint(folder, config.to_dict(), tensors), module


def gated(folder):
    config = Qwen3MoeConfig(**SIZES, num_hidden_layers=1, num_experts=E, hidden_act="relu2")
    module = randomized(Qwen3MoeExperts(config))
    tensors = {f"model.layers.0.mlp.experts.{name}": stack for name, stack in module.state_dict().items()}
    return write_checkpoint(folder, config.to_dict(), tensors), module


@pytest.mark.parametrize(
    ("write", "fields"),
    [(nemotron, {}), (nemotron, {"is_stacked": True}), (nemotron, {"moe_latent_size": 64}), (gated, {})],
    ids=["nemotron", "stacked", "latent", "gated"],
)
def test_the_reference_is_what_transformers_own_experts_give(tmp_path, write, fields):
    folder, module = write(tmp_path, **fields)
    loaded = MOE.load(problem_of(folder, "dense"))
    for trial in loaded.trials([loaded.draw(Draw(9, kind), EXACT) for kind in ("plain", "massive")], EXACT):
        x, ids, weights = trial.inputs
        assert relative_error(trial.expected, module.double()(x.double(), ids.long(), weights.double())) < 1e-12


@pytest.mark.parametrize("options", [(), BY_EXPERT], ids=["by width", "by expert"])
def test_the_ranks_sum_to_transformers(tmp_path, options):
    folder, module = nemotron(tmp_path)
    whole, first = MOE.load(problem_of(folder, "dense")), MOE.load(problem_of(folder, "dense", 2, options))
    split, (x, ids, weights) = first.router.split, whole.draw(Draw(9, "plain"), EXACT)
    inputs = [(x, split.local_ids(ids, rank), weights) for rank in range(2)]
    outputs = [plain_loop(whole.copy(CPU, 0).shard(split, rank))(*inputs[rank]) for rank in range(2)]
    assert relative_error(sum(outputs), module(x, ids.long(), weights)) < 1e-6
    assert relative_error(outputs[0], first.trials(inputs[:1], EXACT)[0].expected) < 1e-6


@pytest.mark.parametrize("request_", ["nvfp4", pytest.param("paro_mxfp4", marks=slow)])
def test_a_float_checkpoint_is_quantized(tmp_path, request_):
    loaded = MOE.load(problem_of(nemotron(tmp_path)[0], request_, world=2))
    check_and_time(built_in(f"native_moe_loop_{request_}"), loaded, 3, timing=FEW_SAMPLES)
    assert 0.05 < loaded.format_error < 0.15


def test_bytes_and_flop_count_two_projections():
    loaded = small_experts("int8", "relu2", hidden=64, width=32)
    expert_bytes = 2 * 64 * 32 + 4 * (32 + 64)  # with a float32 scale for each row
    assert (loaded.stored_bytes, loaded.bytes_read(1)) == (9 * expert_bytes, 3 * expert_bytes)
    assert loaded.bytes_and_flop(1, FP32)[1] == 3 * 2 * (2 * 64 * 32)


@pytest.mark.parametrize("activation", BOTH)
def test_small_problems_keep_the_activation(activation):
    real = problem_of(small_model(32, 4, 2688, 1856, activation), "mxfp4")
    for small, *_ in MOE.tiled_problems([real], 8, Tiling(16, 64, 128)):
        assert MOE.load(problem_of(small.model, small.request)).activation == activation


def test_another_activation_with_no_gate_is_refused():
    fields = json.loads(small_model(4, 2, 64, 64, "relu2").partition(":")[2]) | {"mlp_hidden_act": "silu"}
    with pytest.raises(InputError, match=r"use silu with no gate.*--op=linear"):
        MOE.require_problem(problem_of(inline_source(**fields)))


@pytest.mark.parametrize("activation", BOTH)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("declared", [None, pytest.param("e4m3/token", marks=slow)])
def test_a_plain_loop_passes(declared, dtype, activation):
    kernel = as_kernel(lambda layer: plain_loop(layer, QUANTIZERS[declared]), dtype, declared)
    check_and_time(kernel, small_experts("int4", activation), 1, timing=FEW_SAMPLES)


WRONG = {
    "no square": ("relu2", lambda _, up: up.relu()),
    "no relu": ("relu2", lambda _, up: up.square()),
    "leaks": ("relu2", lambda _, up: torch.nn.functional.leaky_relu(up, 0.25).square()),
    "up as its own gate": ("relu2", lambda _, up: torch.nn.functional.silu(up) * up),
    "clamps": ("relu2", lambda _, up: up.clamp(0, 7).square()),
    "swaps gate and up": ("gated_relu2", lambda _, gate, up: up.relu().square() * gate),
    "squares the product": ("gated_relu2", lambda _, gate, up: (gate.relu() * up).square()),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_activation_fails_in_bfloat16(name):
    activation, activate = WRONG[name]
    kernel = as_kernel(lambda layer: plain_loop(layer, activate=activate), BF16)
    with pytest.raises(KernelFault, match="wrong result"):
        check_and_time(kernel, small_experts("int4", activation), 1, timing=FEW_SAMPLES)


MOE_KERNELS = [kernel for kernel in load_kernels() if kernel.op == "moe"]


@slow
@pytest.mark.parametrize("activation", BOTH)
@pytest.mark.parametrize("kernel", [own for own in MOE_KERNELS if "cpu" in own.targets], ids=lambda own: own.name)
def test_a_built_in_kernel_is_right_and_only_a_fused_one_may_refuse(kernel, activation):
    loaded = small_experts(kernel.formats[0], activation, experts=4, top_k=2, hidden=128)
    try:
        check_and_time(kernel, loaded, 1, timing=FEW_SAMPLES)
    except Unsupported as refusal:
        reason = str(refusal)
    else:
        return
    assert activation in reason
    assert not kernel.name.startswith(("torch_", "native_moe_loop_"))


@pytest.mark.parametrize("activation", BOTH)
def test_the_cuda_kernels_refuse(activation):
    with pytest.raises(Unsupported, match="gated by silu"):
        built_in("cuda_moe_int4").function(small_experts("int4", activation).copy(CPU, 0))
