"""Judging a case's work against its base's. Counts are exact, so there is no noise to learn."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from operator import attrgetter

from quantbench.phrases import counted
from quantbench.results.gate.baseline import Baseline, SavedRecord, counted_cases
from quantbench.results.gate.limits import Tolerances
from quantbench.results.record import grouped, short_name
from quantbench.results.run import Run
from quantbench.results.work import COMPARED, CallWork, CountedCase, LineWork, OperatorWork, WorkVerdict

WORK_LIMIT = 0.05
_MOST_LINES = 3  # for each count that grew


class WorkJudge:
    def __init__(self, baseline: Baseline[CountedCase] | None = None, tolerances: Tolerances | None = None) -> None:
        self.baseline, self.tolerances = baseline or Baseline([], counted_cases), tolerances or Tolerances()
        self._bases: dict[int, Run] = {}

    @property
    def bases(self) -> list[Run]:
        """The accepted runs that were used so far."""
        return list(self._bases.values())

    def judge(self, case: CountedCase) -> WorkVerdict:
        """Against the newest entry that can be compared, so baselines of several compilers can lie side by side."""
        if not (newest_first := self.baseline.entries.get(case.name, [])[::-1]):
            return WorkVerdict("new")
        entry = min(newest_first, key=lambda entry: bool(entry.record.differences(case)))
        self._bases[id(entry.run)] = entry.run
        return judge_against(entry, case, self.tolerances.of(case.name) or WORK_LIMIT)


def judge_against(base: SavedRecord[CountedCase], case: CountedCase, tolerated: float) -> WorkVerdict:
    if differences := base.record.differences(case):
        return WorkVerdict("incomparable", complaint=f"not comparable with {base.run.source} ({differences})")
    return compare_work(base.record.call, case.call, tolerated, base.run.source)


def compare_work(base: CallWork, head: CallWork, tolerated: float, source: str) -> WorkVerdict:
    """No count makes up for another, since which one bounds a kernel shows only on a device."""
    old, new, limit = base.counts, head.counts, 1 + tolerated
    ratios = {name: new[name] / old[name] if old[name] else None for name in COMPARED if old[name] or new[name]}
    if not (grown := [name for name in COMPARED if new[name] > old[name] * limit]):
        has_shrunk = any(new[name] * limit < old[name] for name in COMPARED)
        return WorkVerdict("less work" if has_shrunk else "same work", ratios, limit)
    figures = (
        f"{new[name]:,} {COMPARED[name]} against {old[name]:,}" + (f" ({ratios[name]:.2f}x)" if old[name] else "")
        for name in grown
    )
    complaint = f"more work than {source}: {', '.join(figures)}, and the limit is {limit:g}x"
    if base.is_autotuned or head.is_autotuned:
        complaint += ". It is counted on one autotune config, which changes with the list of configs"
    # A launch has no line of its own, but its instructions do.
    of_lines = [name for name in LineWork._fields if name in grown or (name == "instructions" and "launches" in grown)]
    lines = [line for name in of_lines for line in _grown_lines(base.lines, head.lines, name)]
    if "torch_bytes" in grown or "torch_calls" in grown:
        lines += _grown_operators(base.torch_operators, head.torch_operators)
    return WorkVerdict("more work", ratios, limit, complaint, lines)


def _grown_lines(base: Sequence[LineWork], head: Sequence[LineWork], name: str) -> list[str]:
    """A line that is gone may have been edited, or moved to another file. The closest new line inherits its count."""
    old, new = grouped(base, _identity), grouped(head, _identity)
    heirs = {text: (file, text) for file, text in new if (file, text) not in old}
    growth = Counter({identity: sum(map(attrgetter(name), lines)) for identity, lines in new.items()})
    for (file, text), lines in old.items():
        alike = [] if (file, text) in new else get_close_matches(text, heirs, n=1)
        growth[heirs[alike[0]] if alike else (file, text)] -= sum(map(attrgetter(name), lines))
    return [
        f"+{size:,} {COMPARED[name]} at {_place(max(new[identity], key=attrgetter(name)))}"
        for identity, size in (+growth).most_common(_MOST_LINES)
    ]


def _identity(line: LineWork) -> tuple[str, str]:
    """Not its number, which edits above it change."""
    return line.file, line.text or str(line.number)


def _grown_operators(base: Mapping[str, OperatorWork], head: Mapping[str, OperatorWork]) -> list[str]:
    growth = []
    for name, new in head.items():
        old = base.get(name, OperatorWork(0, 0))
        if new.tensor_bytes > old.tensor_bytes or new.calls > old.calls:
            growth.append((new.tensor_bytes - old.tensor_bytes, new.calls - old.calls, name))
    return [
        f"{size:+,} bytes and {calls:+,} {'call' if abs(calls) == 1 else 'calls'} in {name}"
        for size, calls, name in sorted(growth, reverse=True)[:_MOST_LINES]
    ]


def _place(line: LineWork) -> str:
    return f"{line.file}:{line.number}: {line.text}" if line.number else f"{line.file}, which has no source lines"


def incomparable_complaints(verdicts: Iterable[tuple[str, WorkVerdict]]) -> list[str]:
    """One line for all, since another compiler is the same cause in every case."""
    found = [(name, verdict) for name, verdict in verdicts if verdict.outcome == "incomparable"]
    return [
        f"the work of {counted(len(found), 'case')}, such as {short_name(name)}, is {verdict.complaint}: "
        "match it, or accept a run like this one with --benchmark-save=NAME"
        for name, verdict in found[:1]
    ]
