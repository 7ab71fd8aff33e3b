"""The CUDA graph, its events and the checks around them, on the simulated GPU. Every time here is made up."""

import struct
from dataclasses import replace

import pytest
import torch

from quantbench.errors import KernelFault
from quantbench.operations.inputs import Draw
from quantbench.operations.trial import Arithmetic
from quantbench.runner.devices import gpu_device
from quantbench.runner.timing import timers
from quantbench.runner.timing.timers import Copies, Timing, make_timer
from support.card_kernels import KERNEL_MS, LAUNCH_MS, plain_product, store
from support.checking import BRIEF, as_kernel, check_and_time
from support.moe_zoo import gating, small_experts
from support.samples import make_layer

pytestmark = [pytest.mark.cuda_build, pytest.mark.card, pytest.mark.usefixtures("card")]

ONE_CALL = pytest.approx(KERNEL_MS * 1e-3)
LAYER = make_layer("int4", 128, 16)  # of a little over 1 KiB


def timer_of_copies(card, share_of_cache, **settings):
    """Each copy stores its own number in a new output of 400 bytes."""

    def prepare(number):
        return lambda x: store(x.new_empty(100), 0, number)

    device, timing = gpu_device(), Timing(**settings)
    copies = Copies(prepare, int(share_of_cache * device.cache_bytes), device, timing.hot)
    timer = make_timer(device, copies, (torch.zeros(2, 64, device="cuda"),), timing)
    card.reset()
    return timer


def copies_run(card):
    return [struct.unpack("f", launch.arguments[2])[0] for launch in card.launches]


def test_a_graph_runs_every_copy_between_two_events_without_launch_cost(card):
    assert timer_of_copies(card, share_of_cache=1).sample()[0] == ONE_CALL
    assert card.log == ["hold", "event", *["store"] * 4, "event"]
    assert copies_run(card) == [0, 1, 2, 3]


def test_eager_timing_includes_the_launch(card):
    seconds, _ = timer_of_copies(card, share_of_cache=1, eager=True).sample()
    assert seconds == pytest.approx((KERNEL_MS + LAUNCH_MS) * 1e-3)


@pytest.mark.parametrize("eager", [False, True])
def test_the_last_event_is_waited_for(card, monkeypatch, eager):
    timer = timer_of_copies(card, share_of_cache=1, eager=eager)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: card.log.append(event))
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: float(card.log[-2:] == ["event", end]))
    assert timer.sample()[0] > 0


def test_a_small_layer_is_flushed_outside_the_events(card, monkeypatch):
    evict = timers._evictor(gpu_device())
    monkeypatch.setattr(timers, "_evictor", lambda device: lambda: card.spend(f"read {4 * evict():.0f} bytes", 9.0))
    assert timer_of_copies(card, share_of_cache=1 / 64).sample()[0] == ONE_CALL
    assert card.log == [f"read {4 * gpu_device().cache_bytes} bytes", "hold", "event", "store", "event"]
    assert copies_run(card) == [0]


def test_hot_timing_repeats_one_copy(card):
    assert timer_of_copies(card, share_of_cache=1 / 64, hot=True).sample()[0] == ONE_CALL
    assert card.log == ["hold", "event", *["store"] * 16, "event"]
    assert set(copies_run(card)) == {0}


@pytest.mark.parametrize("hot", [False, True])
def test_a_graph_keeps_only_so_many_large_outputs(card, monkeypatch, hot):
    monkeypatch.setattr(timers, "_MOST_OUTPUT_BYTES", 3 * 400)
    timer = timer_of_copies(card, share_of_cache=1 / 2, hot=hot)
    for _ in range(5):
        card.reset()
        seconds, output = timer.sample()
        assert (seconds, len(card.launches), output[0].item()) == (ONE_CALL, 3, timer.sampled_copy)


def samples_of(prepare, timing=BRIEF):
    """Of four copies."""
    device = replace(gpu_device(), cache_bytes=2**10)
    return check_and_time(as_kernel(prepare, torch.float32), LAYER, 4, device, timing)[1]


