"""`quantbench latency`: how fast a running server streams."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from quantbench.errors import InputError


def latency(
    engine: Annotated[
        str | None, Option(help="vllm, sglang, trtllm, llamacpp or openai. [default: what the server says]")
    ] = None,
    base_url: Annotated[str | None, Option(help="[default: the engine's usual port on 127.0.0.1]")] = None,
    label: Annotated[str | None, Option(help="This arm's name in reports. [default: the model's]")] = None,
    model: Annotated[str | None, Option(help="[default: the one that the server lists]")] = None,
    input_len: Annotated[int, Option(help="Tokens in a prompt.")] = 1024,
    output_len: Annotated[int, Option(help="Tokens to ask for.")] = 128,
    warmup: Annotated[int, Option(help="Untimed requests of each concurrent client.")] = 3,
    iters: Annotated[int, Option(help="Timed requests of each concurrent client.")] = 10,
    timeout: Annotated[float, Option(help="Seconds for one request.")] = 300,
    concurrency: Annotated[list[str] | None, Option(help="Clients at once, such as 1,4,16. [default: 1]")] = None,
    max_ttft: Annotated[
        float | None, Option(metavar="MS", help="Find the highest concurrency whose TTFT is within this.")
    ] = None,
    max_tpot: Annotated[float | None, Option(metavar="MS", help="The same for TPOT. Both may be given.")] = None,
    percentile: Annotated[int, Option(help="Of the requests that those limits hold for: 50, 90 or 99.")] = 90,
    max_concurrency: Annotated[int, Option(help="Where that search stops, without --concurrency.")] = 1024,
    vocab_size: Annotated[int | None, Option(help="For a vocabulary under 20,000 that is not reported.")] = None,
    api_key_env: Annotated[
        str | None, Option(help="The environment variable that holds the API key. [default: OPENAI_API_KEY]")
    ] = None,
    save: Annotated[Path | None, Option(help="Write the run to this file, for `quantbench report`.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON only.")] = False,
) -> None:
    """Measure a running server's streaming latency. Exits 1 if some requests failed, and 2 if all did."""
    from quantbench.files.saving import require_writable_file
    from quantbench.models.latency.discovery import find_server
    from quantbench.models.latency.load_generator import measure_latency
    from quantbench.models.latency.search import Sweep, checked_limits, highest_within
    from quantbench.models.latency.workload import MAX_CONCURRENCY, MAX_PROMPT_TOKENS, Workload, parse_concurrencies
    from quantbench.models.options import require_within
    from quantbench.report.latency_table import latency_sheets
    from quantbench.report.rendering import as_text
    from quantbench.results.run import Run
    from quantbench.results.saved_run import run_as_json, save_run

    levels = parse_concurrencies("--concurrency", concurrency or [])
    workload = Workload(input_len, output_len, warmup, iters, timeout, levels, vocab_size)
    limits = checked_limits(max_ttft, max_tpot, percentile)
    require_within("--max-concurrency", max_concurrency, 1, MAX_CONCURRENCY)
    if save:
        require_writable_file(save)
    server = find_server(engine, base_url, model, api_key_env, timeout)
    sweep = Sweep(partial(measure_latency, server, workload, label=label), limits)
    is_complete = False
    try:
        if limits and not concurrency:
            ceiling = min(max_concurrency, MAX_PROMPT_TOKENS // (max(warmup, iters) * input_len))
            sweep.search(ceiling)
            if ceiling < max_concurrency and sweep.outcomes.get(ceiling):
                sweep.results[-1].warnings.append(
                    f"the search stopped at this client's limit of {MAX_PROMPT_TOKENS:,} prompt tokens at one "
                    "concurrency: lower --iters or --input-len to go higher"
                )
        else:
            for level in levels:
                sweep.is_within(level)
        is_complete = True
    except InputError as error:
        if not sweep.records:
            raise
        typer.echo(f"ERROR: {error}", err=True)
    finally:  # what was measured outlives a server that dies at a higher concurrency, Ctrl-C and SIGTERM
        if sweep.records:
            run = Run.of(sweep.records, complete=is_complete)
            typer.echo(run_as_json(run) if as_json else as_text(latency_sheets(sweep.records)))
            if save:
                save_run(save, run)
    has_failed = not is_complete or any(result.failed for result in sweep.results)
    raise typer.Exit(int(has_failed or (limits is not None and not highest_within(sweep.outcomes)[0])))
