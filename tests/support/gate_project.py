"""A project with one kernel, whose stored times can be edited."""

import json

KERNELS = """
import dataclasses, os, torch, quantbench
from quantbench.results.gate import retries
from quantbench.runner.timing import stopwatch, timers

retries._PAUSES = [0] * len(retries._PAUSES)  # no burst has to pass: the stored times are far off
sizes = []

def lap_disturbed_at_8_rows(*arguments, **options):
    return dataclasses.replace(stopwatch.time_lap(*arguments, **options), is_disturbed=sizes[-1] == 8)

def mine(layer):
    if os.environ.get("FAULT") == "skips":
        raise quantbench.Unsupported("lost its library")
    if os.environ.get("FAULT") == "raises":
        open(__file__ + ".missing")
    weight, calls = layer.dequantize(), []
    if os.environ.get("CORES") == "taken":  # a fake of a scheduler that never runs both threads at once
        timers.time_lap, timers._PATIENCE_SECONDS = lap_disturbed_at_8_rows, 0

    def call(x):
        calls.append(len(x) == 8), sizes.append(len(x))
        is_wrong = os.environ.get("FAULT") == "late" and len(x) == 8 and sum(calls) > 5
        return x @ weight.T * (2 if is_wrong or os.environ.get("FAULT") == "wrong" else 1)

    return call

mine.__name__ = os.environ.get("NAME", "mine")
accumulate = os.environ.get("ACCUMULATE", "float32")
quantbench.kernel(formats=["int4"], targets=["cpu"], dtype=torch.float32, accumulate=accumulate)(mine)
"""
CASE = "test_linear[cpu-tiny-tp2-mlp_down-M{}-int4-mine]"


class Project:
    def __init__(self, suite, folder):
        self._suite, self.storage = suite, folder / "baselines"
        self._kernels = folder / "kernels.py"
        self._kernels.write_text(KERNELS)

    def run(self, *arguments, batch="1,8", keyword="mine", **variables):
        selection = [f"--kernel-file={self._kernels}", "--shape=mlp_down", f"--batch={batch}", "-k", keyword]
        return self._suite(*selection, "--benchmark-max-time=0", "--in-process", *arguments, **variables)

    def saved(self, pattern="*/*.json"):
        return sorted(self.storage.glob(pattern))

    def accept(self, run, name, seconds_by_batch, device=None):
        """Store `run` as if its cases had taken these times."""
        records = [json.loads(json.dumps(r)) for r in run["benchmarks"] if r["extra_info"]["M"] in seconds_by_batch]
        for record in records:
            record["stats"] |= dict.fromkeys(
                ["min", "max", "mean", "median"], seconds_by_batch[record["extra_info"]["M"]]
            )
            record["extra_info"]["device"] = device or record["extra_info"]["device"]
        path = self.storage / records[0]["extra_info"]["device"] / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run | {"benchmarks": records}))
        return path


EASY, UNBEATABLE = 100.0, 1e-9


def names_in(path):
    return [record["name"] for record in json.loads(path.read_text())["benchmarks"]]
