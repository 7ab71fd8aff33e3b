"""Bugs that shipped elsewhere, through the suite as a user runs it. Each right twin passes."""

import pytest

from quantbench.errors import KernelFault
from quantbench.kernels.registry import load_kernels
from support.checking import check_and_time, problem_for, run_probes
from support.samples import ROOT, TINY_LLAMA, write_json

SHIPPED = ROOT / "tests" / "support" / "shipped_bugs.py"
EXPERTS = {"model_type": "mixtral", "hidden_act": "silu", "num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("half_range", "channels of x that become subnormal in E4M3"),
        ("late_rounding", "before timing"),
        ("saturation", "before timing"),
        ("few_tokens", "before timing"),
        ("lost_scales", "before timing"),
    ],
)
def test_a_bug_fails_on_a_cpu(name, message, tmp_path):
    wrong, right = (kernel for kernel in load_kernels([SHIPPED]) if kernel.name == f"shipped_{name}")
    model = write_json(tmp_path / "tiny.json", TINY_LLAMA | EXPERTS | {"intermediate_size": 128})
    options = (("context", 100),) if wrong.op == "attention" else ()
    problem = problem_for(wrong.op, str(model), wrong.formats[0], options=options, batch=8)

    def check(kernel):
        check_and_time(kernel, problem.operation.load(problem), 8)
        return run_probes(kernel, problem) if kernel.op == "linear" else []

    assert check(right) == []
    with pytest.raises(KernelFault, match=f"wrong result (on )?{message}"):
        check(wrong)


@pytest.fixture(scope="module")
def simulated(outcomes_of):
    """{(kernel, whether it is fixed): what its failed cases say}"""
    selection = f"--kernel-file={SHIPPED}", "--op=linear", "-m", "sm120", "--shape=256x128", "--batch=16"
    cases = "shipped and not tall_grid and (test_linear or M5-K192 or (tiles and narrow_tile))"
    strict = "-W", "error::quantbench.HazardWarning"
    outcomes, run, _ = outcomes_of(
        "bench/test_triton.py", *selection, "-k", cases, *strict, file="bench/test_linear.py"
    )
    found = {}
    for case, (outcome, message) in outcomes.items():
        key = case.partition("shipped_")[2].removesuffix("]"), "fixed:1" in case
        found[key] = found.get(key, "") + (message if outcome in ("failure", "error") else "")
    assert "Not checked" not in run.output
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("warp_count", "that nothing has written"),
        ("dirty_padding", "NaN or infinity"),
        ("narrow_tile", "past the end of"),
    ],
)
def test_a_bug_shows_on_the_simulated_gpu(simulated, name, message):
    assert message in simulated[name, False]
    assert simulated[name, True] == ""


@pytest.mark.slow
def test_a_tall_grid_is_a_hazard_on_a_models_layer_alone(outcomes_of, tmp_path):
    model = write_json(tmp_path / "tiny.json", TINY_LLAMA)
    layers = f"--model={model}", "--op=linear", "--shape=attn_out,256x128", "--batch=16"
    options = f"--kernel-file={SHIPPED}", "-m", "sm120", "-k", "tall_grid", "-W", "error::quantbench.HazardWarning"
    outcomes, _, _ = outcomes_of(*layers, *options, file="bench/test_linear.py")
    ((case, message),) = ((case, message) for case, (outcome, message) in outcomes.items() if outcome != "passed")
    assert (len(outcomes), "attn_out" in case, "fixed:0" in case) == (4, True, True)
    assert "crashes on a batch of over 65,535 rows" in message


@pytest.mark.slow
def test_a_freed_workspace_is_the_miss_that_the_manual_names(simulated):
    assert (simulated["freed_workspace", False], simulated["freed_workspace", True]) == ("", "")
