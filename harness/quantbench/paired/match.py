"""Running a match: in rounds of new processes, and within a round in short turns of random order."""

import math
import os
import random
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from quantbench.cases.matrix import Case
from quantbench.errors import KernelFault, Unsupported
from quantbench.measure.timers import Timing
from quantbench.paired.intervals import LEAST_PAIRS, Rule
from quantbench.paired.pairing import Pairing
from quantbench.paired.players import BASE, HEAD, Players
from quantbench.paired.results import Contest, MatchResult
from quantbench.processes import Message
from quantbench.progress import tracked

_ROUNDS = (1, 0.5, 0.5)  # the time of each, which the cases that are still unclear share
_MOST_SHARES = 4  # that one case gets
_PAIRS_BETWEEN_LOOKS = 5


def run_match(
    players: Players,
    pairing: Pairing,
    cases: Sequence[Case],
    timing: Timing,
    least_effect: float,
    seconds_per_case: float,
    complaints: Sequence[str],
) -> MatchResult:
    contests = [Contest(case, pairing.rival(case.kernel.name, case.target, case.problem.format)) for case in cases]
    rule = Rule(max(1, sum(bool(each.base_kernel) for each in contests)), least_effect)
    timing = replace(timing, discount_waits=timing.threads == 1)
    settings = {"timing": asdict(timing), "batches": sorted({case.batch for case in cases})}
    can_pin = timing.threads == 1 and hasattr(os, "sched_getaffinity")
    cores: list[int | None] = [*os.sched_getaffinity(0)] if can_pin else [None]
    for number, length in enumerate(_ROUNDS, 1):
        if not (unclear := [each for each in contests if each.outcome == "inconclusive"]):
            break
        seconds = seconds_per_case * min(length * len(contests) / len(unclear), _MOST_SHARES)
        for contest in tracked(unclear, f"round {number} of at most {len(_ROUNDS)}"):
            try:
                ready = _open(players, contest, settings)
                if ready == [BASE, HEAD]:
                    _take_turns(players, contest, rule, seconds, cores)
                for side in ready:
                    reply = players.ask_alone(side, do="close", describe=side == HEAD and not contest.info)
                    contest.info |= reply.get("info", {})
            except (KernelFault, Unsupported) as error:
                contest.fail(str(error))
                players.restart()
        players.restart()
    return MatchResult(*players.labels, rule, contests, pairing.gone({case.target for case in cases}), complaints)


def _open(players: Players, contest: Contest, settings: Message) -> list[int]:
    """Prepare and check, both at once. Returns the sides that are ready."""
    case, problem = contest.case, contest.case.problem
    source = Path(problem.model.source).expanduser()  # a revision works in a folder of its own
    model = str(source.absolute()) if source.exists() else problem.model.source
    where = {"target": case.target, "model": model, "site": problem.model.sites.index(problem.site)}
    where |= {"world": problem.world, "request": problem.request, "batch": case.batch}
    names = {side: name for side, name in {BASE: contest.base_kernel, HEAD: case.kernel.name}.items() if name}
    for side, name in names.items():
        players.send(side, do="open", case=where | {"kernel": name}, **settings)
    ready, faults = [], []
    for side in names:
        try:
            players.receive(side)
            ready.append(side)
        except Unsupported as error:
            contest.reason = str(error) if side == HEAD else ""
        except KernelFault as error:
            faults.append(str(error))
    if faults:
        raise KernelFault("\nand in ".join(faults))
    if len(ready) < 2:
        contest.outcome, contest.estimate = "lost" if BASE in ready else "new" if ready else "skipped", None
    return ready


def _take_turns(players: Players, contest: Contest, rule: Rule, seconds: float, cores: Sequence[int | None]) -> None:
    log_ratios: list[float] = []
    deadline = time.monotonic() + seconds
    while True:
        core = random.choice(cores)
        for side in random.sample((BASE, HEAD), 2):
            contest.seconds[side].append(players.ask_alone(side, do="turn", core=core)["seconds"])
        log_ratios.append(math.log(contest.seconds[HEAD][-1] / contest.seconds[BASE][-1]))
        if len(log_ratios) < LEAST_PAIRS:
            continue
        is_due = len(log_ratios) % _PAIRS_BETWEEN_LOOKS == 0
        if time.monotonic() > deadline or (is_due and rule.leaning(log_ratios) != "inconclusive"):
            break
    contest.rounds.append(log_ratios)
    contest.outcome, contest.estimate = rule.verdict(contest.rounds)
