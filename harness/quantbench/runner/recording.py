"""From a case and its measurement to its record."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from quantbench.kernels.registry import Declaration
from quantbench.results.conditions import Conditions
from quantbench.results.details import CaseFacts, KernelResult
from quantbench.results.record import Record
from quantbench.results.run import installed_versions
from quantbench.results.work import CallWork, CountedCase, simulated_device
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device
from quantbench.runner.timing.sampling import Measurement, noise
from quantbench.runner.timing.timers import Timing


@dataclass(frozen=True)
class CaseMetrics:
    """What is known only where the kernel ran."""

    rel_error: float
    format_error: float | None
    bits_per_weight: float
    moved_bytes: int
    flop: int
    copies: int
    ceiling_gbps: float
    ceiling_probe: str
    bare_read_seconds: float | None = None
    compute_type: str | None = None
    ceiling_tflops: float | None = None
    flushed: bool = False


def conditions_of(case: Case, device: Device, timing: Timing) -> Conditions:
    return _with_case(timing.conditions(device), case)


def counted_case(name: str, case: Case, call: CallWork) -> CountedCase:
    return CountedCase(name, _facts_of(case), _with_case(Conditions(simulated_device(case.target)), case), call)


def _with_case(conditions: Conditions, case: Case) -> Conditions:
    problem, operation, kernel = case.problem, case.operation, case.kernel
    return replace(
        conditions,
        op=operation.name,
        op_options=dict(problem.options),
        dimensions=operation.dimensions(problem),
        rows=case.rows,
        scheme=operation.scheme(problem),
        **kernel.arithmetic_names(case.target),
    )


def backend_versions(kernels: Iterable[Declaration]) -> dict[str, dict[str, str]]:
    backends = dict.fromkeys(kernel.backend for kernel in kernels)
    return {backend.name: installed_versions(backend.packages) for backend in backends}


def bare_record(name: str, conditions: Conditions, measurement: Measurement) -> Record:
    """Enough for a verdict."""
    return replace(Record.from_samples(name, measurement.samples, {}), conditions=conditions, state=measurement.state)


def _facts_of(case: Case) -> CaseFacts:
    problem, kernel = case.problem, case.kernel
    return CaseFacts(
        target=case.target,
        model=problem.model.name,
        tp=problem.world,
        shape=problem.site.name,
        site=problem.site.key,
        format=problem.format,
        variant=problem.request,
        kernel=kernel.name,
        backend=kernel.backend.name,
        M=case.batch,
        params=kernel.params,
    )


def kernel_result(case: Case, measurement: Measurement, metrics: CaseMetrics) -> KernelResult:
    problem, seconds = case.problem, measurement.seconds
    gbps = metrics.moved_bytes / seconds / 1e9
    result = KernelResult(
        **vars(_facts_of(case)),
        weights="checkpoint" if problem.model.checkpoint else "synthetic",
        model_sites=case.operation.layers_by_site(problem.model),
        bits_per_weight=metrics.bits_per_weight,
        calls_per_step=case.calls_per_step,
        routing_estimated=case.operation.is_estimate(problem),
        rel_error=metrics.rel_error,
        format_error=metrics.format_error,
        gbps=gbps,
        tflops=metrics.flop / seconds / 1e12,
        ceiling_gbps=metrics.ceiling_gbps,
        bandwidth_share=gbps / metrics.ceiling_gbps,
        paro_role=case.kernel.paro_role,
        noise=noise(measurement.samples),
        copies=metrics.copies,
        flushed=metrics.flushed,
        bare_read_seconds=metrics.bare_read_seconds,
        phase="prefill" if case.operation.is_prefill(case.batch) else "decode",
        compute_type=metrics.compute_type,
    )
    result.set_ceilings(metrics.ceiling_gbps, metrics.ceiling_tflops)
    return result
