"""--op=moe: its reference against transformers, its split, its routing and bytes, and its way through the suite."""

import json
import re
from dataclasses import replace

import pytest
import torch
from transformers import GptOssConfig, MixtralConfig, Qwen3MoeConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from typer.testing import CliRunner

from quantbench import InputError, Unsupported
from quantbench.checkpoints.model import inline_source, open_model
from quantbench.cli import app
from quantbench.errors import KernelFault
from quantbench.kernels.registry import load_kernels
from quantbench.operations.inputs import Draw
from quantbench.operations.moe.small import small_model
from quantbench.operations.operation import Tiling
from quantbench.operations.trial import Arithmetic
from quantbench.runner.cases.matrix import Selection, list_cases
from quantbench.runner.checks.trials import draw_trials
from support.checking import BRIEF, as_kernel, built_in, check_and_time
from support.moe_zoo import BY_EXPERT, MOE, plain_loop, problem_of, small_experts
from support.samples import FAKE_SMALL_CACHE_CPU, ROOT, relative_error, write_checkpoint, write_json

FP32, CPU = Arithmetic(torch.float32), torch.device("cpu")
E, H, WIDTH = 5, 64, 160
SIZES = {"hidden_size": H, "num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 32}
SIZES |= {"num_experts_per_tok": 2, "experts_implementation": "eager"}
EXPERTS = "model.layers.0.mlp.experts"


def randomized(module):
    generator = torch.Generator().manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator))
    return module


