"""Which files a run reads, and that it writes over none of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantbench.errors import InputError
from quantbench.models.onnx.checker.outline import Outline, read_outline

LABEL_KEY, SETTING_KEY = "quantbench.label", "quantbench.setting"  # in the metadata of every output
QUANTIZED_OPERATORS = {
    *("MatMulInteger", "ConvInteger", "QAttention", "DynamicQuantizeLSTM", "QEmbedLayerNormalization"),
    *("MatMulNBits", "GatherBlockQuantized"),
}
_SIGNS_OF_QUANTIZATION = QUANTIZED_OPERATORS | {"DequantizeLinear", "DynamicQuantizeLinear", "MatMulIntegerToFloat"}
_VECTOR_SUFFIXES = (".json", ".jsonl", ".npz")


@dataclass(frozen=True)
class Sources:
    models: dict[str, Outline]  # by NAME
    skipped: list[Outline]  # found in a folder, and quantized already

    def require_spared(self, outputs: Iterable[Path]) -> None:
        theirs = [model for model in (*self.models.values(), *self.skipped) if LABEL_KEY not in model.metadata]
        files = [path for model in theirs for path in (model.path, *model.data_files)]
        for output in outputs:
            if output.is_dir():
                raise InputError(f"{output} is a folder: move it away, or choose another place")
            if output.exists() and any(map(output.samefile, files)):
                raise InputError(f"{output} is among the sources, and would be overwritten: choose another place")


def find_sources(paths: Sequence[Path]) -> Sources:
    sources = Sources({}, [])
    for given in paths:
        for path in _files_in(given) if given.is_dir() else [given]:
            outline = read_outline(path)
            if LABEL_KEY in outline.metadata or any(node.operator in _SIGNS_OF_QUANTIZATION for node in outline.nodes):
                if not given.is_dir():
                    raise InputError(f"{path} is quantized already: name the float model")
                sources.skipped.append(outline)
            elif not sources.models.setdefault(path.stem, outline).path.samefile(path):
                raise InputError(f"two models are named {path.stem}, and so would their outputs be: run them apart")
    if not sources.models:
        found = "only quantized .onnx files" if sources.skipped else "no .onnx file"
        raise InputError(f"there is {found} in {', '.join(map(str, paths))}: name a float model, or its own folder")
    return sources


def vectors_by_model(vectors: Path | None, names: Iterable[str]) -> dict[str, Path]:
    """A file serves every model. In a folder, NAME.json or NAME.npz serves NAME.onnx."""
    if vectors is None or not vectors.is_dir():
        return dict.fromkeys(names, vectors) if vectors else {}
    files = [path for path in sorted(vectors.iterdir(), reverse=True) if path.suffix.lower() in _VECTOR_SUFFIXES]
    if found := {path.stem: path for name in names for path in files if path.stem == name}:
        return found
    raise InputError(f"{vectors} has no vectors for these models: name each file after its model, as NAME.json or .npz")


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".onnx" and not path.is_dir())
