"""llama.cpp's products, on the real library. `make test-slow` builds it."""

from dataclasses import replace

import pytest
import torch

from quantbench import InputError, Unsupported, open_checkpoint
from quantbench.checkpoints.model import bare_source
from quantbench.formats.linear import Linear
from quantbench.kernels.vendors.ggml import library
from quantbench.runner.timing import sampling
from quantbench.runner.timing.timers import Timing
from support.checking import built_in, check_and_time, problem_for, run_probes
from support.gguf_samples import write_model
from support.samples import DOWN_PROJ, make_layer, random_weight

pytestmark = pytest.mark.slow

REQUESTS = {
    "ggml_bf16": "dense",
    "ggml_fp8": "fp8",
    "ggml_q8_0": "int8",
    "ggml_q4_0": "int4:g32:sym",
    "ggml_q4_1": "int4:g32",
    "ggml_mxfp4": "mxfp4",
    "ggml_nvfp4": "nvfp4",
}


@pytest.fixture(autouse=True)
def _extra():
    if built_in("ggml_q4_0").backend.is_absent:
        pytest.skip("the ggml extra is not installed: run .ci/install-ggml")


def check(name, layer, threads=1):
    check_and_time(built_in(name), layer, 8, timing=Timing(threads=threads, max_seconds=0, min_samples=1))


def changed(layer, **tensors):
    (part,) = layer.parts
    return Linear((replace(part, weight=replace(part.weight, **tensors)),))


@pytest.mark.parametrize(("part_rows", "threads"), [((40, 24), 1), ((40, 24), 2), ((13,), 1)])
@pytest.mark.parametrize("name", REQUESTS)
def test_passes_the_suites_checks_repacked_or_not(name, part_rows, threads, monkeypatch):
    monkeypatch.setattr(sampling, "undisturbed", lambda sample, timer: sample())  # two cores may never be free
    check(name, make_layer(REQUESTS[name], 192, *part_rows), threads)


@pytest.mark.parametrize("name", REQUESTS)
def test_meets_every_probe(name):
    problem = problem_for("linear", bare_source("256x128"), REQUESTS[name])
    assert run_probes(built_in(name), problem, ("check", "hazard")) == []


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "MXFP4"])
def test_runs_a_ggufs_own_blocks(kind, tmp_path):
    check(f"ggml_{kind.lower()}", open_checkpoint(write_model(tmp_path / "m.gguf", types={"": kind})).linear(DOWN_PROJ))


def test_a_negative_nvfp4_scale_moves_its_sign_to_the_codes():
    layer = make_layer("nvfp4", 128, 8)
    scales = layer.parts[0].weight.scales.view(torch.uint8).clone()
    scales[:, ::3] |= 0x80
    check("ggml_nvfp4", changed(layer, scales=scales.view(torch.float8_e4m3fn)))


@pytest.mark.parametrize("name", ["ggml_q4_0", "ggml_mxfp4"])
def test_weights_are_repacked_where_llama_cpp_repacks_them(name):
    whole, ragged = (built_in(name).prepare(make_layer(REQUESTS[name], 64, n), "cpu").buffer_name for n in (32, 13))
    assert ragged == "CPU"
    assert whole != "CPU" or not library.ggml().ggml_cpu_has_avx2()


def test_takes_no_rows_and_a_strided_x_and_refuses_a_narrow_one():
    call, x = built_in("ggml_mxfp4").prepare(make_layer("mxfp4", 64, 8), "cpu"), random_weight(64, 5).T
    assert call(x[:0]).shape == (0, 8)
    assert torch.equal(call(x), call(x.contiguous()))
    with pytest.raises(InputError, match=r"takes \[M, 64\]"):
        call(x[:, :1])


def test_what_a_block_cannot_hold_is_refused():
    for name, layer, words in [
        ("ggml_q4_0", changed(make_layer("int4:g32:sym", 32, 8), scales=torch.full((8, 1), 0.1)), "float16 holds"),
        ("ggml_q8_0", make_layer("int8:block", 128, 8), "one scale per tensor"),
        ("ggml_q8_0", make_layer("int8", 48, 8), "multiple of 32"),
        ("ggml_nvfp4", make_layer("nvfp4", 32, 8), "multiple of 64"),
    ]:
        with pytest.raises(Unsupported, match=words):
            built_in(name).prepare(layer, "cpu")


def test_an_old_release_is_refused_before_it_can_abort(monkeypatch):
    monkeypatch.setattr(library, "version", lambda package: "0.3.9")
    with pytest.raises(Unsupported, match=r"older than 0\.3\.38"):
        library.ggml.__wrapped__()


def test_a_build_for_a_lesser_cpu_is_no_peer(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    built = library.ggml()
    monkeypatch.setattr(built, "ggml_cpu_has_avx2", lambda: 0)
    monkeypatch.setattr(library, "declare", lambda *_: built)
    with pytest.raises(Unsupported, match="no fair peer"):
        library.ggml.__wrapped__()


def test_the_suite_runs_one_when_named(suite):
    outcome = suite("-k", "ggml_q4_0", "--format=int4", "--shape=attn_out", "--batch=1", "--hot")
    assert outcome.code == 0, outcome.output
    assert "1 passed" in outcome.output
