"""Generating from an export, serving it and building an engine, with TensorRT-LLM.

Written against its source, and never run. TensorRT-LLM has an environment of its own, so nothing here may import
transformers or ModelOpt.
"""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from quantbench.errors import InputError, KernelFault, first_line
from quantbench.models.language.output import read_manifest, replacing, require_replaceable, write_manifest
from quantbench.records.record import Record

PROMPT_TOKENS = 128
NEW_TOKENS = 64
_ROUNDS = 10
_PREFIXES = 64
_ENGINE_MODULE = "tensorrt_llm._tensorrt_engine"


def require_trtllm() -> None:
    if find_spec("tensorrt_llm") is None:
        raise InputError(
            "TensorRT-LLM is not installed: export first, then give the export as the model, "
            "in an environment of its own (docs/models.md says how)"
        )


def _import(module: str) -> Any:
    require_trtllm()
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise InputError(f"TensorRT-LLM cannot be imported ({first_line(error)}): check its CUDA and MPI") from None


def _read_export(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder, "nvfp4")
    if not manifest.get("tokens"):
        raise InputError(f"{folder} is not a language model, so TensorRT-LLM cannot run it: export one")
    return manifest


class Generator:
    """An export, loaded by the `LLM` API."""

    def __init__(self, llm: Any, folder: Path) -> None:
        self._llm, self._folder, self._manifest = llm, folder, _read_export(folder)

    def agreement(self) -> float:
        """How often the engine's next token is the one that our reference chose. Garbage scores near zero."""
        tokens, predictions = self._manifest["tokens"], self._manifest["predictions"]
        ends = range(len(tokens), 0, -max(len(tokens) // _PREFIXES, 1))
        answers = self._generate([tokens[:end] for end in ends], 1)
        return sum(answer == [predictions[end - 1]] for end, answer in zip(ends, answers, strict=True)) / len(ends)

    def measure(self) -> Record:
        prompt, samples = self._manifest["tokens"][:PROMPT_TOKENS], []
        for _ in range(_ROUNDS + 1):
            start = time.perf_counter()
            self._generate([prompt], NEW_TOKENS)
            samples.append(time.perf_counter() - start)
        info = {
            "kind": "model",
            "method": "trtllm",
            "model": self._manifest["model"],
            "label": "nvfp4",
            "is_float": False,
            "size_bytes": sum(file.stat().st_size for file in self._folder.glob("*.safetensors")),
            "workload": f"a prompt of {len(prompt)} tokens and {NEW_TOKENS} new ones, batch 1",
            "accuracy": {},  # none is measured against the float model here
            "accuracy_samples": 0,
        }
        return Record.from_samples(f"trtllm[{info['model']}-nvfp4]", samples[1:], info)

    def _generate(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        greedy = _import("tensorrt_llm").SamplingParams(max_tokens=count, top_k=1, ignore_eos=True)
        answers = [list(each.outputs[0].token_ids) for each in self._llm.generate(prompts, greedy, use_tqdm=False)]
        if any(len(answer) != count for answer in answers):
            raise KernelFault(f"TensorRT-LLM did not return the {count} tokens asked for, so its time means nothing")
        return answers


@contextmanager
def generating(folder: Path) -> Iterator[Generator]:
    _read_export(folder)
    # With reuse, every request but the first would skip its prefill.
    cache = _import("tensorrt_llm.llmapi").KvCacheConfig(enable_block_reuse=False)
    llm = _import("tensorrt_llm").LLM(model=str(folder), kv_cache_config=cache)
    try:
        yield Generator(llm, folder)
    finally:
        llm.shutdown()


def require_engine_builder() -> None:
    version = _import("tensorrt_llm").__version__
    if find_spec(_ENGINE_MODULE) is None:
        raise InputError(f"TensorRT-LLM {version} builds no engines (1.3 removed them): serve the export itself")


def build_engine(folder: Path, out: Path) -> None:
    model = _read_export(folder)["model"]
    require_engine_builder()
    require_replaceable(out)
    try:
        llm = _import(_ENGINE_MODULE).LLM(model=str(folder))
    # The builder reports an architecture or a format that it lacks with any of these.
    except (RuntimeError, ValueError, KeyError, AssertionError) as error:
        raise InputError(
            f"TensorRT-LLM could not build an engine ({first_line(error)}): "
            "export with the fallback float, which leaves a single format, or serve the export itself"
        ) from None
    try:
        with replacing(out) as staging:
            llm.save(str(staging))
            write_manifest(staging, "trtllm", {"model": model})
    finally:
        llm.shutdown()


def serve_command(folder: Path, port: int, engine: Path | None = None) -> list[str]:
    """It listens on this machine only."""
    _read_export(folder)
    program = shutil.which("trtllm-serve", path=Path(sys.executable).parent) or shutil.which("trtllm-serve")
    if program is None:
        raise InputError("trtllm-serve is not on PATH: activate TensorRT-LLM's environment")
    # Absolute, or a folder called `serve` would be read as a subcommand.
    model = [str(folder.absolute())]
    if engine:
        model = [str(engine.absolute()), "--backend", "trt", "--tokenizer", *model]
    return [program, *model, "--host", "127.0.0.1", "--port", str(port)]
