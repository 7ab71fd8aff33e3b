"""`quantbench ab`: the check for a pull request."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quantbench.cli.compare import FailInconclusive
from quantbench.errors import InputError
from quantbench.runner.worker.parent import CASE_TIMEOUT, require_timeout

if TYPE_CHECKING:
    from quantbench.plugin.listing import Listing
    from quantbench.runner.ab.pairing import Pairing
    from quantbench.runner.ab.results import PairedResult
    from quantbench.runner.simulated.client import Simulator

Repeated = Annotated[list[str] | None, typer.Option(help="As in the suite; repeatable.")]
_LEAST_EFFECT = "5%"
_MOST_SECONDS = 600


def ab(
    base: Annotated[str, typer.Argument(help="A git revision, or a kernel file (.py).")],
    head: Annotated[str | None, typer.Argument(help="The same. Default: the working tree.")] = None,
    kernel_file: Annotated[list[Path] | None, typer.Option(help="Each revision uses its own copy; repeatable.")] = None,
    model: Repeated = None,
    tp: Repeated = None,
    batch: Repeated = None,
    format: Repeated = None,
    shape: Repeated = None,
    op: Repeated = None,
    context: Repeated = None,
    expert_parallel: Annotated[bool, typer.Option("--expert-parallel", help="As in the suite.")] = False,
    keyword: Annotated[str, typer.Option("-k", help="Select cases by name, as in pytest.")] = "",
    marker: Annotated[str, typer.Option("-m", help="The target, such as sm120. With no such GPU: its work.")] = "",
    threads: Annotated[str, typer.Option(help="CPU threads for kernels.")] = "1",
    hot: Annotated[bool, typer.Option("--hot", help="Leave the weights in cache.")] = False,
    eager: Annotated[bool, typer.Option("--eager", help="On a GPU, launch from Python.")] = False,
    least_effect: Annotated[str, typer.Option(help="A smaller change counts as the same.")] = _LEAST_EFFECT,
    seconds: Annotated[float, typer.Option(help="The cap on a case's turns in the first round.")] = 1.0,
    case_timeout: Annotated[float, typer.Option(help="Seconds after which a kernel has hung.")] = CASE_TIMEOUT,
    allow_unchecked: Annotated[bool, typer.Option("--allow-unchecked", help="Pass an unchecked or gone case.")] = False,
    fail_inconclusive: FailInconclusive = False,
    save: Annotated[Path | None, typer.Option(help="Save HEAD's results and the verdicts, for `report`.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON only.")] = False,
) -> None:
    """Time two versions of the kernels in turns. With no GPU, compare their work.

    Exits 1 if a case is slower, does more work, is wrong or is gone, or if none was compared.
    """
    from quantbench.files.saving import require_writable_file, scratch_folder
    from quantbench.results.gate.limits import parse_share
    from quantbench.results.verdict import doubt_about
    from quantbench.runner.ab.sides import resolve_sides, started_workers

    effect = parse_share(least_effect, "--least-effect")
    if not 0 < seconds <= _MOST_SECONDS:
        raise InputError(f"--seconds cannot be {seconds:g}: give a number above 0, up to {_MOST_SECONDS}")
    require_timeout("--case-timeout", case_timeout)
    if save:
        require_writable_file(save, [Path(base), Path(head or base), *(kernel_file or []), *map(Path, model or [])])
    repeated = {
        "model": model,
        "tp": tp,
        "batch": batch,
        "format": format,
        "shape": shape,
        "op": op,
        "context": context,
        "threads": [threads] if threads != "1" else [],
    }
    options = [f"--{name}={value}" for name, values in repeated.items() for value in values or []]
    flags = {"--hot": hot, "--eager": eager, "--expert-parallel": expert_parallel}
    options += [flag for flag, is_set in flags.items() if is_set] + (["-m", marker] if marker else [])
    arguments = [*options, "-k", keyword]

    with scratch_folder() as scratch, ExitStack() as stack:
        sides = resolve_sides(base, head, kernel_file or [], scratch)
        with started_workers(sides) as processes:
            from quantbench.runner.ab.client import AbClient

            client = AbClient(sides, processes, case_timeout)  # the sides load their kernels during these imports
            from quantbench.plugin.listing import absent_targets, list_selected
            from quantbench.report.paired_table import paired_sheets
            from quantbench.report.rendering import as_text
            from quantbench.runner.ab.pairing import Pairing
            from quantbench.runner.ab.rounds import Rounds
            from quantbench.runner.simulated.client import Simulator

            simulators = [stack.enter_context(closing(Simulator(side, case_timeout, eager))) for side in sides]
            if absent := absent_targets(marker, keyword):  # a kernel's file may ask for its GPU as it is loaded
                client.restart()
                pairing = Pairing(*(simulator.client(absent[0]).declarations() for simulator in simulators))
            else:
                pairing = Pairing(*client.declarations())
            listing = list_selected(arguments, pairing.head)
            gone = []
            if pairing.dropped() and not allow_unchecked:
                gone = pairing.gone_cases(list_selected(arguments, pairing.of_either_side()).cases, listing.cases)
            rounds = Rounds(client, pairing, listing.devices, listing.timing, effect)
            result = rounds.run(seconds, listing.uncompared)
        if result.is_complete:
            result = _with_simulated_checks(result, simulators, pairing, listing)
        if gone:
            result = result.failing_on(gone)
        if result.unchecked and not allow_unchecked:
            result = result.complaining(f"{result.unchecked}. Add --allow-unchecked if that is meant")
        if fail_inconclusive and (doubt := doubt_about(paired.verdict for paired in result.cases)):
            result = result.complaining(doubt)
        typer.echo(json.dumps(result.as_json(), indent=2) if as_json else as_text(paired_sheets(result)))
        if save:  # while a revision's files are there, for the lines that failures point at
            own = [f"--kernel-file={path}" for path in kernel_file or []]
            own += [f"--least-effect={least_effect}"] if least_effect != _LEAST_EFFECT else []
            result.save(save, ["quantbench", "ab", base, *([head] if head else []), *own, *options])
    raise typer.Exit(int(result.has_failed))


def _with_simulated_checks(
    result: "PairedResult", simulators: Sequence["Simulator"], pairing: "Pairing", listing: "Listing"
) -> "PairedResult":
    from quantbench.runner.ab.compiling import compare_compiled
    from quantbench.runner.ab.simulating import simulated_pairs

    try:
        for pair in simulated_pairs(simulators, pairing, listing.simulated, result.rule.least_effect):
            result = replace(result, simulated=[*result.simulated, pair])
        result = replace(result, compiler_changes=compare_compiled(simulators, pairing, listing.cases))
    except KeyboardInterrupt:  # what was found is still to be saved
        result = replace(result, is_complete=False).complaining("it was interrupted while simulating or compiling")
    targets = dict.fromkeys(case.target for case in listing.simulated)
    return replace(result, gone=[*result.gone, *pairing.gone(targets)]).complaining(*simulators[-1].complaints)
