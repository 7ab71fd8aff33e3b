"""GPTQ's two ways to store zero points, with a label and without, and its groups and words."""

import pytest
import torch

from quantbench.checkpoints.model import open_model
from support.checkpoint_refusal import refusal
from support.one_layer import CODES, N, is_golden, one_layer, pack_words, read, some_scales, spread
from support.samples import (
    DOWN_PROJ,
    edited_golden,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def gptq_v1(folder, stored_zeros, **settings):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, **settings}
    qweight = pack_words(CODES & 15, 4).T
    return one_layer(folder, settings, qweight=qweight, qzeros=stored_zeros, scales=torch.ones(4, N).half())


@pytest.mark.parametrize("is_gptqmodel", [False, True])
def test_a_zero_point_of_zero_wraps_as_its_writer_wrapped_it_and_is_warned_of(tmp_path, is_gptqmodel):
    zeros = CODES[:4, :N].long() & 15
    stored = pack_words(zeros, 4) - 0x11111111 if is_gptqmodel else pack_words((zeros - 1) & 15, 4)
    folder = gptq_v1(tmp_path, stored, meta={"quantizer": ["gptqmodel:2.2.0"] if is_gptqmodel else ["optimum:1.2"]})
    with pytest.warns(UserWarning, match="zero points of model.layers.0.mlp.down_proj are ambiguous") as warned:
        assert torch.equal(read(folder).dequantize(), ((CODES & 15) - spread(zeros.T)).float())
    assert open_model(str(folder)).notes() == [str(warned[0].message)]


def test_zero_points_above_zero_raise_no_doubt(tmp_path):
    zeros = (CODES[:4, :N].long() & 15).clamp(min=1)
    assert torch.equal(read(gptq_v1(tmp_path, pack_words(zeros - 1, 4))).parts[0].weight.zeros, zeros.T.byte())


def without_label(name, folder):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": "_sym" in name, "desc_act": "act" in name}
    return edited_golden(name, folder / "m", lambda config: config.update(quantization_config=settings))


@pytest.mark.parametrize("name", ["gptq_v1_asym", "gptq_v1_sym", "gptq_v1_desc_act"])
def test_gptq_v1_needs_no_label(tmp_path, name):
    assert is_golden(without_label(name, tmp_path), name)


def test_gptq_v2_without_a_label_is_told_by_its_weights(tmp_path):
    with pytest.warns(UserWarning, match="no checkpoint_format, and is read as gptq_v2"):
        assert is_golden(without_label("gptq_v2_asym", tmp_path), "gptq_v2_asym")


@pytest.mark.parametrize("zero_point", [3, 7, 11])
def test_unlabelled_gptq_whose_weights_show_no_version_is_refused(tmp_path, zero_point):
    zeros = torch.full((4, N), zero_point)  # the codes average 7.5
    assert "has no checkpoint_format" in refusal(gptq_v1(tmp_path, pack_words(zeros, 4)))
    assert read(gptq_v1(tmp_path, pack_words(zeros, 4), checkpoint_format="gptq_v2")).format == "int4"


def test_one_group_for_a_whole_row_can_be_copied_for_timing(tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": True}
    tensors = {"qweight": pack_words(CODES & 15, 4).T, "qzeros": pack_words(torch.full((1, N), 7), 4)}
    weight = read(one_layer(tmp_path, settings, scales=some_scales(1, N), **tensors)).parts[0].weight
    assert torch.equal(weight.rolled(1, torch.device("cpu")).decode(), weight.decode().roll(1, 0))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int64])
def test_gptq_in_words_of_another_width(tmp_path, dtype):
    def repack(tensors):
        tensors[f"{DOWN_PROJ}.qweight"] = tensors[f"{DOWN_PROJ}.qweight"].T.contiguous().view(dtype).T
        tensors[f"{DOWN_PROJ}.qzeros"] = tensors[f"{DOWN_PROJ}.qzeros"].view(dtype)

    assert is_golden(edited_golden("gptq_v1_asym", tmp_path / "m", tensors=repack), "gptq_v1_asym")
