"""A tiny model that has learnt something. A random one predicts nothing, so rounding would not raise its perplexity."""

import torch
from safetensors.torch import load_file, save_file

from support.language_samples import PROSE, byte_tokenizer, tiny_model
from support.samples import ROOT

_WEIGHTS = ROOT / "fixtures" / "trained" / "tiny_llama.safetensors"


def trained_model():
    """Its weights are in bfloat16. Its rotary table, which is never saved, is in float32."""
    model, weights = _untrained(), load_file(_WEIGHTS)
    for name, weight in model.named_parameters():
        weight.data = weights[name].clone()
    return model


def _untrained():
    return tiny_model(dtype=torch.float32, num_hidden_layers=3)


def _train_and_save():
    model = _untrained().train()
    ids = torch.tensor(byte_tokenizer()(PROSE[3000:], verbose=False).input_ids)
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    for _ in range(80):
        batch = ids[torch.randint(len(ids) - 64, (8, 1)) + torch.arange(64)]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    save_file({name: weight.data.bfloat16() for name, weight in model.named_parameters()}, _WEIGHTS)


if __name__ == "__main__":
    _train_and_save()
