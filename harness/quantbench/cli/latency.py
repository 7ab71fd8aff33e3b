"""`quantbench latency`: how fast a running server streams."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from quantbench.errors import InputError

if TYPE_CHECKING:
    from quantbench.models.latency.search import Sweep
    from quantbench.models.latency.workload import Workload

EngineName = Annotated[
    str | None, Option(help="vllm, sglang, trtllm, llamacpp or openai. [default: what the server says]")
]
BaseUrl = Annotated[str | None, Option(help="[default: the engine's usual port on 127.0.0.1]")]
Label = Annotated[str | None, Option(help="This arm's name in reports. [default: the model's]")]
ServedModel = Annotated[str | None, Option(help="[default: the one that the server lists]")]
Timeout = Annotated[float, Option(help="Seconds for one request.")]
ApiKeyEnv = Annotated[
    str | None, Option(help="The environment variable that holds the API key. [default: OPENAI_API_KEY]")
]

_REQUESTS_AT_ONCE = 100


def latency(
    engine: EngineName = None,
    base_url: BaseUrl = None,
    label: Label = None,
    model: ServedModel = None,
    input_len: Annotated[int, Option(help="Tokens in a prompt.")] = 1024,
    output_len: Annotated[int, Option(help="Tokens to ask for.")] = 128,
    warmup: Annotated[int, Option(help="Untimed requests of each concurrent client.")] = 3,
    iters: Annotated[
        int | None,
        Option(
            "--iters",
            "--num-prompts",
            help="Timed requests of each client, or at each rate. [default: 10; at a rate, 30 seconds' worth]",
        ),
    ] = None,
    timeout: Timeout = 300,
    concurrency: Annotated[list[str] | None, Option(help="Clients at once, such as 1,4,16. [default: 1]")] = None,
    request_rate: Annotated[
        list[str] | None,
        Option(help="Requests a second at Poisson times, such as 2,4,8. With limits, one rate starts a search."),
    ] = None,
    seed: Annotated[int, Option(help="Of those times.")] = 0,
    max_ttft: Annotated[
        float | None, Option(metavar="MS", help="Find the highest concurrency or rate whose TTFT is within this.")
    ] = None,
    max_tpot: Annotated[float | None, Option(metavar="MS", help="The same for TPOT. Both may be given.")] = None,
    percentile: Annotated[int, Option(help="Of the requests that those limits hold for: 50, 90 or 99.")] = 90,
    max_concurrency: Annotated[
        int | None, Option(help="Where the search for a concurrency stops. [default: 1024]")
    ] = None,
    max_request_rate: Annotated[float | None, Option(help="Where the search for a rate stops. [default: 1024]")] = None,
    vocab_size: Annotated[int | None, Option(help="For a vocabulary under 20,000 that is not reported.")] = None,
    api_key_env: ApiKeyEnv = None,
    save: Annotated[Path | None, Option(help="Write the run to this file, for `quantbench report`.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON only.")] = False,
) -> None:
    """Measure a running server's streaming latency. Exits 1 if some requests failed, and 2 if all did."""
    from quantbench.files.saving import require_writable_file
    from quantbench.models.latency.arrivals import MAX_RATE, parse_rates
    from quantbench.models.latency.discovery import find_server
    from quantbench.models.latency.load_generator import measure_latency, measure_rate
    from quantbench.models.latency.search import Sweep, checked_limits, highest_within
    from quantbench.models.latency.workload import MAX_CONCURRENCY, Workload, parse_concurrencies
    from quantbench.models.options import require_within
    from quantbench.report.latency_table import latency_sheets
    from quantbench.report.rendering import as_text
    from quantbench.results.run import Run
    from quantbench.results.saved_run import run_as_json, save_run

    levels, rates = parse_concurrencies("--concurrency", concurrency or []), parse_rates(request_rate or [])
    if rates and (concurrency or max_concurrency is not None):
        raise InputError("--request-rate waits for no reply, and so has no concurrency: drop one of the two")
    is_search = not concurrency and len(rates) < 2
    if math.inf in rates:  # every request at once is one round of as many clients
        if len(rates) > 1:
            raise InputError("--request-rate inf cannot stand beside other rates: measure it in a run of its own")
        levels, rates, iters, is_search = (_REQUESTS_AT_ONCE if iters is None else iters,), (), 1, False
        require_within("with --request-rate inf, --iters", levels[0], 1, MAX_CONCURRENCY)
    rounds = Workload.iters if iters is None else iters
    workload = Workload(input_len, output_len, warmup, rounds, timeout, levels, vocab_size)
    limits = checked_limits(max_ttft, max_tpot, percentile)
    most_clients = MAX_CONCURRENCY if max_concurrency is None else max_concurrency
    require_within("--max-concurrency", most_clients, 1, MAX_CONCURRENCY)
    require_within("--seed", seed, 0, 2**32)
    if max_request_rate is not None:
        if not (limits and rates and is_search):
            raise InputError("--max-request-rate ends a search: add one --request-rate, and --max-ttft or --max-tpot")
        require_within("--max-request-rate", max_request_rate, rates[0], MAX_RATE)
    if save:
        require_writable_file(save)
    server = find_server(engine, base_url, model, api_key_env, timeout)
    measure: Any = partial(measure_rate, requests=iters, seed=seed) if rates else measure_latency
    sweep: Sweep[Any] = Sweep(partial(measure, server, workload, label=label), limits)
    is_complete = False
    try:
        if not (limits and is_search):
            for level in rates or levels:
                sweep.is_within(level)
        elif rates:
            sweep.search_rates(rates[0], max_request_rate or MAX_RATE)
        else:
            _search_concurrency(sweep, workload, most_clients)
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


def _search_concurrency(sweep: "Sweep[int]", workload: "Workload", most_clients: int) -> None:
    from quantbench.models.latency.workload import MAX_PROMPT_TOKENS

    ceiling = min(most_clients, MAX_PROMPT_TOKENS // (max(workload.warmup, workload.iters) * workload.input_len))
    sweep.search(ceiling)
    if ceiling < most_clients and sweep.outcomes.get(ceiling):
        sweep.results[-1].warnings.append(
            f"the search stopped at this client's limit of {MAX_PROMPT_TOKENS:,} prompt tokens at one "
            "concurrency: lower --iters or --input-len to go higher"
        )
