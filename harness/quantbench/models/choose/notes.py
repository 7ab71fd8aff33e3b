"""What a reader must know to trust the table."""

from collections import defaultdict
from collections.abc import Mapping

from quantbench.formats.schemes import ROTATED
from quantbench.models.capacity.starting import TargetEngine, start_notes
from quantbench.models.choose.kv_cache import ENGINES_OF_CACHE
from quantbench.models.choose.result import Choice, Row
from quantbench.models.language.study import WINDOW
from quantbench.phrases import counted, duration

NO_MIXED_ROW = "There is no mixed row: no format over the budget beats the best one within it, so no blend would."
SEVEN_BITS = "This CPU has no VNNI, where vLLM's sums of INT8 saturate. So int8 weights with int8 x keep to 7 bits."


def on_accuracy(choice: Choice, is_for_export: bool) -> list[str]:
    if not choice.tokens:
        return ["No accuracy was measured, since no weights were read. A float checkpoint as MODEL gives it."]
    sources = {row.source for row in choice.rows}
    how = "A format's x is quantized as the timed kernel takes it, or, with no time, as a native instruction would."
    if is_for_export:
        how = "A format is measured as its export has it: with x as the engine takes it, and with the export's scales."
    notes = [
        f"Accuracy is from our own reference, on {choice.tokens:,} tokens of held-out text, with 95% intervals. {how}"
    ]
    if choice.is_kv_in_costs:
        engine = choice.engine or ENGINES_OF_CACHE[choice.kv][0]
        notes.append(
            f"Every row has the {choice.kv} KV cache, rounded as {engine} stores it. A rise is over the "
            f"float model with a float cache. The cache may cost more in requests of over {WINDOW} tokens."
        )
    if "rounded" in sources:
        has_paro = any(row.name.startswith(ROTATED) for row in choice.rows)
        rotations = ", and ParoQuant's rotations are untrained" if has_paro else ""
        notes.append(
            f"A format's weights are rounded to nearest{rotations}. "
            "A calibrated checkpoint usually costs less: add one with --checkpoint."
        )
    if "gguf" in sources:
        notes.append("A GGUF row has the file's decoded weights. Its step is that of our kernels, not llama.cpp's.")
    for row in choice.rows:
        if row.source == "mixed":
            notes.append(
                f"{row.name} is {_shares(row)}. --json names its {counted(len(row.spared_layers), 'spared layer')}."
            )
        elif row.source == "checkpoint":
            taken = f"as {' and '.join(row.activations)}" if row.activations else "in float"
            notes.append(f"{row.name} is {_shares(row)}, as stored, with x {taken}, as it declares.")
        if row.cost is None and row.within_budget is False:
            notes.append(f"{row.name} has no perplexity, since its output is not finite.")
    return notes


def on_steps(
    choice: Choice, head_time: tuple[float, str] | None, is_routed: bool, untimed: Mapping[str, list[str]]
) -> list[str]:
    """`head_time` is in seconds, with its kernel's maker. `untimed` holds each row's sites that have no time."""
    head = "without lm_head, which has no time"
    if head_time:
        head = f"and lm_head in float ({duration(head_time[0])}, with a kernel by {head_time[1]})"
    notes = [f"A step is the linear layers, {head}. Attention and all else would add the same to every row."]
    if is_routed:
        notes.append("The experts' time is an estimate: it follows from M and top-k, if routing is even.")
    by_lack: dict[str, list[str]] = defaultdict(list)
    for row in choice.rows:
        if not row.step_seconds:
            sites = ", ".join(untimed.get(row.name, ())) or "some of its layers"
            if row.source == "checkpoint":
                sites += ", with x as it declares"
            elif untimed.get(row.name) == []:  # every site has a time, of a kernel that takes x in another way
                sites += ", with x as its export has it"
            by_lack[sites].append(row.name)
    for sites, names in by_lack.items():
        notes.append(f"There is no step for {', '.join(names)}: no right kernel has a time for {sites}.")
    return notes


def on_engine(choice: Choice, server: TargetEngine | None) -> list[str]:
    if server is None:
        return []
    own = (row for row in choice.rows if row.start and row.start.kernel and row.start.engine == server.engine.title)
    notes = []
    if kernels := ", ".join(f"{row.name} with {row.start.kernel}" for row in own if row.start):
        timed = " A step is of the kernel that was timed, and the engine's may be much slower or faster."
        runs = f"By its source, {server.engine.title} on {server.target} runs {kernels}."
        notes.append(runs + timed if choice.times_from else runs)
    return notes + [f"{note}." for note in (*start_notes((row.name, row.start) for row in choice.rows), *server.notes)]


def _shares(row: Row) -> str:
    return " and ".join(f"{share:.0%} {name}" for name, share in row.shares.items()) + " by linear weights"
