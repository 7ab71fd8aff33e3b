"""What differs between the servers. All of them stream from /v1/completions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Engine:
    port: int
    owner: str | None  # as its /v1/models says
    extensions: Mapping[str, Any]  # request fields beyond OpenAI's; a strict server refuses any that it does not know
    info_routes: tuple[str, ...]  # the first that answers has its version and settings
    gsm8k: str  # the command that measures its accuracy, with {port} and {model}


_LM_EVAL = (
    "lm_eval --tasks gsm8k --output_path lm-eval --model local-completions --model_args "
    "model={model},tokenizer_backend=none,tokenized_requests=False,base_url=http://127.0.0.1:{port}/v1/completions"
)
_FULL_LENGTH = {"ignore_eos": True}
# After random ids a model may go on with half a character, which llama.cpp answers with HTTP 500. This grammar
# allows any whole character.
_LLAMACPP = _FULL_LENGTH | {"cache_prompt": False, "grammar": "root ::= .*"}

ENGINES = {
    "vllm": Engine(8000, "vllm", _FULL_LENGTH, ("version",), "python tests/evals/gsm8k/gsm8k_eval.py --port {port}"),
    "sglang": Engine(
        30000,
        "sglang",
        _FULL_LENGTH,
        ("server_info", "get_server_info"),
        "python -m sglang.test.run_eval --port {port} --eval-name gsm8k",
    ),
    "trtllm": Engine(8000, "tensorrt_llm", _FULL_LENGTH, ("version",), "trtllm-eval --model {model} gsm8k"),
    "llamacpp": Engine(8080, "llamacpp", _LLAMACPP, ("props",), _LM_EVAL),
    "openai": Engine(8000, None, {}, (), _LM_EVAL),
}


def engine_name(spelling: str) -> str:
    """ "llama.cpp" and "TensorRT-LLM" as ENGINES has them."""
    name = "".join(filter(str.isalnum, spelling.lower()))
    return {"tensorrtllm": "trtllm"}.get(name, name)
