"""`quantbench perplexity` against fakes, and its place in a report. The numbers here are made up."""

import csv
import io
import json
import math
import shlex

import pytest
import torch

from support.fake_server import as_json, capture, echoed, fake_server
from support.language_samples import PROSE, byte_tokenizer, save_tiny, tiny_model
from support.samples import GOLDEN, ROOT, write_json
from support.serving_support import invoke, parsed, printed, refusal

RUNS = ROOT / "fixtures" / "runs"


@pytest.fixture
def server():
    with fake_server() as running:
        yield running


def perplexity(server, *options):
    return "perplexity", "--base-url", server.url, "--tokens=64", *options


def error_of(*command):
    """Progress may come before it."""
    result = invoke(*command)
    assert (result.exit_code, result.stdout) == (2, ""), result.exception
    return result.stderr.splitlines()[-1]


def test_it_is_the_mean_loss_of_every_token_but_a_windows_first(server, tmp_path):
    (tmp_path / "text.txt").write_text("a" * 255 + "b" + "c" * 256 + "d")
    found = parsed(*perplexity(server, "--text", tmp_path / "text.txt", "--tokens=4096", "--label=int8"))
    assert [request["prompt"][-1] for request in server.requests if request.get("echo")][1:] == [ord("b"), ord("c")]
    assert found["perplexity"] == pytest.approx(math.exp((254 * 97 + 98 + 255 * 99) / 510 / 50))
    assert [found[name] for name in ("label", "tokens", "text", "engine")] == ["int8", 510, "text.txt", "vllm"]


@pytest.mark.slow
@pytest.mark.parametrize("with_start", [False, True])
def test_it_equals_the_float_row_of_choose_whoever_tokenizes(server, tmp_path, with_start):
    model, tokenizer = tiny_model(dtype=torch.float32, max_position_embeddings=512), byte_tokenizer(with_start)
    folder = save_tiny(tmp_path / "tiny", model)
    tokenizer.save_pretrained(folder)

    def answer(request):
        prompt = request["prompt"]
        if "add_special_tokens" in request:
            return as_json({"tokens": tokenizer(prompt, add_special_tokens=request["add_special_tokens"]).input_ids})
        logprobs = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
        return echoed(prompt, logprobs[range(len(prompt) - 1), prompt[1:]].tolist())

    server.answer = answer
    (tmp_path / "text.txt").write_text(PROSE[:3000])
    same = "--text", tmp_path / "text.txt", "--tokens=800"
    choice = parsed("choose", folder, *same, "--target=cpu", "--format=int8", "--no-mixed")
    expected = next(row["cost"]["perplexity"] for row in choice["rows"] if row["source"] == "float")
    for options in ((), ("--tokenizer", folder)):
        found = parsed(*perplexity(server, *same, *options))
        assert (found["inputs_sha256"], found["tokens"]) == (choice["inputs_sha256"], choice["tokens"])
        assert found["perplexity"] == pytest.approx(expected, rel=1e-5)

    server.answer = lambda request: answer(request) if request.get("echo") else as_json({"detail": "Not Found"}, 404)
    assert parsed(*perplexity(server, *same, "--model", folder))["inputs_sha256"] == choice["inputs_sha256"]
    assert "give the model's folder or hub id to --tokenizer" in refusal(*perplexity(server, "--model=served"))


