"""Generating from an export, serving it and building an engine, with TensorRT-LLM.

Written against its source, and never run. TensorRT-LLM has an environment of its own, so nothing here may import
transformers or ModelOpt.
"""

import math
import re
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from quantbench.errors import InputError, KernelFault, first_line
from quantbench.files.jsonfile import read_object
from quantbench.models.language.output import Manifest, read_manifest, replacing, require_replaceable, write_manifest
from quantbench.results.conditions import Conditions
from quantbench.results.details import ModelResult
from quantbench.results.record import Record

PROMPT_TOKENS = 128
NEW_TOKENS = 64
_ROUNDS = 10
_PREFIXES = 64
_LEAST_AGREEMENT = 0.6
# Rounding moves single probabilities both ways, and so their mean little. A wrong scale moves them all one way.
_MOST_SURPRISE_RATIO = 1.5
_HEAD_ADVICE = "use TensorRT-LLM 1.3 or later, or export with --keep lm_head"
_ENGINE_MODULE = "tensorrt_llm._tensorrt_engine"


def require_trtllm() -> None:
    if find_spec("tensorrt_llm") is None:
        raise InputError(
            "TensorRT-LLM is not installed: export first, then give the export as the model, "
            "in an environment of its own (docs/choose-and-serve/quantize.md says how)"
        )


def _import(module: str) -> Any:
    require_trtllm()
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise InputError(f"TensorRT-LLM cannot be imported ({first_line(error)}): check its CUDA and MPI") from None


def _read_export(folder: Path) -> Manifest:
    manifest = read_manifest(folder, "nvfp4")
    if not manifest.tokens:
        raise InputError(f"{folder} is not a language model, so TensorRT-LLM cannot run it: export one")
    return manifest


class Generator:
    """An export, loaded by the `LLM` API."""

    def __init__(self, llm: Any, folder: Path, manifest: Manifest) -> None:
        self._llm, self._folder, self._manifest = llm, folder, manifest
        tokens = manifest.tokens
        self._prefixes = [tokens[:end] for end in range(len(tokens), 0, -max(len(tokens) // _PREFIXES, 1))]

    def check(self) -> None:
        """The engine must choose our reference's tokens, and be about as sure of them."""
        if (agreement := self.agreement()) < _LEAST_AGREEMENT:
            raise KernelFault(f"only {agreement:.0%} of TensorRT-LLM's next tokens are those of our reference")
        if not self._manifest.logprobs:
            warnings.warn(f"{self._folder} is an older export, so its head was not checked: export again", stacklevel=2)
            return
        answers = self._generate(self._prefixes, 1, logprobs=1)
        theirs = -fmean(max(token.logprob for token in answer.logprobs[0].values()) for answer in answers)
        ours = -fmean(self._manifest.logprobs[len(prefix) - 1] for prefix in self._prefixes)
        if not ours / _MOST_SURPRISE_RATIO <= theirs <= ours * _MOST_SURPRISE_RATIO:
            raise KernelFault(
                f"TensorRT-LLM gives its first choices a probability of {math.exp(-theirs):.2f}, and our reference "
                f"{math.exp(-ours):.2f} (geometric means), as if the head had lost its scale: {_HEAD_ADVICE}"
            )

    def agreement(self) -> float:
        """How often the engine's next token is the one that our reference chose. No scale on the logits changes it."""
        expected = [self._manifest.predictions[len(prefix) - 1] for prefix in self._prefixes]
        answers = self._generate(self._prefixes, 1)
        return fmean(answer.token_ids[0] == token for answer, token in zip(answers, expected, strict=True))

    def measure(self) -> Record:
        prompt, samples = self._manifest.tokens[:PROMPT_TOKENS], []
        for _ in range(_ROUNDS + 1):
            start = time.perf_counter()
            self._generate([prompt], NEW_TOKENS)
            samples.append(time.perf_counter() - start)
        model = ModelResult(
            method="trtllm",
            model=self._manifest.model,
            label="nvfp4",
            is_float=False,
            size_bytes=sum(file.stat().st_size for file in self._folder.glob("*.safetensors")),
            accuracy={},  # none is measured against the float model here
            accuracy_samples=0,
            shares=self._manifest.shares,
        )
        conditions = Conditions(workload=f"a prompt of {len(prompt)} tokens and {NEW_TOKENS} new ones, batch 1")
        return Record.of(f"trtllm[{model.model}-nvfp4]", samples[1:], conditions, model=model)

    def _generate(self, prompts: list[list[int]], count: int, **options: int) -> list[Any]:
        greedy = _import("tensorrt_llm").SamplingParams(max_tokens=count, top_k=1, ignore_eos=True, **options)
        answers = [request.outputs[0] for request in self._llm.generate(prompts, greedy, use_tqdm=False)]
        if any(len(answer.token_ids) != count for answer in answers):
            raise KernelFault(f"TensorRT-LLM did not return the {count} tokens asked for, so its time means nothing")
        return answers


@contextmanager
def generating(folder: Path) -> Iterator[Generator]:
    manifest = _read_export(folder)
    # With reuse, every request but the first would skip its prefill.
    cache = _import("tensorrt_llm.llmapi").KvCacheConfig(enable_block_reuse=False)
    llm = _import("tensorrt_llm").LLM(model=str(folder), kv_cache_config=cache)
    try:
        yield Generator(llm, folder, manifest)
    finally:
        llm.shutdown()


def head_warning(folder: Path) -> str | None:
    """Before 1.3 the head is always float, so an FP8 one would be loaded without its scale."""
    settings = read_object(path).get("quantization") if (path := folder / "hf_quant_config.json").is_file() else None
    if not isinstance(settings, dict) or "lm_head" not in (settings.get("quantized_layers") or ()):
        return None
    version = _import("tensorrt_llm").__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= (1, 3):
        return None
    return f"TensorRT-LLM {version} will probably drop the scale of this FP8 head, which ruins sampling: {_HEAD_ADVICE}"


def require_engine_builder() -> None:
    version = _import("tensorrt_llm").__version__
    if find_spec(_ENGINE_MODULE) is None:
        raise InputError(f"TensorRT-LLM {version} builds no engines (1.3 removed them): serve the export itself")


def build_engine(folder: Path, out: Path) -> None:
    model = _read_export(folder).model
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
            write_manifest(staging, Manifest("trtllm", model=model))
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
