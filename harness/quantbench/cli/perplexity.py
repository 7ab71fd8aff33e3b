"""`quantbench perplexity`: what a running server's model costs in accuracy."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from quantbench.cli.language import Text
from quantbench.cli.latency import ApiKeyEnv, BaseUrl, EngineName, Label, ServedModel, Timeout
from quantbench.models.language import settings


def perplexity(
    engine: EngineName = None,
    base_url: BaseUrl = None,
    label: Label = None,
    model: ServedModel = None,
    text: Text = None,
    tokens: Annotated[int, Option(help="Tokens to score, as in `choose`.")] = settings.EVALUATION_TOKENS,
    tokenizer: Annotated[str | None, Option(help="A folder or hub id. [default: the server's own]")] = None,
    timeout: Timeout = 300,
    api_key_env: ApiKeyEnv = None,
    save: Annotated[Path | None, Option(help="Write the JSON to this file, for `quantbench report`.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON only.")] = False,
) -> None:
    """Measure a running server's perplexity, on the text and the windows that `choose` uses."""
    from quantbench.files.saving import require_writable_file, write_atomically
    from quantbench.models.latency.discovery import find_server
    from quantbench.models.options import require_within
    from quantbench.models.perplexity.logprobs import require_prompt_logprobs

    settings.require_sizes(tokens=tokens)
    require_within("the timeout", timeout, 0.001, 86_400)
    if save:
        require_writable_file(save, [text, Path(tokenizer) if tokenizer else None])
    server = find_server(engine, base_url, model, api_key_env, timeout)
    require_prompt_logprobs(server, timeout)

    from quantbench.models.perplexity.scoring import score_server  # which needs torch
    from quantbench.report.latency_table import perplexity_sheet
    from quantbench.report.rendering import as_text

    result = score_server(server, label, text, tokens, tokenizer, timeout)
    stored = json.dumps(result.as_stored(), indent=2)
    typer.echo(stored if as_json else as_text([perplexity_sheet(result)]))
    if save:
        write_atomically(save, stored + "\n")
