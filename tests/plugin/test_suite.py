"""The suite as people run it: options, models, kernel files and what is printed."""

import json
import re

import pytest
import torch

from quantbench import InputError
from quantbench.checkpoints.model import open_model
from quantbench.formats.schemes import FORMATS
from quantbench.kernels.registry import load_kernels
from quantbench.runner.cases.matrix import Selection, list_cases
from support.samples import GOLDEN, ROOT, TINY_LLAMA, llama_weights, write_checkpoint, write_json


def step_row(output, *labels):
    table = output.partition("One decode step")[2]
    return re.search(r"^" + r"\s+".join(map(re.escape, labels)) + r"\s+(.*)$", table, re.MULTILINE)[1]


def records(path):
    return [record["extra_info"] | record["stats"] for record in json.loads(path.read_text())["benchmarks"]]


def test_a_float_checkpoint_runs_in_all_eight_formats(suite, tmp_path):
    model = write_checkpoint(tmp_path / "floaty", TINY_LLAMA, llama_weights())
    outcome = suite("--batch=2", "--hot", f"--benchmark-json={tmp_path / 'out.json'}", models=[model])
    assert outcome.code == 0, outcome.output
    results = records(tmp_path / "out.json")
    assert {result["format"] for result in results} == set(FORMATS)
    assert all(0.08 < result["format_error"] < 0.13 for result in results if "4" in result["format"])

    step_ms = sum(3 * result["median"] for result in results if result["kernel"] == "torch_int4") * 1e3
    assert float(step_row(outcome.output, "int4", "torch_int4", "bfloat16")) == pytest.approx(step_ms, 0.006, 6e-4)
    assert "incomplete" not in outcome.output
    assert "cpu floaty tp2 mlp_down ." in outcome.output
    tables = outcome.output.partition("= cases =")[2]
    assert "One decode step" in tables
    assert max(map(len, tables.splitlines())) <= 120


def test_a_mixed_checkpoint_is_counted_by_class_and_format_beside_its_float_twin(suite, tmp_path):
    weights = llama_weights()
    floaty = write_checkpoint(tmp_path / "a" / "model", TINY_LLAMA, weights)
    for name in [name for name in weights if ("down_proj" in name and ".0." not in name) or "q_proj" in name]:
        weights[name] = (weights[name].float() * 1000).to(torch.float8_e4m3fn)
        weights[f"{name}_scale"] = torch.tensor(1e-3)
    mixed = write_checkpoint(
        tmp_path / "b" / "model", TINY_LLAMA | {"quantization_config": {"quant_method": "fp8"}}, weights
    )

    arguments = "--batch=1", "--hot", "--format=dense,fp8", f"--benchmark-json={tmp_path / 'out.json'}"
    outcome = suite(*arguments, models=[floaty, mixed])
    assert outcome.code == 0, outcome.output
    calls = {
        (r["shape"], r["format"]): r["calls_per_step"]
        for r in records(tmp_path / "out.json")
        if r["model"] == "model.2"
    }
    assert calls == {
        ("mlp_gate_up", "dense"): 3,
        ("mlp_down", "dense"): 1,
        ("mlp_down", "fp8"): 2,
        ("attn_qkv.q", "fp8"): 3,
        ("attn_qkv.k.v", "dense"): 3,
        ("attn_out", "dense"): 3,
    }
    assert "*" in step_row(outcome.output, "model.2", "dense", "torch_dense_fp32")
    assert "*" not in step_row(outcome.output, "model.2", "mixed", "fastest for each layer")
    assert "*" not in step_row(outcome.output, "model", "dense", "torch_dense_fp32")


def test_experts_are_timed_on_their_estimated_rows(suite, tmp_path):
    config = TINY_LLAMA | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2}
    arguments = "--batch=16", "--shape=moe_down", "-k", "torch_int4", f"--benchmark-json={tmp_path / 'out.json'}"
    outcome = suite(*arguments, models=[write_json(tmp_path / "moe.json", config)])
    (result,) = records(tmp_path / "out.json")
    assert (result["M"], result["rows"]) == (16, 4)
    assert result["calls_per_step"] == pytest.approx(3 * 8 * (1 - 0.75**16))
    for expected in ("16~4", "MoE is an estimate", "incomplete: lacks moe_gate_up, attn_qkv, attn_out"):
        assert expected in outcome.output