@pytest.mark.parametrize(
    ("engine", "reply"),
    [
        ("llamacpp", lambda: capture("llamacpp_echo")),
        ("llamacpp", lambda: as_json({"error": {"message": "Only no echo is supported"}}, 500)),
        ("openai", lambda: as_json({"detail": "Unexpected fields: echo"}, 422)),
        ("openai", lambda: as_json({"choices": [{"logprobs": {"token_logprobs": [-0.5]}}]})),  # of the reply alone
        ("trtllm", lambda: as_json({"choices": [{"logprobs": None}]})),
    ],
)
def test_an_engine_without_log_probabilities_of_the_prompt_gets_one_line(engine, reply, tmp_path):
    with fake_server(engine) as server:
        server.answer = lambda request: reply()
        line = refusal(*perplexity(server, "--save", tmp_path / "out.json"))
    assert f"{engine} at {server.url} gives no log-probabilities of the prompt" in line
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (lambda prompt: echoed(prompt, [None] + [-1] * (len(prompt) - 2)), "left out log-probabilities"),
        (lambda prompt: echoed(prompt, [-1] * 5), "left out log-probabilities"),
        (lambda prompt: echoed(prompt, [7.5] * (len(prompt) - 1)), "above 0"),
        (lambda prompt: echoed(prompt, [-9999.0] * (len(prompt) - 1)), "not finite"),
        (lambda prompt: echoed(prompt, [math.nan] * (len(prompt) - 1)), "not finite"),
        (lambda prompt: echoed([1, *prompt], [-1] * len(prompt)), "added tokens"),
        (lambda prompt: as_json({"error": {"message": "maximum context is 32"}}, 400), "maximum context is 32"),
    ],
)
def test_a_reply_that_would_give_a_wrong_number_gives_none(server, reply, message):
    usual = server.answer
    server.answer = lambda asked: reply(asked["prompt"]) if asked.get("echo") and asked["prompt"][4:] else usual(asked)
    assert message in error_of(*perplexity(server))


def test_bad_input_gets_one_line(server, tmp_path):
    (tmp_path / "short.txt").write_text("a few words")
    assert "tokens cannot be 3" in refusal(*perplexity(server, "--tokens=3"))
    assert "too short" in refusal(*perplexity(server, "--text", tmp_path / "short.txt"))
    assert "cannot read" in refusal(*perplexity(server, "--text", tmp_path / "none.txt"))
    assert "no folder and no hub id" in refusal(*perplexity(server, "--tokenizer", tmp_path / "none"))
    server.answer = lambda request: as_json({"error": "no"}, 401)
    assert "put the server's API key" in refusal(*perplexity(server))


CHOICE = json.loads((RUNS / "choice2.json").read_text())
PREDICTED = {row["name"]: row["cost"]["perplexity"] for row in CHOICE["rows"]}


def measured(folder, label, value, spread=0.0, **more):
    fields = {
        "quantbench_format": 1,
        "kind": "perplexity",
        "label": label,
        "engine": "vllm",
        "model": "m",
        "server": {},
    }
    fields |= {"text": "t", "tokenizer": "its", "inputs_sha256": CHOICE["inputs_sha256"], "window_tokens": 256}
    losses = [math.log(value) - spread, math.log(value) + spread]
    return write_json(folder / f"{label}-ppl.json", fields | {"window_losses": losses} | more)


def by_label(*arguments):
    return {row["label"]: row for row in parsed("report", *arguments)["rows"]}


@pytest.fixture
def timed(tmp_path):
    return write_json(tmp_path / "rows.json", [{"label": "bf16", "e2e_p50_ms": 3}, {"label": "int4", "e2e_p50_ms": 2}])


def test_a_measurement_is_the_arms_accuracy_and_stands_beside_its_prediction(timed, tmp_path):
    files = timed, RUNS / "choice2.json", measured(tmp_path, "BF16", 40), measured(tmp_path, "int4", 56)
    row = by_label(*files)["int4"]
    assert (row["accuracy_metric"], row["speedup"], row["predicted_perplexity"]) == (
        "perplexity",
        1.5,
        PREDICTED["int4"],
    )
    assert (row["accuracy"], row["accuracy_relative_difference"]) == pytest.approx((56, 0.4))
    assert row["perplexity_gap"] == pytest.approx(56 / PREDICTED["int4"] - 1)
    text = printed("report", *files)
    assert "int4 int4 55.013 56 +1.79%" in " ".join(text.split())
    assert ("+40.00%" in text, "int4 is over 1% from its prediction" in text) == (True, True)
    assert [row["choice_row"] for row in csv.DictReader(io.StringIO(printed("report", *files, "--csv")))] == [
        "bf16",
        "int4",
    ]


def test_a_prediction_alone_is_marked_as_one_and_never_set_against_a_measurement(timed, tmp_path):
    assert "55.01 predicted" in printed("report", timed, RUNS / "choice2.json")
    row = by_label(timed, RUNS / "choice2.json")["int4"]
    assert row["accuracy_relative_difference"] == pytest.approx(PREDICTED["int4"] / PREDICTED["bf16"] - 1)
    row = by_label(timed, RUNS / "choice2.json", measured(tmp_path, "bf16", 40))["int4"]
    assert (row["accuracy_metric"], row["accuracy_difference"]) == ("predicted perplexity", None)


