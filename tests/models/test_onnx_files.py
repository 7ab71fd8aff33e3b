"""Sources stay as they are, and an output is always whole."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from quantbench.errors import InputError
from quantbench.models.onnx import storage
from quantbench.models.onnx.check import check_onnx
from quantbench.models.onnx.checker.outline import read_outline
from quantbench.models.onnx.pipeline import quantize_onnx
from support.onnx_samples import classifier, cli, contents, mlp, noise, refusal, relative_error, run, unary, write

X = noise(1, 128, seed=9)
BOTH = ("int8", "q8")


def total_bytes(folder, pattern="*"):
    return sum(path.stat().st_size for path in folder.glob(pattern))


def test_outline_agrees_with_onnx(tmp_path):
    path = classifier(tmp_path / "m.onnx")
    graph, outline = onnx.load(path).graph, read_outline(path)
    assert [node[:3] for node in outline.nodes] == [(n.op_type, list(n.input), list(n.output)) for n in graph.node]
    assert outline.shapes == {tensor.name: list(tensor.dims) for tensor in graph.initializer}


def test_sizes_include_data_and_reruns_add_nothing(tmp_path, monkeypatch):
    source, out = mlp(tmp_path / "in" / "m.onnx", external=True), tmp_path / "out"
    original = contents(source.parent), source.parent.stat().st_mtime_ns  # which even a temporary file would move
    (result,) = quantize_onnx(source, out, BOTH)
    first = contents(out)
    assert len(first) == 4
    assert result.variants[0].size_bytes == total_bytes(source.parent)
    assert [result.variant(name).size_bytes for name in BOTH] == [total_bytes(out, f"m.{name}.*") for name in BOTH]
    assert onnx.load(out / "m.q8.onnx").graph.initializer[0].raw_data

    quantize_onnx(source, out, BOTH)
    monkeypatch.chdir(out)
    quantize_onnx(source, ".", BOTH)
    assert contents(out) == first
    assert len(list(out.iterdir())) == 4
    assert (contents(source.parent), source.parent.stat().st_mtime_ns) == original


def test_an_output_past_the_protobuf_limit_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_INLINE_BYTES", 10_000)
    (result,) = quantize_onnx(mlp(tmp_path / "m.onnx"), tmp_path / "out", "q8", max_error=0.02)
    assert result.passed
    assert result.variant("q8").path.stat().st_size < 10_000 < result.variant("q8").size_bytes


@pytest.mark.parametrize("renames", [0, 1])
def test_a_run_cut_off_at_any_rename_leaves_the_old_pair(tmp_path, monkeypatch, renames):
    old, new = (mlp(tmp_path / str(seed) / "m.onnx", seed, external=True) for seed in (0, 5))
    output, replace, done = tmp_path / "out" / "m.q8.onnx", Path.replace, []
    quantize_onnx(old, output.parent, "q8")
    before = run(output, x=X)

    def interrupted(path, target):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(replace(path, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            quantize_onnx(new, output.parent, "q8")
    assert np.array_equal(run(output, x=X), before)

    quantize_onnx(new, output.parent, "q8")
    assert relative_error(run(output, x=X), run(new, x=X)) < 0.02
    assert len(list(output.parent.iterdir())) == 2


def test_a_copy_of_an_old_output_keeps_its_data(tmp_path):
    out = tmp_path / "out"
    quantize_onnx(mlp(tmp_path / "old" / "m.onnx", external=True), out, "q8")
    before = run(shutil.copy(out / "m.q8.onnx", out / "kept.onnx"), x=X)
    quantize_onnx(mlp(tmp_path / "new" / "m.onnx", 5, external=True), out, "q8")
    assert np.array_equal(run(out / "kept.onnx", x=X), before)


def test_one_bad_file_replaces_no_output(tmp_path):
    folder, out = mlp(tmp_path / "in" / "decoder.onnx").parent, tmp_path / "out"
    quantize_onnx(folder, out, "q8")
    before = contents(out)
    mlp(folder / "decoder.onnx", seed=5)
    unary(folder / "encoder.onnx")
    with pytest.raises(InputError, match=r"no node of encoder\.onnx"):
        quantize_onnx(folder, out, "q8")
    assert contents(out) == before


@pytest.mark.parametrize("linked", [["m.onnx", "m.onnx.data"], ["m.onnx"]], ids=["as a hub cache", "the model alone"])
def test_linked_files(tmp_path, linked):
    blobs, snapshot = mlp(tmp_path / "blobs" / "m.onnx", external=True).parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for number, name in enumerate(linked):
        blob = (blobs / name).rename(blobs / f"{number}abc") if len(linked) > 1 else blobs / name
        (snapshot / name).symlink_to(os.path.relpath(blob, snapshot))
    (result,) = quantize_onnx(snapshot, tmp_path / "out", BOTH, max_error=0.05)
    assert result.passed
    assert result.variants[0].size_bytes == total_bytes(blobs)
    assert check_onnx(tmp_path / "out" / "m.q8.onnx", reference=snapshot / "m.onnx").passed


def test_a_rerun_into_the_source_folder_takes_no_output_for_a_source(tmp_path):
    mlp(tmp_path / "encoder.onnx")
    classifier(tmp_path / "decoder.ONNX")
    for _ in range(2):
        assert [result.model for result in quantize_onnx(tmp_path, tmp_path, "q8")] == ["decoder", "encoder"]
    assert sorted(contents(tmp_path)) == ["decoder.ONNX", "decoder.q8.onnx", "encoder.onnx", "encoder.q8.onnx"]
    assert "quantized already" in refusal("quantize", "onnx", tmp_path / "encoder.q8.onnx", "--out", tmp_path)


def test_no_source_is_overwritten(tmp_path):
    mlp(tmp_path / "m.onnx")
    mlp(tmp_path / "m.q8.onnx", seed=5)  # a float model, whatever its name
    before = contents(tmp_path)
    assert "would be overwritten" in refusal("quantize", "onnx", tmp_path, "--out", tmp_path)
    assert contents(tmp_path) == before
    twin = mlp(tmp_path / "other" / "m.onnx")
    assert "two models are named m" in refusal("quantize", "onnx", tmp_path / "m.onnx", twin, "--out", tmp_path / "o")


def test_a_folder_of_vectors_serves_each_model_by_name(tmp_path):
    mlp(tmp_path / "encoder.onnx")
    classifier(tmp_path / "decoder.onnx")
    write(tmp_path / "encoder.json", {"x": X.tolist()})
    results = quantize_onnx(tmp_path, tmp_path / "out", "q8", vectors=tmp_path)
    assert [result.inputs for result in results] == ["generated", "encoder.json"]
    saving = cli("quantize", "onnx", tmp_path, "--vectors", tmp_path, "--save", tmp_path / "encoder.json")
    assert "could overwrite" in saving.stderr


def test_files_that_are_no_model(tmp_path):
    def line(path):
        return refusal("quantize", "onnx", path, "--out", tmp_path / "out")

    assert "no .onnx file" in line(tmp_path)
    assert "No such file" in line(tmp_path / "absent.onnx")
    source = mlp(tmp_path / "m.onnx", external=True)
    data = tmp_path / "m.onnx.data"
    data.write_bytes(data.read_bytes()[:-100])
    assert "cannot load m.onnx" in line(source)
    data.unlink()
    assert "m.onnx.data, which is missing" in line(source)
    for content in (b"", b"hello, world\n", source.read_bytes()[:-40], np.random.default_rng(0).bytes(999)):
        source.write_bytes(content)
        assert "not an ONNX model" in line(source)
    source.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in line(source)
