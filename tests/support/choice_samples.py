"""For `quantbench choose`: a tiny model that has learnt something, and a saved run of a fake card."""

from dataclasses import replace

import torch

from quantbench.checkpoints.model import open_model
from quantbench.kernels.registry import Declaration
from quantbench.models.choose.recipes import head_problems, problems_of
from quantbench.results.record import MachineState
from quantbench.results.run import Run
from quantbench.results.saved_run import write_run
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device
from quantbench.runner.recording import CaseMetrics, bare_record, conditions_of, kernel_result
from quantbench.runner.timing.sampling import Measurement
from quantbench.runner.timing.timers import Timing
from support.language_samples import PROSE, byte_tokenizer, tiny_model

FAKE_CARD = Device("sm90", "fake", "sm90", 2**20, "cuda:0")


def trained_model():
    """A random model predicts nothing, so rounding its weights would not raise its perplexity."""
    model = tiny_model(dtype=torch.float32, num_hidden_layers=3).train()
    ids = torch.tensor(byte_tokenizer()(PROSE[3000:], verbose=False).input_ids)
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    for _ in range(80):
        batch = ids[torch.randint(len(ids) - 64, (8, 1)) + torch.arange(64)]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    for weight in model.parameters():  # not its rotary table, which is never saved
        weight.data = weight.data.bfloat16()
    return model.eval()


def fake_run(path, source, kernels, world=1, batch=1, device=FAKE_CARD, timing=None, head=None, **fields):
    """`kernels` holds (format, name, activations, made-up microseconds a call). NAME_overlapped overlaps."""
    model, records = open_model(str(source)), []
    timed = [(problem, each) for each in kernels for problem in problems_of(model, each[0], world)]
    if head:
        timed.append((*head_problems(model, world), ("dense", "plain", None, head)))
    for problem, (request, name, activations, microseconds) in timed:
        kernel = Declaration(
            name,
            (request,),
            (device.target,),
            dtype="float32",
            activations=activations,
            overlaps=name.endswith("_overlapped"),
        )
        case = Case(device.target, problem, kernel, batch)
        measurement = Measurement([microseconds * 1e-6] * 5, MachineState())
        record = bare_record(case.name, conditions_of(case, device, timing or Timing()), measurement)
        metrics = CaseMetrics(0.0, None, 8.0, 1, 1, 1, 1000.0, "fake")
        records.append(replace(record, kernel=kernel_result(case, measurement, metrics)))
    return write_run(path, Run.of(records, **fields))


def rows_of(choice):
    return {row["name"]: row for row in choice["rows"]}


def plain_loop(model, windows):
    """The perplexity, by transformers' own loss."""
    with torch.no_grad():
        return float(torch.stack([model(window[None], labels=window[None]).loss for window in windows]).mean().exp())


def decoder_linears(model):
    return [layer for layer in model.model.layers.modules() if isinstance(layer, torch.nn.Linear)]


def to_int4(weight, group):
    """Asymmetric, rounded to nearest, with float16 scales."""
    groups = weight.reshape(-1, group)
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    step = ((high - low) / 15).half().float()
    zero = (-low / step).round()
    return ((((groups / step).round() + zero).clamp(0, 15) - zero) * step).view_as(weight)


def to_int8(rows):
    step = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / step).round() * step


def x_to_int8(x):
    """In float64, as the reference is, so that ties fall the same way."""
    return to_int8(x.double()).float()