def test_the_documented_kernel_joins_the_matrix(suite, tmp_path):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/write-a-kernel/kernels.md").read_text(), re.DOTALL)[1]
    (tmp_path / "mine.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    outcome = suite(f"--kernel-file={tmp_path / 'mine.py'}", "-k", "my_int4", "--hot")
    assert len([line for line in source.splitlines() if line]) <= 10
    assert "16 passed" in outcome.output


def test_a_kernel_is_prepared_once_for_every_m_and_may_refuse_one(suite, tmp_path):
    (tmp_path / "mine.py").write_text("""
import torch, quantbench

@quantbench.kernel(formats=["mxfp4"], targets=["cpu"], dtype=torch.float32)
def picky(layer, target):
    print(f"prepared for {target} on {torch.get_num_threads()} thread")
    weight = layer.dequantize()

    def call(x):
        if len(x) == 8:
            print("the second case")
            raise quantbench.Unsupported("eight is unlucky")
        return x @ weight.T

    return call
""")
    outcome = suite(f"--kernel-file={tmp_path / 'mine.py'}", "-k", "picky", "--shape=attn_out", "--hot", "-s")
    first_case, _, later_cases = outcome.output.partition("the second case")
    assert "prepared for cpu on 1 thread" in first_case
    assert later_cases
    assert "prepared for" not in later_cases
    assert "1 case of picky: eight is unlucky" in outcome.output
    assert "3 passed, 1 skipped" in outcome.output


def test_another_targets_cases_say_why_they_are_not_timed(suite):
    outcome = suite("-m", "sm120", "-k", "cublas")
    assert "every case skipped" in outcome.error_line()
    assert "timed only on a GPU of the sm120 family, and torch finds no GPU" in outcome.output
    assert suite("-m", "sm120", "-k", "cublas", "--allow-unchecked").code == 0


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--batch=1,x", "--batch cannot be 'x'"),
        ("--format=int3", "unknown format 'int3'"),
        ("--shape=gdn_in", "no shape class 'gdn_in' here"),
        ("--shape=4096x0", "write KxN"),
        ("--case-timeout=0", "--case-timeout cannot be 0"),
        ("--op=conv", "unknown operation 'conv'"),
        ("--benchmark-json=fixtures/models/llama-3.1-8b.json --model=llama-3.1-8b", "is an input"),
        ("--tp=3", "World sizes that work: 1, 2, 4"),
        ("--model=llama-9", "unknown model 'llama-9'"),
        ("-msm121", "there is no target 'sm121'"),
        ("--benchmark-json=docs", "name a file"),
        ("--benchmark-compare-fail=min:5%", "add --benchmark-compare"),
    ],
)
def test_a_bad_option_gets_one_line(suite, argument, message):
    assert message in suite(*argument.split()).error_line()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *(
            (f"import quantbench\n@quantbench.kernel(targets='cpu', {declared})\ndef f(layer, n=1): ...", message)
            for declared, message in [
                ("formats='fp8:g32'", "fp8 has no variant 'g32'"),
                ("formats='fp8', accumulate='bf16'", "choose from float32, split, float16, fp8_fast"),
                ("formats='fp8', params={'n': 64}", "a name and a list"),
                ("formats='fp8', params={'n': [1, '1']}", "read alike"),
                ("formats='fp8', params={'n': [print]}", "use numbers, text"),
                ("formats='fp8', params={'n': range(10**12)}", "over 256 combinations"),
                ("formats='fp8', params={'m': [1]}", "must take its layer and then m"),
            ]
        ),
        ("x = 1", "defines no kernel"),
        ("def f(:", "SyntaxError"),
        ("\nimport not_installed", r"mine.py:2: ModuleNotFoundError"),
        ("import quantbench\nquantbench.kernel(formats=['int3'], targets=['cpu'])", "formats cannot be"),
        ("import quantbench\nquantbench.kernel(formats='int4', targets='cpu', activations='x')", "unknown activations"),
        (
            "import quantbench\nquantbench.kernel(formats='int4', targets='cpu', activations={'cpu': 'x'})",
            "unknown act",
        ),
        (
            "import quantbench\nquantbench.kernel(formats='int4', targets='cpu', activations={'sm70': 'mxfp4'})",
            "keep to",
        ),
        ("import quantbench\n" + 2 * "@quantbench.kernel(formats='int4', targets='cpu')\ndef f(w): ...\n", "already"),
    ],
)
def test_a_bad_kernel_file_gets_one_line(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        load_kernels([tmp_path / "mine.py"])


def listed(model, **choices):
    return list_cases(Selection([open_model(str(model))], load_kernels(), ["cpu"], **choices))


def test_slow_kernels_stay_out_of_large_layers_until_named():
    def kernels(**choices):
        return {case.kernel.name for case in listed("qwen3.5-27b", **choices)}

    assert "torch_decode_matmul" not in kernels()
    assert "torch_decode_matmul" in kernels(named_kernels=frozenset(["torch_decode_matmul"]))


def test_a_quantized_checkpoint_is_measured_only_as_stored():
    assert {case.problem.request for case in listed(GOLDEN / "ct_nvfp4")} == {"nvfp4"}
    with pytest.raises(InputError, match="measured as stored"):
        listed(GOLDEN / "ct_nvfp4", formats=["int4"])


def test_quantbench_run_works_from_any_folder_and_takes_values_after_a_space(command, tmp_path):
    model = write_checkpoint(tmp_path / "model", TINY_LLAMA, llama_weights())
    (model / "conftest.py").write_text("raise SystemExit('a checkpoint is never run')")
    arguments = "--model", model, "--batch", "1", "--hot", "-k", "torch_int4 and mlp_down", "--benchmark-save=here"
    outcome = command("-m", "quantbench", "run", *arguments, cwd=tmp_path)
    assert outcome.code == 0, outcome.output
    assert len(list(tmp_path.glob("baselines/cpu-*/0001_here.json"))) == 1


@pytest.mark.slow
def test_the_gate_runs_without_the_packages_that_only_commands_need(suite, tmp_path):
    """As on a GPU machine that has torch, scipy and pytest, and installs nothing."""
    for name in ("httpx", "jinja2", "matplotlib", "modelopt", "onnx", "tqdm", "transformers", "typer"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    selection = "--shape=mlp_down", "--batch=1", "--format=dense", "-k", "fp32"
    path = f"{tmp_path}:{ROOT / 'harness'}"
    assert suite(*selection, "--benchmark-save=first", PYTHONPATH=path).code == 0
    assert "1 compared" in suite(*selection, "--benchmark-compare", PYTHONPATH=path).output
