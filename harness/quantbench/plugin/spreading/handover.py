"""What a worker sends to the controller after each test, on the report of its teardown."""

import json
from dataclasses import dataclass
from typing import Any

import pytest

from quantbench.plugin.findings import Findings, move_into
from quantbench.plugin.gating import gate_of
from quantbench.plugin.suite import suite_of
from quantbench.results.run import Run
from quantbench.runner.worker.messages import as_line, validated

ATTRIBUTE = "quantbench_handover"


@dataclass(frozen=True)
class Handover:
    run: dict[str, Any]  # as it would be saved
    findings: Findings


def hand_over(config: pytest.Config) -> str:
    """All that this process has found since the last time."""
    run = json.loads(json.dumps(move_into(Run(), gate_of(config).run).as_stored(), default=str))
    return as_line(Handover(run, move_into(Findings(), suite_of(config).findings)))


def take_over(config: pytest.Config, line: str) -> None:
    handover, gate = validated(Handover, json.loads(line)[1]), gate_of(config)
    run = Run.from_stored(handover.run)
    for record in run.records:
        gate.give_verdict(record)
    for case in run.counted:
        gate.give_work_verdict(case)
    move_into(gate.run, run)
    move_into(suite_of(config).findings, handover.findings)
