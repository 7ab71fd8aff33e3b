"""A float model of our own, with three separate sets of inputs: to calibrate, to choose layers, and to judge."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from quantbench.checkpoints.architectures.decoder import model_name
from quantbench.checkpoints.checkpoint import Checkpoint
from quantbench.errors import InputError, first_line
from quantbench.models.language.layers import Group, converted_copy, linear_layers, watching
from quantbench.models.language.loading import load_pretrained
from quantbench.models.language.metrics import Accuracy, Batch, Metric, Perplexity, RelativeError
from quantbench.models.language.settings import require_sizes
from quantbench.models.language.texts import TokenizedText, read_texts
from quantbench.progress import tracked

WINDOW = 256
_BATCH_TOKENS = 512
_LEAST_WINDOW = 16


@dataclass(frozen=True)
class Sizes:
    tokens: int  # judged; half as many choose the layers
    samples: int
    sample_tokens: int

    def __post_init__(self) -> None:
        require_sizes(tokens=self.tokens, samples=self.samples, sample_tokens=self.sample_tokens)


@dataclass(frozen=True, eq=False)
class Study:
    name: str
    model: nn.Module
    stored_dtypes: Mapping[str, torch.dtype]  # of each parameter, as the caller had it
    metric: Metric
    calibration: list[Batch]
    selection: list[Batch]
    evaluation: list[Batch]
    tokenizer: Any = None  # None: not a language model
    checkpoint: Checkpoint | None = None

    @property
    def head(self) -> str | None:
        """The layer that makes the logits."""
        layer = getattr(self.model, "get_output_embeddings", lambda: None)()
        return next((name for name, module in self.model.named_modules() if module is layer), None)

    @torch.no_grad()
    def groups(self, names: Iterable[str]) -> list[Group]:
        """A layer that is never called is left out: its owner may be reading the float weight itself."""
        inputs: dict[str, Tensor] = {}  # held, so that no two of them share an id

        def note(name: str, x: Tensor, y: Tensor) -> None:
            inputs.setdefault(name, x)

        try:
            with watching(self.model, names, note):
                self.metric.run(self.model, (self.calibration or self.evaluation)[0])
        except (RuntimeError, TypeError, IndexError) as error:
            raise InputError(
                f"the float model fails on its inputs ({first_line(error)}): check that they belong to it"
            ) from None
        readers: dict[int, list[str]] = {}
        for name, x in inputs.items():
            readers.setdefault(id(x), []).append(name)
        return [tuple(group) for group in readers.values()]

    def linear_weights(self) -> dict[str, int]:
        """The size of each linear layer, and of each stack of experts, which is one tensor of many layers."""
        sizes = {name: layer.weight.numel() for name, layer in linear_layers(self.model).items()}
        stacks = ((name, p) for name, p in self.model.named_parameters() if p.ndim == 3 and "experts" in name)
        return sizes | {name: stack.numel() for name, stack in stacks}

    @torch.no_grad()
    def accuracy(self, quantized: nn.Module) -> Accuracy:
        batches = tracked(self.evaluation, "measuring accuracy")
        return self.metric.accuracy((b, self.metric.run(self.model, b), self.metric.run(quantized, b)) for b in batches)

    def describe_inputs(self) -> dict[str, Any]:
        counts = {"calibration_batches": len(self.calibration), "selection_batches": len(self.selection)}
        if self.tokenizer is not None:
            counts = {
                "calibration_samples": sum(map(len, self.calibration)),
                "sample_tokens": self.calibration[0].shape[1],
                "selection_tokens": sum(batch[:, 1:].numel() for batch in self.selection),
            }
        return {"inputs_sha256": inputs_digest(self.evaluation), **counts}


def inputs_digest(batches: Batch) -> str:
    """Two accuracies can be compared if their digests agree. How the inputs are split into batches does not count."""
    digest = hashlib.sha256()
    for tensor in filter(torch.is_tensor, tree_leaves(batches)):
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:12]


def open_study(
    model: nn.Module | str | Path, inputs: Any, calibration: Any, tokenizer: Any, sizes: Sizes, device: torch.device
) -> Study:
    """For a language model, `inputs` and `calibration` are text files. For any other module they are batches."""
    is_text = tokenizer is not None or not isinstance(model, nn.Module)
    if any(given is not None and isinstance(given, str | Path) != is_text for given in (inputs, calibration)):
        raise InputError("give text files with a model's name or a tokenizer, and batches with any other nn.Module")
    texts = read_texts(calibration, inputs) if is_text else None
    name, checkpoint = type(model).__name__, None
    if not isinstance(model, nn.Module):
        name = model_name(Path(model).expanduser())
        model, own_tokenizer, checkpoint = load_pretrained(model)
        tokenizer = tokenizer or own_tokenizer
    assert isinstance(model, nn.Module)

    # A CPU multiplies half floats slowly, if at all.
    own_dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    dtype = torch.float32 if device.type == "cpu" else own_dtype
    ours = converted_copy(model, device, dtype)
    pairs = zip(ours.named_parameters(), model.parameters(), strict=True)
    stored_dtypes = {path: original.dtype for (path, _), original in pairs}
    if broken := next((path for path, p in ours.named_parameters() if not p.isfinite().all()), None):
        raise InputError(f"{name} has NaN or infinity in {broken}: download or save it again")

    metric: Metric = Perplexity() if texts else RelativeError()
    sets = text_batches(*texts, tokenizer, ours, sizes) if texts else _own_batches(calibration, inputs)

    def moved(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype)

    calibration, selection, evaluation = tree_map_only(Tensor, moved, sets)
    return Study(name, ours, stored_dtypes, metric, calibration, selection, evaluation, tokenizer, checkpoint)


def in_windows(text: TokenizedText, tokens: int, context: int = WINDOW) -> Tensor:
    """ids [windows, tokens]"""
    wanted = min(tokens, len(text))
    length = max(min(WINDOW, context, wanted), _LEAST_WINDOW)
    return text.take(max(wanted // length, 1), length)


def text_batches(seen: str, unseen: str, tokenizer: Any, model: Any, sizes: Sizes) -> list[list[Batch]]:
    fitting, judging = TokenizedText(seen, tokenizer, "calibration"), TokenizedText(unseen, tokenizer, "accuracy")
    context = getattr(model.config, "max_position_embeddings", None) or max(WINDOW, sizes.sample_tokens)
    evaluation = in_windows(judging, sizes.tokens, context)
    selection = in_windows(fitting, min(sizes.tokens // 2, len(fitting) // 2), context)
    sets = fitting.take(sizes.samples, min(sizes.sample_tokens, context)), selection, evaluation
    if max(int(windows.max()) for windows in sets) >= model.get_input_embeddings().num_embeddings:
        raise InputError("the tokenizer has tokens that the model lacks: use the tokenizer that was saved with it")
    return [list(windows.split(max(_BATCH_TOKENS // windows.shape[1], 1))) for windows in sets]


def _own_batches(calibration: Any, inputs: Any) -> list[list[Batch]]:
    fitting, evaluation = _as_batches(calibration), _as_batches(inputs)
    if inputs is None and len(fitting) > 1:
        held_out = max(len(fitting) // 4, 1)
        fitting, evaluation = fitting[:-held_out], fitting[-held_out:]
    if not evaluation:
        raise InputError("there is nothing to measure on: give inputs, or at least two calibration batches")
    if any(_are_equal(seen, unseen) for seen in fitting for unseen in evaluation):
        raise InputError("a batch is among both the inputs and the calibration batches: keep the two apart")
    # Every batch calibrates, since a caller may have few. The last of them also choose the layers.
    return [fitting, fitting[-max(len(fitting) // 4, 4) :], evaluation]


def _as_batches(given: Any) -> list[Batch]:
    batches = [] if given is None else [given] if isinstance(given, Tensor | Mapping | tuple) else list(given)
    return [dict(batch) if isinstance(batch, Mapping) else batch for batch in batches]


def _are_equal(first: Batch, second: Batch) -> bool:
    ours, theirs = ([leaf for leaf in tree_leaves(batch) if torch.is_tensor(leaf)] for batch in (first, second))
    return 0 < len(ours) == len(theirs) and all(a.equal(b.to(a.device)) for a, b in zip(ours, theirs, strict=True))
