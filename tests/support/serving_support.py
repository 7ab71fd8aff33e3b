"""Calling plan, latency and report in this process."""

import json

from typer.testing import CliRunner

from quantbench.cli import app

# Made-up serving arms.
ROWS = [
    {"label": "fp8", "engine": "sglang", "e2e_p50_ms": 1000, "tpot_mean_ms": 7.5, "output_tok_per_s": 128},
    {"label": "bf16", "engine": "vllm", "e2e_p50_ms": 1500, "tpot_mean_ms": 11.25, "output_tok_per_s": 85},
]


def invoke(*arguments, **variables):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"OPENAI_API_KEY": None} | variables)


def printed(*arguments, code=0):
    """Stdout, with wrapped lines joined."""
    result = invoke(*arguments)
    assert result.exit_code == code, (result.output, result.exception)
    return result.stdout.replace("\n  ", " ")


def parsed(*arguments, code=0):
    return json.loads(printed(*arguments, "--json", code=code))


def column(name, *arguments):
    return {row["label"]: row[name] for row in parsed("report", *arguments)["rows"]}


def refusal(*arguments, **variables):
    result = invoke(*arguments, **variables)
    assert result.exit_code == 2, (result.output, result.exception)
    assert not result.stdout
    (line,) = result.stderr.splitlines()
    assert line.startswith("ERROR: ")
    return line
