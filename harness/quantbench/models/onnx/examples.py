"""The real models that the cases, the tests and the manual use, exported from their publishers' weights."""

import warnings
from pathlib import Path
from typing import Any

import torch

from quantbench.checkpoints.hub import hub_failure
from quantbench.errors import InputError, first_line
from quantbench.files.resources import SUITE_ROOT
from quantbench.files.saving import staging_beside

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DISTILBERT_VECTORS = SUITE_ROOT / "fixtures" / "vectors" / "distilbert-sst2.json"
WHISPER = "openai/whisper-tiny"
_OPSET = 17  # onnx's own default can be newer than ONNX Runtime accepts
_TOKENS = {0: "batch", 1: "sequence"}


def export_distilbert(folder: Path) -> Path:
    model = _pretrained("AutoModelForSequenceClassification", DISTILBERT)
    axes = dict.fromkeys(_tokens(), _TOKENS) | {"logits": {0: "batch"}}
    return _export(_Traced(model, _tokens(), "logits"), folder / "distilbert-sst2.onnx", axes)


def export_whisper(folder: Path) -> list[Path]:
    """The decoder has no KV cache: it takes all the tokens so far."""
    model = _pretrained("WhisperForConditionalGeneration", WHISPER)
    encoder = _Traced(model.model.encoder, {"input_features": torch.zeros(1, 80, 3000)}, "last_hidden_state")
    inputs = _tokens() | {"encoder_hidden_states": torch.zeros(2, 6, 384)}
    decoder = _Traced(model.model.decoder, inputs, "logits", model.proj_out, use_cache=False)
    axes = dict.fromkeys([*_tokens(), "logits"], _TOKENS) | {"encoder_hidden_states": {0: "batch", 1: "frames"}}
    return [_export(encoder, folder / "encoder.onnx", {}), _export(decoder, folder / "decoder.onnx", axes)]


def _tokens() -> dict[str, torch.Tensor]:
    """One row is padded, so that the trace keeps the mask."""
    return {"input_ids": torch.arange(8).view(2, 4), "attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])}


def _pretrained(kind: str, name: str) -> Any:
    try:
        import transformers

        return getattr(transformers, kind).from_pretrained(name, attn_implementation="eager", use_safetensors=True)
    except ImportError:
        raise InputError('exporting a model needs transformers: pip install ".[models]", or pass --onnx=FILE') from None
    except OSError as error:
        failure = hub_failure(error) or f"it cannot be loaded ({first_line(error)}): check the cache"
        raise InputError(f"{name} is needed, and {failure}. Or pass --onnx=FILE") from None


class _Traced(torch.nn.Module):
    """Positional tensors in and one tensor out, as the exporter wants."""

    def __init__(self, body: Any, inputs: dict[str, torch.Tensor], output: str, head: Any = None, **fixed: Any) -> None:
        super().__init__()
        self.body, self.head = body, head or torch.nn.Identity()
        self.inputs, self.output, self.fixed = inputs, output, fixed

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(**dict(zip(self.inputs, tensors, strict=True)), **self.fixed)[0])


def _export(traced: _Traced, path: Path, axes: dict[str, dict[int, str]]) -> Path:
    # Tracing warns of every Python branch.
    with staging_beside(path) as staging, warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            traced.eval(),
            tuple(traced.inputs.values()),
            staging / path.name,
            input_names=list(traced.inputs),
            output_names=[traced.output],
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
        (staging / path.name).replace(path)
    return path
