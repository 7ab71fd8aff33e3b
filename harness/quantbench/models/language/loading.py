"""Loading a float language model with transformers: from safetensors only, and never with the model's own code."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from quantbench.checkpoints.checkpoint import Checkpoint, open_checkpoint
from quantbench.checkpoints.hub import hub_failure
from quantbench.errors import InputError, first_line
from quantbench.models.language.settings import require_extra
from quantbench.progress import announce

# torchao, which transformers and ModelOpt import, reports on its CUDA extensions even where there is no GPU.
_CHATTY_LOGGERS = ("torchao", "torch.utils._pytree", "transformers")


@contextmanager
def quiet_libraries() -> Iterator[None]:
    def only_errors(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    with ExitStack() as filters:
        for logger in map(logging.getLogger, _CHATTY_LOGGERS):
            logger.addFilter(only_errors)
            filters.callback(logger.removeFilter, only_errors)
        yield


def load_pretrained(path_or_hub_id: str | Path) -> tuple[Any, Any, Checkpoint]:
    """The model, its tokenizer and its files."""
    require_extra("transformers", "models")
    # Our reader has the better messages for a wrong path, a missing shard or a pickle.
    checkpoint = open_checkpoint(path_or_hub_id)
    if checkpoint.quant_method:
        raise InputError(f"{checkpoint.origin} is already quantized ({checkpoint.quant_method}): give the float model")
    announce(f"loading {checkpoint.origin}")
    with explaining_failure(checkpoint.origin):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(checkpoint.origin, trust_remote_code=False)
        model, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.origin, dtype="auto", use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{checkpoint.origin} lacks {missing[0]}, which would be random: give a whole causal language model"
        )
    return model, tokenizer, checkpoint


def build_from_config(folder: Path) -> Any:
    """The architecture alone, in float32."""
    require_extra("transformers", "models")
    with explaining_failure(str(folder)):
        from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        if (folder / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.eval().requires_grad_(False)


@contextmanager
def explaining_failure(origin: str) -> Iterator[None]:
    try:
        with quiet_libraries():
            yield
    # transformers, tokenizers and the hub client share no base class for a bad file.
    except Exception as error:
        if failure := hub_failure(error):
            raise InputError(f"a file of {origin} is needed, and {failure}") from None
        raise InputError(
            f"transformers cannot load {origin} ({first_line(error)[:200]}): "
            "give a causal language model with its config and tokenizer, and that needs no code of its own"
        ) from None
