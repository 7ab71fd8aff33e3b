"""`quantbench plan`: what each format leaves for the KV cache."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option


def plan(
    config: Annotated[str | None, Option(help="A config.json, checkpoint, GGUF, hub id or built-in name.")] = None,
    params: Annotated[str | None, Option(help="Parameters, such as 8B or 8.03e9. Overrides --config's count.")] = None,
    layers: Annotated[int | None, Option(help="Attention layers, without --config.")] = None,
    kv_heads: Annotated[int | None, Option(help="KV heads, without --config.")] = None,
    head_dim: Annotated[int | None, Option(help="The width of one head, without --config.")] = None,
    vram: Annotated[float, Option(help="GiB a card.")] = 24,
    util: Annotated[float, Option(help="The share of a card that the engine may use.")] = 0.92,
    tp: Annotated[int, Option(help="Cards, in tensor parallel.")] = 1,
    overhead_gib: Annotated[float, Option(help="GiB a card for activations, graphs and the runtime.")] = 0,
    context_len: Annotated[int, Option(help="Tokens in one request.")] = 8192,
    weights: Annotated[list[str] | None, Option(help="Weight formats, such as bf16,int8,int4:g32,stored.")] = None,
    kv: Annotated[list[str] | None, Option(help="KV formats: bf16, fp16, fp8, nvfp4, q8_0, q4_0.")] = None,
    engine: Annotated[str | None, Option(help="Size the cache as vllm, sglang or llamacpp does.")] = None,
    target: Annotated[
        str | None, Option(help="The card's family, such as sm120: show only what the engine starts there.")
    ] = None,
    batch_tokens: Annotated[
        int | None, Option(help="vLLM's max_num_batched_tokens, or llama.cpp's n_ubatch. [default: the engine's]")
    ] = None,
    engine_log: Annotated[Path | None, Option(help="A vLLM, SGLang or llama.cpp log to compare with.")] = None,
    save: Annotated[Path | None, Option(help="Write the JSON to this file, for `quantbench report`.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON only.")] = False,
) -> None:
    """Work out how many tokens of KV cache fit beside the weights, in each format. Arithmetic; needs no GPU."""
    from quantbench.files.saving import require_writable_file, write_atomically
    from quantbench.models.capacity.engine_log import read_engine_log
    from quantbench.models.capacity.footprint import describe_model
    from quantbench.models.capacity.plan import Deployment, make_plan
    from quantbench.models.capacity.starting import target_named
    from quantbench.models.capacity.targeted import with_starts
    from quantbench.models.latency.engines import engine_name
    from quantbench.models.options import listed
    from quantbench.report.plan_table import plan_sheets
    from quantbench.report.rendering import as_text

    deployment = Deployment(vram, util, tp, overhead_gib, context_len, engine and engine_name(engine), batch_tokens)
    model = describe_model(config, params, layers, kv_heads, head_dim, tp)
    logged = read_engine_log(engine_log) if engine_log else None
    family = None if target is None else target_named(target)
    result = make_plan(model, deployment, listed("--weights", weights or []), listed("--kv", kv or []), logged, family)
    if family:
        result = with_starts(result, model, config, keeps_all=bool(weights or kv))
    stored = json.dumps(result.as_stored(), indent=2)
    if save:
        require_writable_file(save, [engine_log, Path(config) if config else None])
        write_atomically(save, stored + "\n")
    typer.echo(stored if as_json else as_text(plan_sheets(result)))