def test_scores_of_other_tokens_are_never_compared(timed, tmp_path):
    other = measured(tmp_path, "int4", PREDICTED["int4"], inputs_sha256="0123456789ab")
    files = timed, RUNS / "choice2.json", measured(tmp_path, "bf16", 40), other
    row = by_label(*files)["int4"]
    assert (row["prediction_has_other_inputs"], row["perplexity_gap"], row["accuracy_difference"]) == (True, None, None)
    text = printed("report", *files)
    assert all(words in text for words in ("other tokens", "another tokenizer", "other texts, windows or tokenizers"))
    assert "measured rise" not in text


def test_a_difference_that_the_windows_do_not_agree_on_is_marked(tmp_path):
    for spread, is_chance in ((0.001, False), (0.1, True)):
        files = measured(tmp_path, "bf16", 40), measured(tmp_path, "int8", 42, spread)
        assert by_label(*files)["int8"]["difference_within_interval"] == is_chance


def test_labels_are_tied_to_rows_by_name_by_bits_or_by_hand(tmp_path):
    labels = ["base", "W4A16", "w8a8", "mine"]
    files = RUNS / "choice2.json", *(measured(tmp_path, label, 50) for label in labels)
    assert [row["choice_row"] for row in by_label(*files).values()] == ["bf16", "int4", None, None]
    assert "mine names no row of the choice" in printed("report", *files)
    assert by_label(*files, "--choice-row=mine=int4")["mine"]["choice_row"] == "int4"
    assert "the choice has no row 'fp8'" in refusal("report", *files, "--choice-row=mine=fp8")
    assert "needs a choice" in refusal("report", *files[1:], "--choice-row=mine=int4")


@pytest.mark.parametrize(("label", "row"), [("int4", "int4+bf16"), ("mine", "int4+bf16"), ("fp8", "fp8")])
def test_a_server_of_a_mixed_export_is_not_taken_for_one_of_its_formats(tmp_path, label, row):
    """Another format's label is that of an earlier export into the same folder."""
    stored = json.loads((RUNS / "choice3.json").read_text())
    stored["rows"] += [stored["rows"][0] | {"name": name} for name in ("int4", "int4+bf16", "fp8")]
    stored["export"] |= {"row": "int4+bf16", "folder": "/models/m"}
    files = write_json(tmp_path / "choice.json", stored), measured(tmp_path, label, 50)
    assert by_label(*files)[label]["choice_row"] == row


def test_either_file_may_be_named_as_an_accuracy(timed, tmp_path):
    given = f"--accuracy=bf16={measured(tmp_path, 'any', 40)}", f"--accuracy=int4={RUNS / 'choice2.json'}#int4"
    assert [row["accuracy"] for row in by_label(timed, *given).values()] == pytest.approx([40, PREDICTED["int4"]])


def test_a_label_is_quoted_in_an_option_to_copy(tmp_path):
    rows = write_json(tmp_path / "rows.json", [{"label": "Jo's fp8", "e2e_p50_ms": 3}])
    line = refusal("report", rows, f"--accuracy=Jo's fp8={RUNS / 'choice2.json'}")
    assert shlex.split(line.partition("--accuracy")[2]) == [f"Jo's fp8={RUNS / 'choice2.json'}#VARIANT"]
    printed("plan", "--config", GOLDEN / "ct_int8_w8a8", "--save", tmp_path / "plan.json")
    (note,) = (note for note in parsed("report", rows, tmp_path / "plan.json")["notes"] if "--plan-row" in note)
    assert shlex.split(note.partition("--plan-row")[2]) == ["Jo's fp8=stored/bf16"]


def test_a_bad_file_of_a_perplexity_gets_one_line(tmp_path):
    assert "damaged perplexity" in refusal("report", measured(tmp_path, "a", 40, window_losses=[]))
    assert "damaged perplexity" in refusal("report", measured(tmp_path, "a", 40, window_losses=[1e9]))
    assert "upgrade" in refusal("report", measured(tmp_path, "a", 40, quantbench_format=2))
    assert "second perplexity of a" in refusal("report", measured(tmp_path, "A", 40), measured(tmp_path, "a", 40))
