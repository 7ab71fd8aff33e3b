import itertools
import random
import time
from dataclasses import replace

import pytest
import torch

from quantbench.errors import KernelFault
from quantbench.operations.linear.operands import LinearOperands
from quantbench.plugin.samples import CLOCK, store_samples
from quantbench.runner.devices import gpu_device
from quantbench.runner.timing.bandwidth import BandwidthCeiling
from quantbench.runner.timing.sampling import collect
from quantbench.runner.timing.timers import Timing, make_timer, prepare_copies
from support.checking import BRIEF, as_kernel, check_and_time
from support.samples import FAKE_SMALL_CACHE_CPU, make_layer

X = (torch.zeros(2, 64),)


def test_cpu_copies_take_turns_on_memory_and_inputs_of_their_own():
    calls = []

    def prepare(layer):
        codes = layer.parts[0].weight.codes
        return lambda x: calls.append((codes.data_ptr(), tuple(x[0].tolist())))

    operands = LinearOperands(make_layer("int8:tensor", 64, 256))  # 16 KiB, as much as the cache
    copies = prepare_copies(as_kernel(prepare, torch.float32).prepare, operands, FAKE_SMALL_CACHE_CPU, hot=False)
    timer = make_timer(FAKE_SMALL_CACHE_CPU, copies, X, BRIEF, operands.stamp)
    collect(lambda: timer.sample()[0], BRIEF)
    addresses, inputs = zip(*calls, strict=True)
    assert len(set(addresses[:4])) == 4
    assert addresses == addresses[:4] * 3
    assert len(set(inputs)) == 12


def test_after_a_flush_the_code_is_warmed_on_other_weights_than_the_timed_ones():
    events, numbers = [], itertools.count()

    def prepare(layer):
        number = next(numbers)
        return lambda x: events.append(number)

    operands = LinearOperands(make_layer("int8:tensor", 16, 16))
    copies = prepare_copies(as_kernel(prepare, torch.float32).prepare, operands, FAKE_SMALL_CACHE_CPU, hot=False)
    assert copies.evict
    copies.evict = lambda: events.append("flush")
    timer = make_timer(FAKE_SMALL_CACHE_CPU, copies, X, BRIEF)
    timer.sample(), timer.sample()
    assert events == ["flush", 1, 1, 0] * 2


def test_a_kernel_that_takes_more_cores_than_it_was_given_fails(monkeypatch):
    def dense(layer):
        return lambda x: x @ layer.dequantize().T

    monkeypatch.setattr(time, "process_time", lambda: 1000 * time.perf_counter())
    with pytest.raises(KernelFault, match="cores busy, and --threads is 1"):
        check_and_time(as_kernel(dense, torch.float32), make_layer("int4", 128, 16), 1)


def test_sampling_stops_on_the_noise_target_or_the_cap_but_not_before_the_minimum():
    def count(sample, **settings):
        return len(collect(sample, Timing(**settings), clock=itertools.count().__next__))

    rng = random.Random(0)
    assert count(lambda: rng.gauss(1, 0.001), max_seconds=1000) == 10
    assert 100 < count(lambda: rng.gauss(1, 0.1), max_seconds=1000) < 250  # (1.25 * 0.1 / 0.01)^2 = 156
    assert 50 <= count(lambda: rng.uniform(1, 9), max_seconds=50) <= 55
    assert count(lambda: 1.0, max_seconds=0, min_samples=7) == 7


@pytest.mark.benchmark(timer=CLOCK)
def test_pytest_benchmark_stores_our_samples_exactly(benchmark):
    benchmark.disabled = False  # `make test` runs under xdist
    store_samples(benchmark, [0.25, 1e-6, 0.003])
    assert benchmark.stats.stats.data == [0.25, 1e-6, 0.003]


def test_a_cold_rate_far_above_the_ceiling_is_an_error(monkeypatch):
    monkeypatch.setattr(BandwidthCeiling, "_best_seconds", lambda self, probe, matrix, is_final: matrix.nbytes / 20e9)
    ceiling = BandwidthCeiling(FAKE_SMALL_CACHE_CPU)
    ceiling.admit(25)
    with pytest.raises(KernelFault, match=r"60 GB/s from cold memory is far above this device's 20 GB/s"):
        ceiling.admit(60)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("eager", [False, True])
class TestOnARealGpu:
    def test_a_right_kernel_passes_and_has_samples(self, eager):
        def dense(layer):
            return lambda x: x @ layer.parts[0].weight.values.T

        layer, timing = make_layer("dense", 4096, 4096), replace(BRIEF, eager=eager)
        error, samples = check_and_time(as_kernel(dense, torch.float16), layer, 8, gpu_device(), timing)
        assert error < 1e-3
        assert min(samples) > 0

    def test_a_kernel_on_a_side_stream_fails(self, eager):
        def on_a_side_stream(layer):
            stream, y = torch.cuda.Stream(), torch.zeros(8, 4096, dtype=torch.float16, device="cuda")

            def call(x):
                with torch.cuda.stream(stream):
                    return torch.mm(x, layer.parts[0].weight.values.T, out=y)

            return call

        layer, timing = make_layer("dense", 4096, 4096), replace(BRIEF, eager=eager)
        with pytest.raises(KernelFault):
            check_and_time(as_kernel(on_a_side_stream, torch.float16), layer, 8, gpu_device(), timing)
