"""What `vllm bench serve --save-result` writes, as arms."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal

from quantbench.errors import InputError
from quantbench.files.schema import Bounds, WrongField, read_as
from quantbench.models.compare.arm import SERVING, Amount, Arm, plain_text

Count = Annotated[int, Bounds(ge=0, lt=10**15)]
Time = Annotated[float, Bounds(ge=0, lt=1e15)]

_OWN_FILE_NAME = re.compile(r"qps-.*\d{8}-\d{6}$")  # as in openai-2.0qps-Model-20270101-120000
_ALL_METRICS = "--percentile-metrics ttft,tpot,itl,e2el"


@dataclass(frozen=True)
class _BenchResult:
    """Each time is there only if --percentile-metrics named it."""

    model_id: str
    num_prompts: Count
    request_rate: Amount | Literal["inf"]
    completed: Count
    total_input_tokens: Count
    total_output_tokens: Count
    output_throughput: Time
    label: str | None = None
    backend: str = ""
    max_concurrency: Annotated[int, Bounds(gt=0, lt=10**15)] | None = None
    burstiness: Annotated[float, Bounds(allow_inf_nan=True)] = 1.0
    ramp_up_strategy: str | None = None
    failed: Count | None = None
    median_ttft_ms: Time | None = None
    mean_tpot_ms: Time | None = None
    median_e2el_ms: Time | None = None
    latencies: list[Time] = field(default_factory=list)  # in seconds, with those of requests that failed

    @property
    def e2e_p50_ms(self) -> float | None:
        is_whole = len(self.latencies) == self.completed
        return self.median_e2el_ms or (median(self.latencies) * 1e3 if is_whole else None)


def bench_results(content: Any) -> list[dict[str, Any]]:
    """Empty for JSON of any other kind. --append-result writes one after another."""
    results = content if isinstance(content, list) else [content]
    marks = {"model_id", "num_prompts", "completed"}
    return results if all(isinstance(result, dict) and marks <= result.keys() for result in results) else []


def arm_of_bench(fields: dict[str, Any], path: Path) -> Arm:
    try:
        result = read_as(_BenchResult, fields)
    except WrongField as error:
        raise InputError(
            f"{path} is not as `vllm bench serve` saves a run that generates text ({error}): run that again"
        ) from None
    if not (result.completed and result.total_output_tokens):
        raise InputError(f"{path}: no request of that run got a token: see the server's log, and run it again")
    if result.ramp_up_strategy:
        raise InputError(f"{path} has a rate that ramps up, and so no one load: run it again at a fixed --request-rate")
    model = plain_text(result.model_id.rstrip("/").rpartition("/")[2])
    label = plain_text(result.label) or (model if _OWN_FILE_NAME.search(path.stem) else plain_text(path.stem))
    times = {
        "ttft_p50_ms": result.median_ttft_ms,
        "tpot_mean_ms": result.mean_tpot_ms or None,  # it writes 0 for replies of one token
        "e2e_p50_ms": result.e2e_p50_ms,
        "output_tok_per_s": result.output_throughput,
    }
    # Its `backend` names a protocol, and "openai" says nothing of the engine.
    arm = Arm(SERVING, label, "vllm" if result.backend == "vllm" else "", model, path.name, times)
    if result.request_rate == "inf":
        arm.concurrency = min(result.max_concurrency or result.num_prompts, result.num_prompts)
    else:
        arm.request_rate, arm.concurrency = result.request_rate, result.max_concurrency
        if result.burstiness != 1:
            arm.workload = f"a burstiness of {result.burstiness:g}"
    arm.counted = result.total_input_tokens / result.completed, result.total_output_tokens / result.completed
    arm.caveats = ["it is from `vllm bench serve`, whose times include connecting and any hits in the prefix cache"]
    if failed := result.failed or max(result.num_prompts - result.completed, 0):
        arm.caveats.insert(0, f"{failed} requests failed, and are in none of its latencies")
    if result.e2e_p50_ms is None:
        arm.caveats.append(f"its file has no E2E, and so no speed-up: run it again with {_ALL_METRICS}")
    return arm
