"""Scoring a server, a window at a time."""

from pathlib import Path
from statistics import fmean

from quantbench.models.language.study import in_windows, inputs_digest
from quantbench.models.language.texts import TokenizedText, read_text, read_texts
from quantbench.models.latency.discovery import Server
from quantbench.models.perplexity.logprobs import token_losses
from quantbench.models.perplexity.result import ServedPerplexity
from quantbench.models.perplexity.tokenizers import find_tokenizer
from quantbench.progress import tracked
from quantbench.results.details import ServerInfo


def score_server(
    server: Server, label: str | None, text: Path | None, tokens: int, tokenizer_source: str | None, timeout: float
) -> ServedPerplexity:
    prose = read_text(text) if text else read_texts(None, None)[1]
    tokenizer, whose = find_tokenizer(server, tokenizer_source, timeout)
    windows = in_windows(TokenizedText(prose, tokenizer, "accuracy"), tokens)
    # One request at a time: under a scale for a whole batch, a window's score would depend on its neighbours.
    losses = [fmean(token_losses(server, window, timeout)) for window in tracked(windows.tolist(), "scoring windows")]
    return ServedPerplexity(
        label=server.endpoint.clean(label or server.model, is_name=True),
        engine=server.engine,
        model=server.model,
        server=ServerInfo(server.version, server.endpoint.port, server.settings),
        text=text.name if text else "the bundled prose",
        tokenizer=whose,
        inputs_sha256=inputs_digest(windows),
        window_tokens=windows.shape[1],
        window_losses=losses,
        warnings=server.warnings,
    )
