"""Models from the hub, through the real huggingface_hub and a fake hub."""

import json
import time

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from quantbench import InputError, open_checkpoint
from quantbench.models.language.loading import explaining_failure
from support.fake_hub import fake_hub

NAME = "org/model"
SHARDS = {f"model-0000{number}-of-00002.safetensors": f"layer{number}.weight" for number in (1, 2)}
WEIGHT = torch.arange(32.0).view(4, 8)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    long_header = {"note": "x" * 200_000}
    files = {shard: save({tensor: WEIGHT}, long_header if "2" in tensor else None) for shard, tensor in SHARDS.items()}
    index = {"weight_map": {tensor: shard for shard, tensor in SHARDS.items()}}
    files |= {"config.json": b"{}", "model.safetensors.index.json": json.dumps(index).encode()}
    with fake_hub(files) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        yield server


def first_weight():
    return open_checkpoint(NAME).store.load("layer1.weight")


@pytest.mark.parametrize("has_config", [True, False])
def test_what_was_downloaded_opens_offline_without_the_shards_that_were_never_needed(hub, monkeypatch, has_config):
    if not has_config:
        del hub.files["config.json"]
    assert torch.equal(first_weight(), WEIGHT)
    downloaded = [path for method, path, has_range in hub.requests if method == "GET" and not has_range]
    assert not any("00002-of" in path for path in downloaded)

    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(first_weight(), WEIGHT)
    store = open_checkpoint(NAME).store
    assert store.tensors["layer2.weight"].shape == (4, 8)
    with pytest.raises(InputError, match=r"00002-of-00002\.safetensors of org/model .* HF_HUB_OFFLINE is set"):
        store.load("layer2.weight")
    with pytest.raises(InputError, match="the cache lacks it"):
        open_checkpoint("org/other")
    assert not hub.requests


def test_a_damaged_header_in_the_cache_is_fetched_again(hub, tmp_path):
    open_checkpoint(NAME)
    for path, damage in zip((tmp_path / "assets").rglob("*.json"), ['{"cut', '{"a": 1}'], strict=True):
        path.write_text(damage)
    assert list(open_checkpoint(NAME).store.tensors) == list(SHARDS.values())


@pytest.mark.parametrize("status", [429, 503])
def test_requests_are_retried_when_the_hub_is_busy(hub, status):
    def refuse_the_first(request):
        method, path, has_range = request
        # Once a file's HEAD has been answered, huggingface_hub retries its GET after a 429 only.
        is_spared = status == 503 and method == "GET" and "/resolve/" in path and not has_range
        return (status, {}) if hub.requests.count(request) == 1 and not is_spared else None

    hub.refusal = refuse_the_first
    assert torch.equal(first_weight(), WEIGHT)


def test_a_hub_that_stays_busy_is_named(hub):
    hub.refusal = lambda request: (503, {}) if request[0] == "HEAD" else None
    with pytest.raises(InputError, match=r"503 Service Unavailable.*try again later"):
        first_weight()


def test_a_refusal_keeps_the_hubs_reason_on_one_line(hub):
    from transformers import AutoConfig

    reason = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Accept the licence first."}
    hub.refusal = lambda request: (403, reason) if "/resolve/" in request[1] else None
    expected = r"^[^\n]*403 Client Error\. Cannot access gated repo[^\n]*Accept the licence first[^\n]*HF_TOKEN[^\n]*$"
    with pytest.raises(InputError, match=expected):
        first_weight()
    with pytest.raises(InputError, match=expected), explaining_failure(NAME):
        AutoConfig.from_pretrained(NAME)
