"""For `quantbench choose`: a saved run of a fake card, and perplexities that are worked out by hand."""

import copy
import json
import shutil
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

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
from support.samples import write_json

FAKE_CARD = Device("sm90", "fake", "sm90", 2**20, "cuda:0")
KERNELS = [("dense", "plain", None, 10), ("int8", "w8a8", "int8/token", 6), ("int4", "w4", None, 3)]
CALLS = 3 * 4  # layers x shape classes
INPUT_SCALE = 0.5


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


def perplexity_with(model, windows, weights=lambda weight: weight, x=lambda x: x):
    model = copy.deepcopy(model).float()
    for layer in decoder_linears(model):
        layer.weight.data = weights(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, inputs: x(inputs[0]))
    return plain_loop(model, windows)


def int8_checkpoint(folder, path, inputs, **more_tensors):
    """`inputs` is compressed-tensors' input_activations. Every layer stores an input scale, declared or not."""
    tensors = load_file(shutil.copytree(folder, path) / "model.safetensors")
    for name in [name for name in tensors if "proj" in name]:
        scale = tensors[name].float().abs().amax(1, keepdim=True) / 127
        tensors |= {name: (tensors[name] / scale).round().to(torch.int8), f"{name}_scale": scale}
        tensors[name.replace(".weight", ".input_scale")] = torch.tensor([INPUT_SCALE])
    save_file(tensors | more_tensors, path / "model.safetensors")
    int8 = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel"},
        "input_activations": inputs and int8 | inputs,
    }
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": group}}
    write_json(path / "config.json", json.loads((path / "config.json").read_text()) | {"quantization_config": settings})
    return f"--checkpoint={path}"
