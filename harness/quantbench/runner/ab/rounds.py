"""Running `ab`: in rounds of new processes, and within a round in short turns of random order."""

import math
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from quantbench.errors import KernelFault, Unsupported
from quantbench.progress import tracked
from quantbench.results.verdict import Verdict
from quantbench.runner.ab.client import BASE, HEAD, AbClient
from quantbench.runner.ab.intervals import LEAST_PAIRS, DecisionRule
from quantbench.runner.ab.pairing import Pairing
from quantbench.runner.ab.results import PairedCase, PairedResult
from quantbench.runner.ab.worker import AbWorker, TakeTurn
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device, usable_cores
from quantbench.runner.probing import Caveats, Probing
from quantbench.runner.recording import conditions_of
from quantbench.runner.suite.requests import (
    CheckAfterTiming,
    CheckBeforeTiming,
    CloseCase,
    GetMetrics,
    LoadKernel,
    PrepareKernel,
    RunProbe,
    SetUpCase,
)
from quantbench.runner.timing.timers import Timing
from quantbench.runner.timing.turns import one_turn_each
from quantbench.runner.worker.messages import Request

_ROUNDS = (1, 0.5, 0.5)  # the time of each, which the cases that are still unclear share
_MOST_SHARES = 4  # that one case gets
_PAIRS_BETWEEN_LOOKS = 5


class Rounds:
    def __init__(
        self,
        client: AbClient,
        pairing: Pairing,
        devices: Mapping[Case, Device],
        timing: Timing,
        least_effect: float,
    ) -> None:
        """`devices` holds the cases, in order."""
        self._client, self._pairing, self._devices = client, pairing, devices
        self._cases = [
            PairedCase(case, conditions_of(case, device, timing), pairing.rival_of(case))
            for case, device in devices.items()
        ]
        self._rule = DecisionRule(max(1, sum(bool(paired.base_kernel) for paired in self._cases)), least_effect)
        self._timing, self._probing, self._caveats = timing, Probing(), Caveats()
        can_pin = timing.threads == 1 and hasattr(os, "sched_getaffinity")
        self._cores: list[int | None] = [*os.sched_getaffinity(0)] if can_pin else [None]

    def run(self, seconds_per_case: float, complaints: Sequence[str]) -> PairedResult:
        cases, is_complete = self._cases, True
        try:
            self._run_rounds(seconds_per_case)
        except KeyboardInterrupt:
            cases = [paired for paired in cases if paired.metrics or paired.verdict.outcome != "inconclusive"]
            is_complete = False
            complaints = [*complaints, f"it was interrupted, with {len(cases)} of {len(self._cases)} cases begun"]
        gone = self._pairing.gone(dict.fromkeys(case.target for case in self._devices))
        return PairedResult(
            *self._client.sides, self._rule, cases, gone, complaints, is_complete, caveats=self._caveats
        )

    def _run_rounds(self, seconds_per_case: float) -> None:
        for number, length in enumerate(_ROUNDS, 1):
            if not (unclear := [paired for paired in self._cases if paired.verdict.outcome == "inconclusive"]):
                break
            seconds = seconds_per_case * min(length * len(self._cases) / len(unclear), _MOST_SHARES)
            for paired in tracked(unclear, f"round {number} of at most {len(_ROUNDS)}"):
                try:
                    self._run_case(paired, seconds)
                except (KernelFault, Unsupported) as error:
                    paired.verdict = Verdict("wrong", complaint=str(error))
                    self._client.restart()
            self._client.restart()

    def _run_case(self, paired: PairedCase, seconds: float) -> None:
        ready = self._open(paired)
        if len(ready) == 2:
            self._take_turns(paired, seconds)
        for side in ready:
            self._client.ask_alone(side, CheckAfterTiming())
            self._client.ask_alone(side, CloseCase())
        if len(ready) == 2:
            if paired.metrics is None:
                paired.metrics = self._client.ask_alone(HEAD, GetMetrics(statistics.median(paired.head_seconds)))
            paired.judge(self._rule)
        if HEAD in ready:  # the base's faults may be what it mends
            caveats = self._probing.run(paired.case, self._devices[paired.case], partial(self._probe, paired.case))
            self._caveats.add(caveats)

    def _probe(self, case: Case, probe: RunProbe) -> list[str]:
        for step in self._preparing(case):
            self._client.ask_alone(HEAD, step(case))
        gaps = self._client.ask_alone(HEAD, probe)
        self._client.ask_alone(HEAD, CloseCase())
        return gaps

    def _preparing(self, case: Case) -> list[Callable[[Case], Request[AbWorker, None]]]:
        """The steps, each for either side's case."""
        batches, cores = sorted({case.batch for case in self._devices}), max(1, usable_cores() // 2)
        device = self._devices[case]
        return [
            lambda case: LoadKernel(case.kernel.key, case.kernel.is_built_in),
            lambda case: SetUpCase(case.address, device, self._timing, batches, cores),
            lambda _: PrepareKernel(),
        ]

    def _open(self, paired: PairedCase) -> list[int]:
        """Prepare and check, both at once. Returns the sides that are ready."""
        cases = {BASE: replace(paired.case, kernel=paired.base_kernel)} if paired.base_kernel else {}
        cases[HEAD] = paired.case
        faults, refusal = [], None
        steps = self._preparing(paired.case)
        steps.append(lambda _: CheckBeforeTiming())
        for step in steps:
            requests = {side: step(case) for side, case in cases.items()}
            for side, request in requests.items():
                self._client.send(side, request)
            for side, request in requests.items():
                try:
                    self._client.receive(side, request)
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
            turn = TakeTurn(random.choice(self._cores))
            sides = [partial(self._client.ask_alone, side, turn) for side in (BASE, HEAD)]
            base, head = one_turn_each(sides, shuffle=True)
            paired.base_seconds.append(base)
            paired.head_seconds.append(head)
            log_ratios.append(math.log(head / base))
            if len(log_ratios) < LEAST_PAIRS:
                continue
            is_due = len(log_ratios) % _PAIRS_BETWEEN_LOOKS == 0
            if time.monotonic() > deadline or (is_due and self._rule.leaning(log_ratios) != "inconclusive"):
                break
        paired.rounds.append(log_ratios)
