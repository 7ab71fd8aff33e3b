"""GGUF reading against llama.cpp itself: its forward pass and its quantizer."""

import subprocess

import gguf
import pytest
import torch

from quantbench import open_checkpoint
from quantbench.checkpoints.gguf.header import read_gguf_header
from quantbench.checkpoints.gguf.names import CONVERSIONS, config_fields
from quantbench.checkpoints.gguf.weights import decoded_weights
from support.gguf_conversion import llama_quantize, program
from support.gguf_samples import HEAD, MODELS, write_model
from support.samples import relative_error

pytestmark = pytest.mark.slow

# One token a letter. llama-results aborts unless their number is a multiple of 4.
_PROMPT = "Sphinx of black quartz, judge my vow"
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_HYBRID_ROPE = _ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_BOTH_ROPES = {"full_attention": _ROPE, "sliding_attention": _ROPE}
# What does not change a shape, and so is not in `config_fields`.
_ARITHMETIC = {
    "granite": {"attention_multiplier": HEAD**-0.5},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_5": {"rope_parameters": _HYBRID_ROPE},
    "qwen3_5_moe": {"rope_parameters": _HYBRID_ROPE},
    "gemma2": {"query_pre_attn_scalar": HEAD},
    "gemma3": {"query_pre_attn_scalar": HEAD, "sliding_window_pattern": 2, "rope_parameters": _BOTH_ROPES},
}


def llama_cpp_logits(path):
    results = path.with_name("results.gguf")
    command = [program("llama-results"), "-m", path, "-o", results, "-p", _PROMPT]
    done = subprocess.run(
        [*command, "-t", "1", "-c", "128", "-fa", "off", "-fit", "off"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    found = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return found["tokens"].long().flatten(), found["logits"].view(found["tokens"].numel(), -1)


def transformers_logits(path, tokens):
    from transformers import AutoConfig, AutoModelForCausalLM

    fields = config_fields(read_gguf_header(path))
    family = fields.pop("model_type")
    fields |= {"rms_norm_eps": 1e-6, "rope_parameters": dict(_ROPE), "pad_token_id": None} | _ARITHMETIC.get(family, {})
    config = AutoConfig.for_model(
        family + ("_text" if family in ("gemma3", "qwen3_5", "qwen3_5_moe") else ""), **fields
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    missing, unexpected = model.load_state_dict(dict(decoded_weights(path)), strict=False)
    assert (missing, unexpected) == (["lm_head.weight"] if fields["tie_word_embeddings"] else [], [])
    with torch.no_grad():
        return model(tokens[None]).logits[0]


def logit_error(path):
    tokens, expected = llama_cpp_logits(path)
    assert len(tokens) == len(_PROMPT)
    return float((transformers_logits(path, tokens) - expected).norm() / expected.norm())


def test_every_family_that_is_decoded_has_a_model_here():
    assert {name for name, conversion in CONVERSIONS.items() if conversion.is_decoded} <= MODELS.keys()


@pytest.mark.parametrize("model", MODELS)
def test_transformers_on_the_decoded_weights_gives_the_logits_of_llama_cpp(tmp_path, model):
    # llama.cpp keeps its KV cache in float16.
    assert logit_error(write_model(tmp_path / "m.gguf", model)) < 0.003


def test_a_scale_beside_a_weight_multiplies_it(tmp_path):
    scales = {"blk.0.attn_v.scale": (1,), "blk.1.ffn_down_exps.scale": (4,)}
    assert logit_error(write_model(tmp_path / "m.gguf", "qwen3moe", more=scales)) < 0.003


@pytest.mark.parametrize("label", ["Q8_0", "Q4_K_M"])
def test_a_file_from_its_quantizer_gives_its_logits(tmp_path, label):
    # llama.cpp also rounds the activations of a quantized product to 8 bits.
    assert logit_error(llama_quantize(write_model(tmp_path / "m.gguf"), tmp_path / "q.gguf", label)) < 0.03


@pytest.mark.parametrize(
    ("label", "projection", "stored", "error"),
    [
        ("Q4_0", "mlp.shared_expert.up_proj", "int4:g32:sym", 0.1),
        ("Q8_0", "linear_attn.out_proj", "int8:1x32", 0.007),
        ("MXFP4_MOE", "mlp.experts.3.down_proj", "mxfp4", 0.13),
    ],
)
def test_what_its_quantizer_stores_is_read_as_it_decodes_it(tmp_path, label, projection, stored, error):
    source, name = write_model(tmp_path / "m.gguf", "qwen35moe"), f"model.layers.0.{projection}"
    quantized = llama_quantize(source, tmp_path / "q.gguf", label)
    decoded = llama_quantize(quantized, tmp_path / "f.gguf", "F32", "--allow-requantize")
    layer = open_checkpoint(quantized).linear(name)
    assert layer.parts[0].scheme.label == stored
    assert torch.equal(layer.dequantize(), open_checkpoint(decoded).linear(name).dequantize())
    assert 0.5 * error < relative_error(layer.dequantize(), open_checkpoint(source).linear(name).dequantize()) < error
