"""DistilBERT SST-2 and whisper-tiny, exported here, and their outputs on an older runtime."""

import json
import subprocess
import sys

import numpy as np
import pytest

from quantbench.models.onnx import examples, timing
from quantbench.models.onnx.check import check_onnx
from quantbench.models.onnx.pipeline import quantize_onnx
from support.onnx_samples import convolutional, nodes_of, write

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _one_timed_round():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "_MOST_ROUNDS", 1)
        yield


@pytest.fixture(scope="module")
def distilbert(tmp_path_factory):
    """What quantizing cost, and the vectors that it was measured on: every fourth, since q8 is slow."""
    folder = tmp_path_factory.mktemp("distilbert")
    vectors = write(folder / "vectors.json", json.loads(examples.DISTILBERT_VECTORS.read_text())["cases"][::4])
    yield quantize_onnx(examples.export_distilbert(folder), folder, vectors=vectors)[0], vectors
    for path in folder.glob("*.onnx"):
        path.unlink()


@pytest.fixture(scope="module")
def old_runtime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ort-1.23")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install = ["--python", folder / "bin" / "python", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", *install, "onnxruntime==1.23.*", "numpy"], check=True)
    return folder


def test_the_export_gives_pytorchs_probabilities(distilbert):
    assert check_onnx(distilbert[0].variants[0].path, examples.DISTILBERT_VECTORS, max_error=1e-4).passed


@pytest.mark.parametrize(("preset", "nodes", "share"), [("int8", 40, 0.26), ("int4", 38, 0.45), ("q8", 38, 0.55)])
def test_distilbert(distilbert, preset, nodes, share):
    """Six layers of six matrices, two in the head, and for int8 the two embedding tables."""
    original, variant = distilbert[0].variants[0], distilbert[0].variant(preset)
    assert variant.quantized_nodes == nodes
    assert variant.size_bytes < share * original.size_bytes
    assert variant.accuracy["argmax_changes"] == 0
    assert 0 < variant.accuracy["mean_error"] < 0.02  # saturated INT8 is near 0.5


def test_q8_passes_on_onnxruntime_1_23(distilbert, old_runtime):
    result = check_onnx(distilbert[0].variant("q8").path, distilbert[1], python=old_runtime, max_error=0.01)
    assert result.onnxruntime.startswith("1.23.")
    assert (result.passed, result.cases) == (True, 16)


def test_quantized_conv_loads_on_onnxruntime_1_23(old_runtime, tmp_path):
    source = convolutional(tmp_path / "m.onnx")
    quantize_onnx(source, tmp_path, "int8", quantize_conv=True)
    assert check_onnx(tmp_path / "m.int8.onnx", reference=source, python=old_runtime).passed


def test_whisper_as_a_folder(tmp_path):
    folder = examples.export_whisper(tmp_path / "whisper")[0].parent
    np.savez(folder / "encoder.npz", input_features=np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)))
    decoder, encoder = quantize_onnx(folder, tmp_path / "out", vectors=folder, dimensions={"sequence": 4})

    # Four layers of six matrices or of ten. The decoder adds its head, and for int8 its two tables.
    assert [variant.quantized_nodes for variant in encoder.variants] == [0, 24, 24, 24]
    assert [variant.quantized_nodes for variant in decoder.variants] == [0, 43, 41, 41]
    assert len(nodes_of(encoder.variant("int8").path, "Conv")) == 2
    assert "max_probability_error" in decoder.variant("q8").accuracy.keys() - encoder.variant("q8").accuracy.keys()
    for result in (decoder, encoder):
        q8, int8, int4 = (result.variant(preset).accuracy["mean_error"] for preset in ("q8", "int8", "int4"))
        assert 0 < q8 < min(0.05, int8)
        assert max(int8, int4) < 0.5
