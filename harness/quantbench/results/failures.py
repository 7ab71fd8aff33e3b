"""The kernels that failed somewhere. One that is wrong in one layer may be fast in the others for that very reason."""

import re
from collections.abc import Iterable, Mapping

from quantbench.results.record import Record, short_name
from quantbench.results.run import Run

FailedKernels = Mapping[str, str]  # a kernel's name -> one place where it failed

# The id of every case ends with its kernel's name.
_IN_A_CASE = re.compile(r"-(\w+)\]$")
_AS_IT_WAS_FREED = re.compile(r"after (\S*-(\w+)), as the kernel was freed")


def failed_kernels(cases: Iterable[str], complaints: Iterable[str] = ()) -> dict[str, str]:
    """From the names of the cases that failed, and from what a worker said between cases."""
    found = [(match[1], short_name(case)) for case in cases if (match := _IN_A_CASE.search(case))]
    found += [(match[2], match[1]) for match in map(_AS_IT_WAS_FREED.search, complaints) if match]
    return dict(reversed(found))


def failed_in(runs: Iterable[Run]) -> dict[str, str]:
    """A later run of the same case clears no kernel: a race passes most of the time."""
    return {
        kernel: f"{case} of {run.source}"
        for run in runs
        for kernel, case in failed_kernels((name for name in run.failures if name not in run.gone), run.notes).items()
    }


def trusted(records: Iterable[Record], failed: FailedKernels) -> list[Record]:
    return [record for record in records if _kernel_of(record) not in failed]


def left_out_notes(records: Iterable[Record], failed: FailedKernels) -> list[str]:
    """For each kernel that has times which are not `trusted`."""
    timed = dict.fromkeys(map(_kernel_of, records))
    return [f"{kernel} is left out, since it failed in {failed[kernel]}." for kernel in timed if kernel in failed]


def _kernel_of(record: Record) -> str:
    result = record.kernel or record.ranks
    return result.kernel.rpartition("-")[2] if result else ""  # that of real ranks follows its settings