def followed_by(step):
    def prepare(layer):
        product = plain_product(layer)

        def call(x):
            y = product(x)
            step(x, y)
            return y

        return call

    return prepare


def test_a_sample_is_one_call_however_many_launches_that_has():
    assert samples_of(plain_product) == [ONE_CALL] * 12
    twice = followed_by(lambda x, y: store(x.new_empty(1), 0, 0))
    assert samples_of(twice) == pytest.approx([2 * KERNEL_MS * 1e-3] * 12)


def test_the_graph_itself_is_what_gets_checked():
    def on_a_side_stream(layer):
        product, stream = plain_product(layer), torch.cuda.Stream()

        def call(x):
            with torch.cuda.stream(stream):
                return product(x)

        return call

    with pytest.raises(KernelFault, match="wrong result before timing"):
        samples_of(on_a_side_stream)


@pytest.mark.parametrize("wrong_copy", range(4))
def test_every_cold_copy_is_replayed_and_checked(wrong_copy):
    def spoil_the_graph(x, y):
        if torch.cuda.is_current_stream_capturing():
            store(y, 0, 1000)

    copies = [followed_by(spoil_the_graph) if number == wrong_copy else plain_product for number in range(4)]
    with pytest.raises(KernelFault, match="wrong result before timing"):
        samples_of(lambda layer: copies.pop(0)(layer))
    assert not copies


@pytest.mark.parametrize("wait", [lambda x, y: torch.cuda.synchronize(), lambda x, y: y[0, 0].item()])
def test_a_host_sync_under_capture_is_refused_and_can_be_timed_eagerly(wait):
    with pytest.raises(KernelFault, match=r"cannot be captured.*--eager"):
        samples_of(followed_by(wait))
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert len(samples_of(followed_by(wait), replace(BRIEF, eager=True))) == 12


@pytest.mark.parametrize(
    ("index", "message"),
    [(-1, "wrote just outside its input"), (4 * 128, "wrote just outside its input"), (0, "changed its input")],
)
def test_a_write_to_the_input_or_its_margins_fails(index, message):
    with pytest.raises(KernelFault, match=f"{message} before timing"):
        samples_of(followed_by(lambda x, y: store(x, index, 7)))


def test_one_graph_holds_every_routing_and_each_is_checked(card):
    loaded, routed = small_experts(experts=8, top_k=2, hidden=32, width=32), []
    device = replace(gpu_device(), cache_bytes=loaded.stored_bytes // 7)  # two copies
    timed = loaded.draw(Draw(1, "outliers"), Arithmetic(torch.float32))
    routings = [ids.tolist() for _, ids, _ in (timed, *loaded.variations(timed))]

    def every_expert(layer, wrong_on=((-1, -1),)):
        gate_up = torch.cat([expert.gate_up.dequantize() for expert in layer.experts])  # [E * 2I, H]
        down = torch.cat([expert.down.dequantize() for expert in layer.experts], dim=1)  # [H, E * I]
        numbers, wrong = torch.arange(8, device="cuda"), torch.tensor(wrong_on, device="cuda")

        def call(x, ids, weights):
            card.enqueue(lambda: routed.append(ids.tolist()))
            store(x.new_empty(1), 0, 0)  # for the clock
            shares = (weights[..., None] * (ids[..., None] == numbers)).sum(1)  # [M, E]
            hidden = gating(layer.activation, *(x @ gate_up.T).view(len(x), 8, -1).chunk(2, dim=2))
            return (hidden * shares[..., None]).flatten(1) @ down.T * (ids != wrong).any()

        return call

    samples = check_and_time(as_kernel(every_expert, torch.float32), loaded, 1, device)[1]
    assert samples == [ONE_CALL] * 12
    with pytest.raises(KernelFault, match="wrong result while warming up"):
        check_and_time(as_kernel(lambda layer: every_expert(layer, routings[-1]), torch.float32), loaded, 1, device)
    assert routed[-8:] == [routing for routing in routings for _ in range(2)]