def gpt_oss(folder, is_mxfp4=True, change=lambda tensors: None):
    config = GptOssConfig(**SIZES, num_local_experts=E, intermediate_size=WIDTH)
    module = randomized(GptOssExperts(config))
    tensors, fields = dict(module.state_dict()), config.to_dict()
    for name in ("gate_up_proj", "down_proj") if is_mxfp4 else ():
        generator, (_, k, n) = torch.Generator().manual_seed(1), tensors.pop(name).shape
        blocks = torch.randint(256, (E, n, k // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 125, (E, n, k // 32), dtype=torch.uint8, generator=generator)
        getattr(module, name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        fields["quantization_config"] = {"quant_method": "mxfp4"}
    change(tensors)
    return write_checkpoint(folder, fields, {f"{EXPERTS}.{name}": tensor for name, tensor in tensors.items()}), module


def stacked_qwen(folder):
    config = Qwen3MoeConfig(**SIZES, num_experts=E, moe_intermediate_size=WIDTH, hidden_act="gelu_pytorch_tanh")
    module = randomized(Qwen3MoeExperts(config))
    tensors = {f"{EXPERTS}.{name}": tensor for name, tensor in module.state_dict().items()}
    return write_checkpoint(folder, config.to_dict(), tensors), module


def mixtral(folder, change=lambda tensors: None):
    config = MixtralConfig(**SIZES, num_local_experts=E, intermediate_size=WIDTH)
    module, tensors = randomized(MixtralExperts(config)), {}
    for number in range(E):
        weights = zip(
            ("w1", "w3", "w2"), (*module.gate_up_proj[number].chunk(2), module.down_proj[number]), strict=True
        )
        tensors |= {f"model.layers.0.block_sparse_moe.experts.{number}.{n}.weight": w.clone() for n, w in weights}
    change(tensors)
    return write_checkpoint(folder, config.to_dict(), tensors), module


@pytest.mark.parametrize("write", [gpt_oss, lambda folder: gpt_oss(folder, False), stacked_qwen, mixtral])
def test_the_reference_is_what_transformers_own_experts_give(tmp_path, write):
    folder, module = write(tmp_path)
    loaded = MOE.load(problem_of(folder, "dense"))
    for trial in loaded.trials([loaded.draw(Draw(9, kind), FP32) for kind in ("plain", "massive")], FP32):
        x, ids, weights = trial.inputs
        assert relative_error(trial.expected, module.double()(x.double(), ids.long(), weights.double())) < 1e-12


def test_gpt_oss_is_cut_at_whole_blocks_and_its_ranks_sum_to_transformers(tmp_path):
    folder, module = gpt_oss(tmp_path)
    whole, problem = MOE.load(problem_of(folder, "mxfp4")), problem_of(folder, "mxfp4", world=4)
    assert (problem.refusal(), MOE.dimensions(problem)) == (None, {"E": E, "top": 2, "H": H, "I": 64})
    x, ids, weights = whole.draw(Draw(9, "plain"), FP32)
    shards = [whole.copy(CPU, 0).shard(problem.site.split("mxfp4", 4, False), rank) for rank in range(4)]
    outputs = [plain_loop(shard)(x, ids, weights) for shard in shards]
    assert relative_error(sum(outputs), module(x, ids.long(), weights)) < 1e-6
    assert not outputs[3].any(), "160 channels are 64, 64, 32 and none"
    assert relative_error(outputs[0], MOE.load(problem).trials([(x, ids, weights)], FP32)[0].expected) < 1e-6


@pytest.mark.parametrize(("world", "width"), [(1, 2880), (2, 1440), (4, 736), (8, 384)])
def test_the_real_gpt_oss_has_vllms_widths(world, width):
    problem = problem_of(small_model(32, 4, 2880, 2880, "gpt_oss"), "mxfp4", world)
    assert (problem.refusal(), MOE.dimensions(problem)["I"]) == (None, width)


@pytest.mark.parametrize("request_", ["int4", "paro_mxfp4"])
def test_a_float_checkpoint_is_quantized_and_its_format_error_reported(tmp_path, request_):
    loaded = MOE.load(problem_of(mixtral(tmp_path)[0], request_, world=2))
    check_and_time(built_in(f"native_moe_{request_}"), loaded, 3)
    assert 0.05 < loaded.format_error < 0.15


def as_modelopt_fp8(tensors):
    """Each projection of each expert gets scales of its own."""
    for number, name in enumerate(list(tensors)):
        scale = tensors[name].abs().max() / 448
        tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
        tensors[name.replace("weight", "input_scale")] = torch.tensor(0.1 + number / 64)


def with_static_scales(layer, scales_of=lambda expert: expert):
    def product(x, linear, owner):
        scales = (part.weight.input_scale for part in owner.parts)
        rounded = ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for scale in scales)
        return [operand @ part.weight.decode().T for operand, part in zip(rounded, linear.parts, strict=True)]

    def call(x, ids, weights):
        y = torch.zeros_like(x)
        for number, expert in enumerate(layer.experts):
            hidden = layer.gating(*product(x, expert.gate_up, scales_of(expert).gate_up))
            y += product(hidden, expert.down, scales_of(expert).down)[0] * (weights * (ids == number)).sum(1)[:, None]
        return y

    return call


def test_a_quantized_checkpoints_experts_are_held_to_their_own_input_scales(tmp_path):
    folder, module = mixtral(tmp_path, as_modelopt_fp8)
    write_json(folder / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    assert {case.problem.request for case in cases_of(str(folder))} == {"fp8"}
    loaded = MOE.load(problem_of(folder, "fp8"))
    (trial,) = loaded.trials([loaded.draw(Draw(9, "plain"), FP32)], FP32)
    assert relative_error(trial.expected, module(trial.inputs[0], trial.inputs[1].long(), trial.inputs[2])) < 0.06
    check_and_time(as_kernel(with_static_scales, torch.float32, "e4m3/static"), loaded, 8)
    firsts = as_kernel(
        lambda layer: with_static_scales(layer, lambda _: layer.experts[0]), torch.float32, "e4m3/static"
    )
    with pytest.raises(KernelFault, match="wrong result before timing"):
        check_and_time(firsts, loaded, 8)


@pytest.mark.parametrize(
    ("write", "change", "message"),
    [
        (
            lambda *given: gpt_oss(given[0], True, given[1]),
            lambda t: t.pop("down_proj_bias"),
            "down_proj_bias is missing",
        ),
        (
            mixtral,
            lambda t: t.pop(next(name for name in t if "experts.3.w2" in name)),
            "no linear layer .*experts.3.w2",
        ),
        (mixtral, lambda t: t.update({name: t[name].T for name in t if "experts.4.w2" in name}), "expert 4 of layer 0"),
    ],
    ids=["no bias", "an expert is missing", "an expert has another size"],
)
def test_a_broken_checkpoint_gets_one_line(tmp_path, write, change, message):
    with pytest.raises(InputError, match=message):
        MOE.load(problem_of(write(tmp_path, change)[0], "dense")).copy(CPU, 0)


def cases_of(model, **choices):
    return list_cases(Selection([open_model(model)], load_kernels(), ["cpu"], [1], operations=["moe"], **choices))


def test_a_format_that_leaves_out_the_stored_experts_is_refused_beside_another_operation(tmp_path):
    model = open_model(str(gpt_oss(tmp_path)[0]))
    with pytest.raises(InputError, match=r"no experts are stored as fp8.*add mxfp4 to --format"):
        list_cases(Selection([model], load_kernels(), ["cpu"], formats=["fp8"], operations=["moe", "attention"]))


def test_layers_in_different_formats_are_sites_of_their_own(tmp_path):
    def three_layers(tensors):
        plain = dict(tensors)
        as_modelopt_fp8(tensors)
        for name, tensor in list(tensors.items()):
            if "w2" not in name:
                tensors[name.replace("layers.0", "layers.2")] = tensor.clone()
        for name, tensor in plain.items():
            tensors[name.replace("layers.0", "layers.1")] = tensor
            tensors.setdefault(name.replace("layers.0", "layers.2"), tensor.clone())

    folder = mixtral(tmp_path, three_layers)[0]
    fields = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", fields | {"num_hidden_layers": 4})
    write_json(folder / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    cases = cases_of(str(folder), worlds=[1])
    mixed = "an expert's projections are fp8:tensor and dense: measure them with --op=linear"
    assert len({case.id for case in cases}) == len(cases)
    assert {case.problem.site.key: case.problem.refusal() for case in cases} == {
        "moe/fp8:tensor": None,
        "moe/dense": None,
        "moe.layer2/fp8:tensor+dense": mixed,
    }
    assert MOE.layers_by_site(cases[0].problem.model)["moe/absent"] == 1


def changed_qwen(**fields):
    return inline_source(**json.loads((ROOT / "fixtures" / "models" / "qwen3-30b-a3b.json").read_text()) | fields)


@pytest.mark.parametrize(
    ("model", "choices", "message"),
    [
        ("llama-3.1-8b", {}, "no routed experts in llama-3.1-8b.*--model=qwen3-30b-a3b"),
        ("qwen3-30b-a3b", {"worlds": [5]}, "768 does not divide. World sizes that work: 1, 2, 4, 8,"),
        ("qwen3-30b-a3b", {"worlds": [256], "options": {"expert_parallel": [1]}}, "only 128 experts"),
        (changed_qwen(hidden_act="relu"), {}, "its experts use relu.*--op=linear"),
        (changed_qwen(swiglu_limit=10.0), {}, "silu with a limit of 10"),
    ],
    ids=["dense model", "TP", "more ranks than experts", "activation", "clamp"],
)
def test_what_cannot_be_measured_gets_one_line(model, choices, message):
    with pytest.raises(InputError, match=message):
        cases_of(model, formats=["int4"], **choices)


def test_expert_parallelism_has_ids_of_its_own_and_the_first_rank_has_the_most():
    case = cases_of("qwen3-30b-a3b", formats=["fp8"], worlds=[3], options={"expert_parallel": [1]})[0]
    assert case.id == "cpu-qwen3-30b-a3b-tp3-moe-ep-M1-fp8-native_moe_fp8"
    assert MOE.dimensions(case.problem) == {"E": 43, "top": 8, "H": 2048, "I": 768}


def test_a_layer_that_cannot_fit_names_the_tp_that_would(monkeypatch):
    monkeypatch.setattr("quantbench.operations.memory.host_bytes", lambda: 10 * 10**9)  # what 12 GB leave
    MOE.load(problem_of("deepseek-v3", "nvfp4", 2)).require_room(CPU)
    with pytest.raises(Unsupported, match=r"need 16\.9 GB of host memory, and there is room for 10\.0: --tp=4 would"):
        MOE.load(problem_of("deepseek-v3", "fp8:block", 2)).require_room(CPU)


@pytest.mark.parametrize("options", [(), BY_EXPERT])
def test_the_routings_that_are_checked(options):
    router = small_experts(experts=48, top_k=4, world=2, options=options).router
    skewed, even, sparse, same = (router.ids(Draw(64, kind)) for kind in ("plain", "outliers", "massive", "padded"))
    for ids in (skewed, even, sparse, same):
        assert (ids.dtype, ids.shape, bool((ids == -1).any())) == (torch.int32, (64, 4), bool(options))
        assert all(len(set(row) - {-1}) == len(row) - row.count(-1) for row in ids.tolist()), "an expert twice"
    skewed, even, sparse, same = (
        ids[ids >= 0].bincount(minlength=router.local_experts) for ids in (skewed, even, sparse, same)
    )
    assert (skewed[-1], skewed.median() < 5, even.max() < 16) == (64, True, True)
    assert (sparse[0], sparse[-1], (sparse == 0).float().mean() > 0.5) == (0, 0, True)
    assert set(same.tolist()) == {0, 64}


def recording(calls):
    def prepare(layer):
        call = plain_loop(layer)
        return lambda x, ids, weights: (calls.append((layer, ids.clone())), call(x, ids, weights))[1]

    return as_kernel(prepare, torch.float32)


@pytest.mark.parametrize(("rows", "options"), [(1, ()), (20, ()), (4, BY_EXPERT)])
def test_each_sample_has_new_routing_on_cold_experts_and_bytes_count_those_that_are_hit(rows, options):
    loaded, calls = small_experts("int8", experts=16, top_k=2, hidden=32, width=32, world=2, options=options), []
    expert_bytes = 3 * 32 * loaded.router.split.width + 4 * (32 + 2 * loaded.router.split.width)
    device = replace(FAKE_SMALL_CACHE_CPU, cache_bytes=loaded.stored_bytes // 4)
    check_and_time(recording(calls), loaded, rows, device, replace(BRIEF, min_samples=30))
    after_timing = 7 if rows == 1 else 6  # with the ragged sizes
    timed, read, last_read = calls[-after_timing - 30 : -after_timing], 0, {}
    for (layer, ids), (_, earlier) in zip(timed, [calls[0], *timed], strict=False):
        assert not torch.equal(ids, earlier)
        hit = ids[ids >= 0].unique().tolist()
        assert loaded.bytes_read(rows) == len(hit) * expert_bytes
        assert loaded.bytes_and_flop(rows, torch.float32)[1] == 6 * 32 * layer.intermediate_size * (ids >= 0).sum()
        for expert in hit:
            assert read - last_read.get((layer, expert), -(2**40)) >= 4 * device.cache_bytes
            last_read[layer, expert], read = read, read + expert_bytes


@pytest.mark.parametrize("options", [(), BY_EXPERT])
def test_the_problems_that_are_interpreted_cross_every_tile(options):
    real = problem_of(small_model(32, 4, 2880, 2880, "gpt_oss"), "mxfp4", 2, options)
    own, crowded, long = (choices[0] for choices in MOE.tiled_problems([real], 8, Tiling(16, 64, 128)))
    assert own.label == f"M8-E{6 if options else 3}-top2-H288-I288-gpt_oss"
    assert "H8192" in long.label
    loaded = MOE.load(problem_of(crowded.model, crowded.request, crowded.world, crowded.options))
    ids = loaded.draw(Draw(crowded.batch, "plain"), FP32)[1]
    assert (int((ids == 0).sum()), bool((ids == -1).any())) == (35, bool(options))


def test_prefill_keeps_its_routings_and_their_answers_together():
    loaded = small_experts("dense", hidden=32, width=16)
    timed = draw_trials(loaded, FP32, [300])[300][1]
    assert [variation.rows for variation in timed.variations] == [300, 300]
    check_and_time(built_in("torch_moe_dense_fp32"), loaded, 300)


KERNEL = """
import time
import torch
import quantbench

@quantbench.kernel(op="moe", formats=["int4"], targets=["cpu"], dtype=torch.float32)
def my_moe(layer):
    experts = [(expert.gate_up.dequantize(), expert.down.dequantize()) for expert in layer.experts]

    def call(x, expert_ids, expert_weights):
        time.sleep(PAUSE)
        y = torch.zeros_like(x)
        for number, (gate_up, down) in enumerate(experts):
            gate, up = (x @ gate_up.T).chunk(2, dim=1)
            weights = (expert_weights * (expert_ids == number)).sum(1, keepdim=True)
            y += weights * ((torch.nn.functional.silu(gate) * up) @ down.T)
        return y

    return call
"""


@pytest.fixture
def files(tmp_path):
    for name, pause in (("fast", "0.001"), ("slow", "0.04")):
        (tmp_path / f"{name}.py").write_text(KERNEL.replace("PAUSE", pause))
    model = write_json(tmp_path / "mix.json", json.loads(small_model(4, 2, 128, 128).partition(":")[2]))
    return tmp_path / "fast.py", tmp_path / "slow.py", model


@pytest.mark.slow
def test_through_the_suite_the_gate_and_the_report(suite, files, tmp_path):
    selection = "--batch=4", "--tp=2", "--expert-parallel", "-k", "my_moe"
    first = suite(f"--kernel-file={files[0]}", *selection, "--benchmark-save=first", models=files[2:])
    assert "1 passed" in first.output, first.output
    assert re.search(r"moe(-ep)? +2 +2 +128 +128 +4 int4:g128 +my_moe", first.output), first.output
    slower = suite(
        f"--kernel-file={files[1]}", *selection, "--benchmark-compare", "--benchmark-autosave", models=files[2:]
    )
    assert (slower.code, "1 compared, 1 slower" in slower.output) == (1, True), slower.output
    page = tmp_path / "page.html"
    CliRunner().invoke(app, ["report", str(tmp_path / "baselines"), f"--html={page}"], catch_exceptions=False)
    assert "mix moe" in page.read_text()


@pytest.mark.slow
def test_through_ab(command, files):
    options = f"--model={files[2]}", "--batch=4", "--tp=2", "--expert-parallel", "--json"
    outcome = command("-m", "quantbench", "ab", *files[:2], *options)
    (case,) = json.loads(outcome.output[outcome.output.index("{") :])["cases"]
    assert (case["name"], case["outcome"]) == ("cpu-mix-tp2-moe-ep-M4-int4-my_moe", "slower")
