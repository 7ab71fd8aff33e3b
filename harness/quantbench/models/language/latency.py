"""Timing whole models on one request, in turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quantbench.models.language.metrics import call_on_copy, float_leaves
from quantbench.models.language.study import Study
from quantbench.progress import tracked
from quantbench.runner.timing.stopwatch import time_lap
from quantbench.runner.timing.turns import one_turn_each, time_in_turns

PROMPT_TOKENS = 128
DECODE_STEPS = 16
_ROUNDS = 5
_LEAST_SECONDS = 0.02  # a small module is called again and again, to fill one sample


@dataclass(frozen=True)
class RequestTime:
    seconds: float
    prefill_seconds: float = 0.0  # these two are 0 unless it generates
    step_seconds: float = 0.0


def describe_request(study: Study) -> str:
    if study.tokenizer is not None:
        return f"a prompt of {_prompt(study).shape[1]} tokens and {_steps(study)} decode steps, batch 1"
    shapes = (list(leaf.shape) for leaf in tree_leaves(study.evaluation[0]) if torch.is_tensor(leaf))
    return f"one call on {', '.join(map(str, shapes))}"


@torch.no_grad()
def time_requests(study: Study, models: Sequence[nn.Module]) -> list[list[RequestTime]]:
    """For each model, its time in each round."""
    requests = [partial(_call if study.tokenizer is None else _generate, study, model) for model in models]
    one_turn_each(requests)  # to warm up
    return time_in_turns(requests, tracked(range(_ROUNDS), "timing"))


def _call(study: Study, model: nn.Module) -> RequestTime:
    call = call_on_copy(model, study.evaluation[0])
    result = float_leaves(call())[0]  # says which device to wait for
    _wait_for(result)

    def call_and_wait() -> None:
        call()
        _wait_for(result)

    laps: list[float] = []
    while sum(laps) < _LEAST_SECONDS:
        laps.append(time_lap(call_and_wait, threads=torch.get_num_threads()).seconds)
    return RequestTime(sum(laps) / len(laps))


def _generate(study: Study, model: Any) -> RequestTime:
    """Every model is fed the same tokens, whichever it would have chosen."""
    prompt, steps = _prompt(study), _steps(study)
    following = study.evaluation[0][:1, prompt.shape[1] :][:, :steps]

    def prefill() -> Any:
        output = model(input_ids=prompt, use_cache=True, logits_to_keep=1)
        _wait_for(output.logits)
        return output

    def decode(output: Any) -> None:
        for token in following.split(1, dim=1):
            cache = {name: output[name] for name in ("past_key_values", "cache_params") if name in output}
            output = model(input_ids=token, use_cache=True, **cache)
        _wait_for(output.logits)

    prefilled = time_lap(prefill, threads=torch.get_num_threads())
    decoded = time_lap(decode, prefilled.result, threads=torch.get_num_threads())
    return RequestTime(prefilled.seconds + decoded.seconds, prefilled.seconds, decoded.seconds / steps)


def _steps(study: Study) -> int:
    return min(DECODE_STEPS, study.evaluation[0].shape[1] // 2)


def _prompt(study: Study) -> Tensor:
    return study.evaluation[0][:1, : -_steps(study)][:, :PROMPT_TOKENS]


def _wait_for(output: Tensor) -> None:
    if output.is_cuda:
        torch.cuda.synchronize(output.device)
