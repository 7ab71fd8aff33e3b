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
from quantbench.runner.timing import timers
from quantbench.runner.timing.bandwidth import BandwidthCeiling
from quantbench.runner.timing.sampling import collect
from quantbench.runner.timing.timers import Copies, Timing, make_timer, prepare_copies
from support.checking import BRIEF, as_kernel, check_and_time
from support.fake_cuda import FAKE_GPU, LAUNCH_MS, FakeCuda
from support.samples import FAKE_SMALL_CACHE_CPU, make_layer

X = (torch.zeros(2, 64),)


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def fake_timer(cuda, weight_bytes, **settings):
    def prepare(number):
        return lambda x: cuda.launch(f"copy{number}", 0.05)

    timing = Timing(**settings)
    timer = make_timer(FAKE_GPU, Copies(prepare, weight_bytes, FAKE_GPU, timing.hot), X, timing)
    cuda.log.clear()
    return timer


def test_a_graph_runs_every_copy_between_two_events_without_launch_cost(cuda):
    assert fake_timer(cuda, weight_bytes=2**20).sample()[0] == pytest.approx(50e-6)
    assert cuda.log == ["hold", "event", "copy0", "copy1", "copy2", "copy3", "event"]


def test_eager_timing_includes_the_launch(cuda):
    assert fake_timer(cuda, weight_bytes=2**20, eager=True).sample()[0] == pytest.approx(50e-6 + LAUNCH_MS * 1e-3)


def test_a_small_layer_is_flushed_outside_the_events(cuda, monkeypatch):
    monkeypatch.setattr(timers, "_evictor", lambda device: lambda: cuda.run("flush", 9.0))
    assert fake_timer(cuda, weight_bytes=2**10).sample()[0] == pytest.approx(50e-6)
    assert cuda.log == ["flush", "hold", "event", "copy0", "event"]


def test_hot_timing_repeats_one_copy(cuda):
    assert fake_timer(cuda, weight_bytes=2**10, hot=True).sample()[0] == pytest.approx(50e-6)
    assert set(cuda.log) == {"hold", "event", "copy0"}


def fake_gpu_kernel(cuda, side_stream=False, syncs=False):
    def prepare(layer):
        weight = layer.dequantize()

        def call(x):
            y = torch.zeros(len(x), len(weight))
            cuda.launch("product", 0.05, lambda: y.copy_(x @ weight.T), side_stream)
            if syncs:
                torch.cuda.synchronize()
            return y

        return call

    return as_kernel(prepare, torch.float32)


def test_the_graph_itself_is_what_gets_checked(cuda):
    layer = make_layer("int4", 128, 16)
    assert check_and_time(fake_gpu_kernel(cuda), layer, 4, FAKE_GPU)[1] == pytest.approx([50e-6] * 12)
    with pytest.raises(KernelFault, match="wrong result before timing"):
        check_and_time(fake_gpu_kernel(cuda, side_stream=True), layer, 4, FAKE_GPU)
    with pytest.raises(KernelFault, match=r"cannot be captured.*--eager"):
        check_and_time(fake_gpu_kernel(cuda, syncs=True), layer, 4, FAKE_GPU)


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
