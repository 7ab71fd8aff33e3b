"""For `quantbench choose`: a tiny model that has learnt something, and its texts. Name it in `pytest_plugins`."""

import pytest
import torch

from support.language_samples import PROSE, byte_tokenizer, save_tiny
from support.samples import TINY_LLAMA, write_json
from support.trained_model import trained_model


@pytest.fixture(scope="session")
def trained():
    return trained_model()


@pytest.fixture(scope="session")
def folder(trained, tmp_path_factory):
    home = tmp_path_factory.mktemp("choose")
    (home / "unseen.txt").write_text(PROSE[:1500].encode("ascii", "ignore").decode()[:1024])
    (home / "seen.txt").write_text(PROSE[2000:3000])
    return save_tiny(home / "tiny", trained)


@pytest.fixture(scope="session")
def texts(folder):
    return f"--text={folder.parent / 'unseen.txt'}", f"--calibration={folder.parent / 'seen.txt'}", "--tokens=1024"


@pytest.fixture(scope="session")
def windows(folder):
    return torch.tensor(byte_tokenizer()((folder.parent / "unseen.txt").read_text()).input_ids).view(16, 64)


@pytest.fixture
def saved_work(tmp_path, monkeypatch):
    """No test takes a result from another."""
    monkeypatch.setattr("quantbench.models.choose.saved_work.cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def tiny_config(tmp_path):
    return write_json(tmp_path / "tiny.json", TINY_LLAMA)
