"""What could make a comparison mislead, though it stops nothing."""

import statistics
from collections.abc import Sequence

from quantbench.phrases import counted
from quantbench.results.record import HARMLESS_WAIT
from quantbench.results.run import Run

_BUSY_SHARE = 0.25  # of a run's cases
_NOT_THE_KERNELS = ("quantbench", "python", "transformers", "nvidia-modelopt")


def warnings_about(run: Run, bases: Sequence[Run]) -> list[str]:
    lines = [_busy("this run", run), *(_busy(f"the baseline {base.source}", base) for base in bases)]
    if run.disturbed:
        lines.append(f"other processes left {counted(len(run.disturbed), 'case')} with no time to save or compare")
    for base in bases:
        old, new = base.machine_info.packages, run.machine_info.packages
        names = [name for name in old if name in new and name not in _NOT_THE_KERNELS and old[name] != new[name]]
        if changes := ", ".join(f"{name} went from {old[name]} to {new[name]}" for name in names):
            lines.append(f"since {base.source}: {changes}")
    return [f"WARNING: {line}" for line in lines if line]


def _busy(what: str, run: Run) -> str | None:
    waits = [wait for record in run.records if (wait := record.state.waited_in_samples) > HARMLESS_WAIT]
    if not waits or len(waits) < _BUSY_SHARE * len(run.records):
        return None
    return (
        f"{what} was taken on a busy machine: in {len(waits)} of {len(run.records)} cases another process had the "
        f"core, for {statistics.median(waits):.0%} of the time. As a baseline it hides slowdowns: accept a quiet run"
    )
