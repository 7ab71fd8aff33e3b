"""What is compared, and the row that one way of running it gives, before any accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from quantbench.checkpoints.gguf.header import is_gguf
from quantbench.checkpoints.model import Model
from quantbench.models.capacity.footprint import STORED
from quantbench.models.capacity.starting import ServedLayer, TargetEngine, float_name
from quantbench.models.choose.activations import is_native
from quantbench.models.choose.capacity import Planner
from quantbench.models.choose.model_files import open_quantized
from quantbench.models.choose.recipes import DENSE, Recipe, problems_of, seconds_of
from quantbench.models.choose.result import Capacity, Row, RowSource
from quantbench.models.language.layers import shares_by_format
from quantbench.operations.operation import Problem
from quantbench.results.record import Record

# By back end. Any other is ours.
_MAKERS = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "vllm": "vLLM", "tensorrt_llm": "TensorRT-LLM"}
_MAKERS |= {"flashinfer": "FlashInfer", "gemlite": "GemLite", "outside": "you"}


@dataclass
class Candidate:
    """A format, or a file that was quantized elsewhere."""

    name: str
    source: RowSource
    capacity: Capacity
    problems: list[Problem]  # one for each site; none where the suite cannot read them all
    file: str | None = None
    recipes: list[Recipe] = field(default_factory=list)  # once there are times; the fastest first


def list_candidates(
    model: Model, formats: Sequence[str], files: Sequence[str], planner: Planner, target: str | None, notes: list[str]
) -> list[Candidate]:
    """The float model comes first. What is left out is named in `notes`."""
    world, wide = planner.deployment.tp, float_name(target)
    candidates = [Candidate(wide, "float", planner.of_format(wide), problems_of(model, DENSE, world))]
    for request in dict.fromkeys(request for request in formats if request != DENSE):
        if _can_be_served(request, problems := problems_of(model, request, world), notes):
            candidates.append(Candidate(request, "rounded", planner.of_format(request), problems))
    if planner.footprint.is_quantized and planner.footprint.stored_bytes:
        candidates.append(Candidate(STORED, "checkpoint", planner.of_format(STORED), []))
    for file in dict.fromkeys(files):
        name, quantized = open_quantized(file, model)
        problems = problems_of(quantized, DENSE, world) if quantized else []
        notes += quantized.notes() if quantized else []
        source: RowSource = "gguf" if is_gguf(file) else "checkpoint"
        candidates.append(Candidate(_unused(name, candidates), source, planner.of_stored(file), problems, file))
    return candidates


def _can_be_served(request: str, problems: Sequence[Problem], notes: list[str]) -> bool:
    unfit = [problem.site.name for problem in problems if problem.request == DENSE]
    if len(unfit) == len(problems):
        notes.append(f"{request} is left out: its blocks do not divide any layer of this model.")
        return False
    if unfit:
        notes.append(f"In {request}, {', '.join(unfit)} stays in 16 bits: the blocks do not divide it.")
    if refusal := next(filter(None, (problem.refusal() for problem in problems)), None):
        notes.append(f"{request} is left out: {refusal}.")
    return not refusal


def _unused(name: str, candidates: Sequence[Candidate]) -> str:
    taken = {candidate.name for candidate in candidates}
    names = (name if count == 1 else f"{name}.{count}" for count in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def maker_of(record: Record) -> str:
    return _MAKERS.get(str(record.result.backend), "quantbench")


@dataclass(frozen=True)
class RowMaker:
    target: str | None
    shared_seconds: float  # what every row's step has besides its own layers
    source: str  # the model's
    server: TargetEngine | None  # None: no engine is asked about
    gguf_server: TargetEngine | None

    def row(self, candidate: Candidate, recipe: Recipe) -> Row:
        methods, seconds, source = recipe.values(), seconds_of(recipe), candidate.source
        row = Row(candidate.name, source, candidate.capacity)
        row.shares = shares_by_format((method.scheme.format, method.weights_a_layer) for method in methods)
        row.activations = list(dict.fromkeys(method.activations for method in methods if method.activations))
        if seconds:
            row.kernels = list(dict.fromkeys(method.record.result.kernel for method in methods if method.record))
            row.kernel_makers = list(dict.fromkeys(maker_of(method.record) for method in methods if method.record))
            row.step_seconds = seconds + self.shared_seconds
        if server := self.gguf_server if source == "gguf" else self.server:
            layers = (ServedLayer(way.scheme, way.activations, way.site.shape, key[1]) for key, way in recipe.items())
            is_stored = source in ("checkpoint", "gguf")
            row.start = server.start_as_stored(candidate.file or self.source) if is_stored else server.start(layers)
        if methods and self.target:
            quantized = [method for method in methods if source == "mixed" or method.scheme.base != DENSE]
            # No instruction takes quantized weights with the float x that a checkpoint may declare.
            answers = {
                is_native(self.target, method.scheme) and (source != "checkpoint" or bool(method.activations))
                for method in quantized
            }
            row.native = "partly" if len(answers) == 2 else "no" if False in answers else "yes"
        return row
