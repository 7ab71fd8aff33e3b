"""`quantbench latency`: how fast a running server streams."""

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
    vocab_size: Annotated[int | None, Option(help="For a vocabulary under 20,000 that is not reported.")] = None,
    api_key_env: Annotated[
        str | None, Option(help="The environment variable that holds the API key. [default: OPENAI_API_KEY]")
    ] = None,
    save: Annotated[Path | None, Option(help="Write the run to this file, for `quantbench report`.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON only.")] = False,
) -> None:
    """Measure a running server's streaming latency. Exits 1 if some requests failed, and 2 if all did."""
    from quantbench.records.files import run_as_json, write_run
    from quantbench.records.run import Run
    from quantbench.report.latency_table import latency_sheets
    from quantbench.report.rendering import as_text
    from quantbench.saving import require_writable_file
    from quantbench.serving.discovery import find_server
    from quantbench.serving.latency import measure_latency
    from quantbench.serving.workload import Workload, parse_concurrencies

    levels = parse_concurrencies("--concurrency", concurrency or [])
    workload = Workload(input_len, output_len, warmup, iters, timeout, levels, vocab_size)
    if save:
        require_writable_file(save)
    server = find_server(engine, base_url, model, api_key_env, timeout)
    records = []
    try:
        for level in levels:
            records.append(measure_latency(server, workload, level, label))
    except InputError as error:
        if not records:
            raise
        typer.echo(f"ERROR: {error}", err=True)
    finally:  # what was measured outlives a server that dies at a higher concurrency, Ctrl-C and SIGTERM
        if records:
            run = Run.of(records, complete=len(records) == len(levels))
            typer.echo(run_as_json(run) if as_json else as_text(latency_sheets(records)))
            if save:
                write_run(save, run)
    raise typer.Exit(int(len(records) < len(levels) or any(record.details["failed"] for record in records)))
