"""Running `ab`: in rounds of new processes, and within a round in short turns of random order."""

import math
import os
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantbench.errors import KernelFault, Unsupported
from quantbench.progress import tracked
from quantbench.results.verdict import Verdict
from quantbench.runner.ab.client import BASE, HEAD, SideWorkers
from quantbench.runner.ab.intervals import LEAST_PAIRS, Rule
from quantbench.runner.ab.pairing import Pairing
from quantbench.runner.ab.results import PairedCase, PairedResult
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device, usable_cores
from quantbench.runner.recording import Findings, conditions_of
from quantbench.runner.suite.client import setup_arguments
from quantbench.runner.timing.timers import Timing

_ROUNDS = (1, 0.5, 0.5)  # the time of each, which the cases that are still unclear share
_MOST_SHARES = 4  # that one case gets
_PAIRS_BETWEEN_LOOKS = 5


class Rounds:
    def __init__(
        self,
        workers: SideWorkers,
        pairing: Pairing,
        devices: Mapping[Case, Device],
        timing: Timing,
        least_effect: float,
    ) -> None:
        """`devices` holds the cases, in order."""
        self._workers, self._pairing, self._devices = workers, pairing, devices
        self._cases = [
            PairedCase(
                case,
                conditions_of(case, device, timing),
                pairing.rival(case.kernel, case.target, case.problem.settings),
            )
            for case, device in devices.items()
        ]
        self._rule = Rule(max(1, sum(bool(each.base_kernel) for each in self._cases)), least_effect)
        self._timing = timing
        can_pin = timing.threads == 1 and hasattr(os, "sched_getaffinity")
        self._cores: list[int | None] = [*os.sched_getaffinity(0)] if can_pin else [None]

    def run(self, seconds_per_case: float, complaints: Sequence[str]) -> PairedResult:
        cases, is_complete = self._cases, True
        try:
            self._run_rounds(seconds_per_case)
        except KeyboardInterrupt:
            cases, is_complete = (
                [each for each in cases if each.findings or each.verdict.outcome != "inconclusive"],
                False,
            )
            complaints = [*complaints, f"it was interrupted, with {len(cases)} of {len(self._cases)} cases begun"]
        gone = self._pairing.gone(dict.fromkeys(case.target for case in self._devices))
        return PairedResult(*self._workers.sides, self._rule, cases, gone, complaints, is_complete)

    def _run_rounds(self, seconds_per_case: float) -> None:
        for number, length in enumerate(_ROUNDS, 1):
            if not (unclear := [each for each in self._cases if each.verdict.outcome == "inconclusive"]):
                break
            seconds = seconds_per_case * min(length * len(self._cases) / len(unclear), _MOST_SHARES)
            for paired in tracked(unclear, f"round {number} of at most {len(_ROUNDS)}"):
                try:
                    self._run_case(paired, seconds)
                except (KernelFault, Unsupported) as error:
                    paired.verdict = Verdict("wrong", complaint=str(error))
                    self._workers.restart()
            self._workers.restart()

    def _run_case(self, paired: PairedCase, seconds: float) -> None:
        ready = self._open(paired)
        if len(ready) == 2:
            self._take_turns(paired, seconds)
        for side in ready:
            self._workers.ask_alone(side, "check_after_timing")
            self._workers.ask_alone(side, "close")
        if len(ready) == 2:
            if paired.findings is None:
                reply = self._workers.ask_alone(HEAD, "findings", seconds=statistics.median(paired.seconds[HEAD]))
                paired.findings = Findings(**reply)
            paired.judge(self._rule)

    def _open(self, paired: PairedCase) -> list[int]:
        """Prepare and check, both at once. Returns the sides that are ready."""
        cases = {BASE: replace(paired.case, kernel=paired.base_kernel)} if paired.base_kernel else {}
        cases[HEAD] = paired.case
        batches, cores = sorted({case.batch for case in self._devices}), max(1, usable_cores() // 2)
        faults, refusal = [], None
        for step in ("load", "set_up", "prepare", "check_before_timing"):
            for side, case in cases.items():
                arguments = {
                    "load": {"kernel": case.kernel.key},
                    "set_up": setup_arguments(case, self._devices[paired.case], self._timing, batches, cores),
                }
                self._workers.send(side, step, **arguments.get(step, {}))
            for side in list(cases):
                try:
                    self._workers.receive(side)
                    continue
                except Unsupported as error:
                    refusal = str(error) if side == HEAD else refusal
                except KernelFault as error:
                    faults.append(str(error))
                del cases[side]
        if faults:
            raise KernelFault("\nand in ".join(faults))
        if len(cases) < 2:
            paired.verdict = Verdict("lost" if BASE in cases else "new" if cases else "skipped", complaint=refusal)
        return list(cases)

    def _take_turns(self, paired: PairedCase, seconds: float) -> None:
        log_ratios: list[float] = []
        deadline = time.monotonic() + seconds
        while True:
            core = random.choice(self._cores)
            for side in random.sample((BASE, HEAD), 2):
                paired.seconds[side].append(self._workers.ask_alone(side, "turn", core=core)["seconds"])
            log_ratios.append(math.log(paired.seconds[HEAD][-1] / paired.seconds[BASE][-1]))
            if len(log_ratios) < LEAST_PAIRS:
                continue
            is_due = len(log_ratios) % _PAIRS_BETWEEN_LOOKS == 0
            if time.monotonic() > deadline or (is_due and self._rule.leaning(log_ratios) != "inconclusive"):
                break
        paired.rounds.append(log_ratios)
