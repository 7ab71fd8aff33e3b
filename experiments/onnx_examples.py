"""Export the models of the manual's ONNX tables, with test vectors whose probabilities come from PyTorch.

python experiments/onnx_examples.py FOLDER
"""

import json
import sys
from itertools import product
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from quantbench.models.onnx.examples import DISTILBERT, export_distilbert, export_whisper

# Model-written. Half of the sentences praise and blame at once, which keeps the classifier near its boundary.
SUBJECTS = ("The film", "Her second novel", "This sequel", "The final act")
PRAISE = ("warm", "clever", "well made", "often funny")
BLAME = ("slow", "familiar", "too long", "a little thin")


def sentences() -> list[str]:
    pairs = list(product(PRAISE, BLAME))
    mixed = [f"{SUBJECTS[i % 4]} is {good}, if {bad}." for i, (good, bad) in enumerate(pairs)]
    mixed += [f"{SUBJECTS[i // 4]} is {bad} and {good}." for i, (good, bad) in enumerate(pairs)]
    return mixed + [f"{subject} is {word}." for subject, word in product(SUBJECTS, PRAISE + BLAME)]


def vectors() -> str:
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    cases = []
    for text in sentences():
        inputs = {name: [tokenizer(text)[name]] for name in ("input_ids", "attention_mask")}
        with torch.no_grad():
            logits = model(**{name: torch.tensor(value) for name, value in inputs.items()}).logits
        probabilities = [round(value, 6) for value in logits.softmax(-1)[0].tolist()]
        cases.append(json.dumps({"name": text, "inputs": inputs, "probabilities": probabilities}))
    source = f"Model-written sentences. Probabilities from {DISTILBERT} (Apache-2.0) in PyTorch, float32."
    return f'{{"quantbench_format": 1, "source": "{source}", "cases": [\n' + ",\n".join(cases) + "\n]}\n"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    export_distilbert(folder)
    export_whisper(folder / "whisper-tiny")
    (folder / "distilbert-sst2.json").write_text(vectors())
