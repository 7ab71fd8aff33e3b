"""`quantbench profile`: one case's calls, and little else, for a profiler to look at."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from quantbench.errors import InputError, Unsupported

if TYPE_CHECKING:
    from quantbench.plugin.listing import Listing
    from quantbench.runner.cases.case import Case

_CASE = re.compile(
    r"(?:.*::)?(?:test_(?P<op>\w+)\[)?"
    r"(?P<id>(?P<target>\w+)-(?P<model>.+)-tp(?P<tp>\d+)-(?P<site>[^-]+)(?P<words>(?:-[a-z]+\d*)*)"
    r"-M(?P<batch>\d+)-(?P<format>[^-]+)-[^\]]+)\]?"
)


def profile(
    case: Annotated[str, Argument(help="A case's id, such as cpu-qwen3.5-27b-tp2-mlp_down-M1-int4-native_int4.")],
    model: Annotated[list[str] | None, Option(help="As in the suite, unless the id names a built-in one.")] = None,
    kernel_file: Annotated[list[Path] | None, Option(help="As in the suite; repeatable.")] = None,
    calls: Annotated[int, Option(min=1, help="Calls to make, after the warm-up.")] = 20,
    seconds: Annotated[float, Option(min=0, max=3600, help="Go on for this long, for a profiler that samples.")] = 0,
    threads: Annotated[str, Option(help="CPU threads for the kernel.")] = "1",
    hot: Annotated[bool, Option("--hot", help="Repeat one copy of the weights.")] = False,
    trace: Annotated[Path | None, Option(help="Write torch's profiler trace to this file.")] = None,
    perf_control: Annotated[Path | None, Option(help="The FIFO of `perf record --control`, to enable it.")] = None,
) -> None:
    """Run only one case's kernel, in this process and marked with NVTX. Nothing is checked, and no time is printed."""
    from quantbench.files.saving import require_writable_file
    from quantbench.kernels.registry import Kernel
    from quantbench.phrases import counted
    from quantbench.runner.profiling import profile_calls

    if trace:
        require_writable_file(trace, [*(kernel_file or []), *map(Path, model or [])])
    if perf_control and not perf_control.is_fifo():
        raise InputError(f"{perf_control} is no FIFO: make it with mkfifo, and give it to perf's --control=fifo: too")
    options = [f"--threads={threads}", *(["--hot"] if hot else [])]
    found, listing = _find(case.strip(), model or [], kernel_file or [], options)
    if found not in listing.devices:
        raise InputError(f"{found.id} cannot run here: profile it on a GPU of the {found.target} family")
    assert isinstance(found.kernel, Kernel)
    try:
        made = profile_calls(
            found, found.kernel, listing.devices[found], listing.timing, calls, seconds, trace, perf_control
        )
    except Unsupported as error:
        raise InputError(f"{found.id} skips ({error}): choose another case") from None
    typer.echo(f"{counted(made, 'call')} of {found.id}" + (f"\nwrote {trace}" if trace else ""))


def _find(name: str, models: list[str], files: list[Path], options: list[str]) -> tuple["Case", "Listing"]:
    from quantbench.checkpoints.architectures.decoder import built_in_models
    from quantbench.checkpoints.model import BARE_MODEL
    from quantbench.kernels.registry import load_kernels
    from quantbench.operations import operation_options
    from quantbench.plugin.listing import list_selected

    if not (parts := _CASE.fullmatch(name)) or not re.fullmatch(r"[\w.:+-]+", parts["id"]):
        raise InputError(f"{name!r} is no case's id: copy one from `pytest --collect-only -q`")
    if parts["model"] == BARE_MODEL and not models:
        options = [*options, f"--shape={parts['site']}"]
    elif not models and parts["model"] not in built_in_models():
        raise InputError(f"{parts['model']} is no built-in model: add the --model that the suite was given")
    else:
        options = [*options, *(f"--model={model}" for model in models or [parts["model"]]), f"--tp={parts['tp']}"]
    options += [f"--batch={parts['batch']}", "-m", parts["target"], "-k", parts["id"]]
    kernels = load_kernels(files)
    options += [f"--op={kernel.op}" for kernel in kernels if parts["id"].endswith(f"-{kernel.key}")]
    words = parts["words"].split("-")
    options += filter(None, (option.argument_for(word) for option in operation_options() for word in words))
    for asked in ([], [f"--format={parts['format']}"]):  # a checkpoint's format is never asked for
        listing = list_selected([*options, *asked], kernels)
        for case in listing.cases:
            if case.id == parts["id"] and parts["op"] in (None, case.operation.name):
                return case, listing
    raise InputError(f"there is no case {parts['id']}: check the id, and add the --kernel-file that has its kernel")
