"""Fixtures for any callable, in tests that people already have."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from quantbench.plugin.simulated import checks_of
from quantbench.plugin.simulated_callables import callable_case, simulated_gpu_of
from quantbench.plugin.suite import suite_of, target_of
from quantbench.results.details import CallableResult
from quantbench.results.record import Record
from quantbench.runner.api import accuracy, timing
from quantbench.runner.devices import kernel_threads
from quantbench.runner.recording import bare_record
from quantbench.runner.timing.sampling import Measurement, take_samples


@pytest.fixture
def assert_accurate() -> Callable[..., float]:
    return accuracy.assert_accurate


@pytest.fixture
def assert_product_accurate() -> Callable[..., float]:
    return accuracy.assert_product_accurate


@pytest.fixture
def time_call(request: pytest.FixtureRequest) -> Callable[..., Measurement]:
    """`quantbench.time_call`, under --hot, --eager and --benchmark-max-time."""
    options = suite_of(request.config).timing
    return partial(timing.time_call, hot=options.hot, eager=options.eager, max_seconds=options.max_seconds)


@pytest.fixture
def checked_benchmark(
    request: pytest.FixtureRequest, gated: Callable[..., Record], benchmark: Any
) -> Callable[..., Measurement | None]:
    """`checked_benchmark(function, inputs, reference)` checks every call, times it cold, and gates the time.

    On a simulated GPU it only checks.
    """
    suite, gpu = suite_of(request.config), simulated_gpu_of(request.node)
    device = suite.machine.device_for(target_of(request.node))
    benchmark.disabled = benchmark.disabled or bool(gpu)

    def run(
        function: Callable[..., Any],
        inputs: Tensor | Sequence[Any],
        reference: Callable[..., Any],
        *,
        dtype: torch.dtype | None = None,
        terms: int = accuracy.USUAL_TERMS,
        accumulate: str = "float32",
    ) -> Measurement | None:
        given = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        tensors = [value for value in given if isinstance(value, Tensor)]
        floats = [tensor.dtype for tensor in tensors if accuracy.is_working_type(tensor.dtype)]
        dtype = dtype or (accuracy.coarsest(*floats) if floats else None)
        errors: list[float] = []

        def check(output: object) -> float:
            return accuracy.assert_accurate(output, expected, dtype=dtype, terms=terms, accumulate=accumulate)

        def sample() -> float:
            seconds, output = timer.sample()
            errors.append(check(output))
            return seconds

        def measure() -> Record:
            assert device
            conditions = replace(
                suite.timing.conditions(device),
                workload=", ".join(f"{_name(tensor.dtype)} {list(tensor.shape)}" for tensor in tensors),
                dtype=_name(dtype) if dtype else None,
                accumulate=accumulate,
            )
            measurement = take_samples(sample, timer.timer, device, suite.timing)
            record = bare_record(request.node.name, conditions, measurement)
            return replace(record, kind="callable", callable=CallableResult(max(errors)))

        with torch.no_grad(), kernel_threads(suite.timing.threads):
            place = device.place if device else "cpu"
            expected = reference(*(one.to(place, copy=True) if isinstance(one, Tensor) else one for one in given))
            if gpu:
                from quantbench.runner.api.simulated_calls import check_calls  # which imports Triton

                with checks_of(request.config).noting_as(callable_case(request.node)) as passed:
                    passed.append(check_calls(gpu, function, given, check))
                return None
            assert device, "`gated` skips a test whose device is neither there nor simulated"
            timer = timing.CallTimer(function, given, device, suite.timing)
            sample()
            if not benchmark.enabled:
                return None
            record = gated(measure)
        return Measurement(record.samples, record.state)

    return run


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
