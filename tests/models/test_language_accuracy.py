"""Texts, metrics and layer sensitivity, which both language-model paths share."""

import json
import math

import pytest
import torch
from torch import nn

from quantbench import InputError
from quantbench.models.language import texts, tokenizing
from quantbench.models.language.layers import linear_layers, matches, with_layers
from quantbench.models.language.metrics import Perplexity
from quantbench.models.language.sensitivity import estimate_damage, layers_to_spare
from quantbench.models.language.settings import parse_budget
from quantbench.models.language.study import Sizes, open_study
from support.language_samples import PROSE, SMALL, byte_tokenizer, random_batches, short_texts, tiny_model

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    files, sizes = short_texts(tmp_path_factory.mktemp("texts")), Sizes(900, 4, 32)
    return open_study(tiny_model(), files["inputs"], files["calibration"], byte_tokenizer(), sizes, CPU)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", "\ufeffOne\u2028é.\r\n\r\nTwo.\r\n"),
        ("lines.JSONL", '\ufeff{"text": "One\u2028é."}\r\n\r\n{"id": 1, "Text": "Two."}\r\n{"text": ""}'),
        ("strings.ndjson", '"One\\u2028é."\n"Two."\n'),
        ("no_suffix", '{"text": "One\\u2028é."}\n{"text": "Two."}\n'),
    ],
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert texts.read_text(tmp_path / name) == "One\u2028é.\n\nTwo."


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", "wide".encode("utf-16"), "not UTF-8"),
        ("a.txt", "wide".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b"x" * (texts.MAX_BYTES + 1), "16 MiB"),
        ("a.jsonl", b'\n{"text": "a"}\n\n{"text": ', "line 4, is not JSON"),
        ("a.jsonl", b'{"prompt": "a"}', "line 1, has no text"),
        ("a.jsonl", b'{"text": 3}', "line 1, has no text"),
    ],
    ids=range(7),
)
def test_a_bad_text_is_refused(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=complaint):
        texts.read_text(tmp_path / name)


def test_the_bundled_texts_share_no_passage():
    seen, unseen = texts.read_texts(None, None)
    assert len(seen) > 256 * 512 * 4.3  # a GPU's calibration, at the characters that a token covers in it
    assert not any(unseen[start : start + 80] in seen for start in range(0, len(unseen) - 80, 80))


@pytest.mark.parametrize("seen", [PROSE[:3000], PROSE[500:1000], PROSE[:3000].replace(" ", "\n")], ids=range(3))
def test_text_that_was_calibrated_on_is_not_judged_on(tmp_path, seen):
    (tmp_path / "seen.txt").write_text(seen)
    (tmp_path / "unseen.jsonl").write_text(json.dumps({"text": PROSE[:3000]}))
    with pytest.raises(InputError, match="overlaps the calibration text"):
        texts.read_texts(tmp_path / "seen.txt", tmp_path / "unseen.jsonl")


@pytest.mark.parametrize("with_start", [False, True])
def test_windows_share_no_token_and_keep_the_start_token(with_start):
    tokens = texts.TokenizedText("".join(map(chr, range(33, 127))), byte_tokenizer(with_start), "calibration")
    first, second = tokens.take(3, 10), tokens.take(100, 10)
    windows = torch.cat([first, second])
    assert (windows[:, 0] == 256).tolist() == [with_start] * len(windows)
    assert len(first) == 3
    assert len(windows[:, with_start:].unique()) == windows[:, with_start:].numel() == 90
    with pytest.raises(InputError, match="too short"):
        tokens.take(1, 10)


