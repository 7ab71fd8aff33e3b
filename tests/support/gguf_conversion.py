"""llama.cpp's programs, and SmolLM2 as GGUF files. conda-forge's llama.cpp comes without its converter."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
from safetensors.torch import load_file

from support.samples import ROOT


def program(name):
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], str(ROOT / ".venv" / "llama" / "bin")]))
    return found or pytest.skip(f"{name} is missing: run .ci/install-llama")


def smollm2_folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]))


def smollm2_ggufs(folder, *types):
    """Type -> file, for F16 and for each of `types`, such as "Q4_0", as llama.cpp's own quantizer makes it."""
    files = {label: folder / f"smollm2-{label}.gguf" for label in ("F16", *types)}
    write_gguf(smollm2_folder(), files["F16"])
    for label in types:
        llama_quantize(files["F16"], files[label], label)
    return files


def llama_quantize(source, path, label, *options):
    subprocess.run([program("llama-quantize"), *options, source, path, label, "1"], check=True, capture_output=True)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(folder, path):
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _add_tokenizer(writer, json.loads((folder / "tokenizer.json").read_text(encoding="utf-8")), config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if rotated_heads := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # ggml rotates adjacent pairs, and transformers the two halves of a head.
            tensor = tensor.unflatten(0, (rotated_heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        stored = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.contiguous().numpy())
    finish(writer)


def _add_tokenizer(writer, tokenizer, config):
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