def trained_tokenizer(kind):
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE(unk_token="?"))
    # The second has no words: a whole text is one, as in Llama 2.
    core.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "bytes" else pre_tokenizers.Metaspace(split=False)
    lines = [*PROSE[:4000].splitlines(), "a" * 64, "日本語"]
    core.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=400, special_tokens=["?"], show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    "middle", ["", "日本語" * 500, " " * 3001, "a" * 3001], ids=["prose", "bytes", "spaces", "word"]
)
def test_a_text_is_tokenized_in_pieces_to_the_same_tokens(monkeypatch, kind, middle):
    tokenizer, text, lengths = trained_tokenizer(kind), PROSE[:5000] + middle + PROSE[5000:12000], []
    expected, encode = tokenizer(text, add_special_tokens=False).input_ids, type(tokenizer).__call__

    def noting(self, piece, **options):
        lengths.append(len(piece))
        return encode(self, piece, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", noting)
    monkeypatch.setattr(tokenizing, "_PIECE", 501)
    monkeypatch.setattr(tokenizing, "_OVERLAP", 200)
    monkeypatch.setattr(tokenizing, "_AGREEING", 8)
    assert tokenizing.token_ids(text, tokenizer).tolist() == expected
    assert max(lengths) <= 701 + 2 * len(middle)


def test_the_standard_error_of_a_perplexity_is_taken_over_windows():
    """Each window's tokens are alike, so they are 8 samples and not 80."""
    chances = torch.linspace(0.2, 0.9, 8).repeat_interleave(10)
    found = torch.stack([chances, 1 - chances], dim=1).log()
    accuracy = Perplexity().accuracy([(torch.zeros(8, 11, dtype=torch.long), torch.zeros(80, 2), found)])
    changes = (0.5 / torch.linspace(0.2, 0.9, 8)).log()
    assert accuracy.loss_error == pytest.approx(float(changes.mean().exp() * changes.std() / 8**0.5), rel=1e-5)


def test_perplexity_is_that_of_transformers(study):
    windows = torch.cat(study.evaluation)
    expected = math.exp(study.model(windows, labels=windows).loss)
    accuracy = study.accuracy(study.model)
    assert accuracy.of_quantized["perplexity"] == pytest.approx(expected, rel=1e-5)
    assert (accuracy.loss, accuracy.samples) == (0, len(windows) * 63)


def test_metrics_of_two_known_distributions():
    p, q = torch.tensor([[0.8, 0.2], [0.8, 0.2]]), torch.tensor([[0.4, 0.6], [0.8, 0.2]])
    accuracy = Perplexity().accuracy([(torch.tensor([[1, 0, 0]]), p.log(), q.log())])
    divergence = (0.8 * math.log(2) + 0.2 * math.log(1 / 3)) / 2
    assert accuracy.of_quantized == pytest.approx({"perplexity": 0.32**-0.5, "kl": divergence, "top1_agreement": 0.5})
    assert accuracy.loss == pytest.approx(2**0.5 - 1)
    assert Perplexity().accuracy([(torch.tensor([[1, 0, 0]]), p.log(), q * math.nan)]).loss == math.inf


class Noisy(nn.Module):
    def __init__(self, layer, size):
        super().__init__()
        self.layer, self.size = layer, size

    def forward(self, x):
        y = nn.functional.linear(x, self.layer.weight, self.layer.bias)
        return y + self.size * torch.randn(y.shape, generator=torch.Generator().manual_seed(y.numel()))


def test_estimated_damage_is_the_measured_divergence(study):
    names = ["model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj", "lm_head"]
    noisy = {name: Noisy(study.model.get_submodule(name), 0.02) for name in names}
    damage = estimate_damage(study, noisy)
    for name in names:
        measured = study.accuracy(with_layers(study.model, {name: noisy[name]})).of_quantized["kl"]
        assert damage[name] == pytest.approx(measured, rel=0.3)


@pytest.mark.parametrize(("budget", "expected"), [(0.9, set()), (0.2, {"1"}), (0.02, {"1", "3"}), (1e-9, {*"130"})])
def test_only_as_many_layers_are_spared_as_the_budget_needs(budget, expected):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    for layer in model:
        nn.init.eye_(layer.weight)
    study = open_study(model, None, random_batches(4), None, Sizes(**SMALL), CPU)
    sizes = dict(zip("0123", [0.002, 0.5, 0.001, 0.1], strict=True))
    noisy = {name: Noisy(layer, sizes[name]) for name, layer in linear_layers(study.model).items()}
    damage = estimate_damage(study, noisy)
    assert damage == pytest.approx({name: size**2 for name, size in sizes.items()}, rel=0.3)

    def build(spared):
        return with_layers(study.model, {name: layer for name, layer in noisy.items() if name not in spared})

    assert layers_to_spare(study, [(name,) for name in "1302"], build, budget) == expected


def test_a_pattern_names_whole_parts_of_a_name():
    name = "model.layers.10.mlp.down_proj"
    assert all(matches(name, [pattern]) for pattern in (name, "down_proj", "layers.10", "*down*", "*.10.*", "mlp"))
    assert not any(matches(name, [pattern]) for pattern in ("layers.1", "proj", "*.0.*", ""))


@pytest.mark.parametrize("budget", ["5", "0", "-1%", "nan", "inf%", "", "five"])
def test_a_budget_that_would_pass_anything_or_nothing_is_refused(budget):
    assert parse_budget("5%") == parse_budget(0.05) == 0.05
    with pytest.raises(InputError, match="budget cannot be"):
        parse_budget(budget)
