"""Tying accuracies and a plan's rows to the labels of arms. What cannot be tied is named in `notes`."""

import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from quantbench.errors import InputError
from quantbench.models.capacity.footprint import STORED
from quantbench.models.capacity.plan import Plan, PlanRow
from quantbench.models.compare.arm import MODEL, SERVING, Arm
from quantbench.models.compare.inputs import ReportFiles, read_inputs
from quantbench.models.compare.labels import find_label, labelled_values
from quantbench.models.compare.scores import (
    Score,
    bare_scores,
    evaluation_score,
    is_bare,
    predicted_score,
    served_score,
    typed_score,
)

_FORMAT_WORD = re.compile(
    r"(?<![a-z0-9])(?:kv)?(bf16|fp?16|fp8|int[48]|(?:mx|nv)fp4|q[48]_0|awq|gptq)(?:kv)?(?![a-z0-9])"
)
_SAME = {"f16": "fp16", "awq": "int4", "gptq": "int4"}
_SIXTEEN_BITS = ("bf16", "fp16")


def tie_scores(inputs: ReportFiles, given: Sequence[str], task: str | None, notes: list[str]) -> dict[str, Score]:
    """For the serving arms: --accuracy, else the evaluation, the perplexity or the whole model of that label."""
    served = [arm for arm in inputs.arms if arm.kind == SERVING]
    labels = dict.fromkeys(arm.label for arm in served)
    explicit = labelled_values("--accuracy", given, labels or dict.fromkeys(arm.label for arm in inputs.arms), notes)
    bare = {label: value for label, value in explicit.items() if is_bare(value)}
    scores = {label: _score_of(label, value, task) for label, value in explicit.items() if label not in bare}

    named = {Path(value).expanduser() for value in explicit.values()}
    for path, content in inputs.evaluations.items():
        model = str(content.get("model_name") or "")
        owners = {arm.label for arm in served if model and arm.model in (model, Path(model).name)}
        label = find_label(path.stem, labels) or find_label(model, labels) or (len(owners) == 1 and owners.pop())
        if label and label not in scores | bare:
            scores[label] = evaluation_score(content, path.name, task)
        elif path not in named:
            reason = f"{label} has an accuracy already" if label else "it names no single arm"
            notes.append(f"{path.name} is not used, since {reason}: tie it to one with --accuracy LABEL=FILE")

    for label, measured in inputs.perplexities.items():
        if label in scores | bare:
            notes.append(f"{label} also has a measured perplexity, of {measured.perplexity:.5g}")
        else:
            scores[label] = served_score(measured)

    for label, arm in {arm.label: arm for arm in served if arm.label not in scores | bare}.items():
        namesakes = [other for other in inputs.arms if other.score and other.label.casefold() == label.casefold()]
        found = [whole.score for whole in namesakes if whole.score and _may_be_served_as(whole, arm)]
        if len(found) == 1:
            scores[label] = found[0]
        elif namesakes:
            notes.append(
                f"no whole-model result is surely that of {label}: name one with --accuracy LABEL=FILE#VARIANT"
            )
    return scores | bare_scores(bare, scores.values(), notes)


def _may_be_served_as(whole: Arm, served: Arm) -> bool:
    """A label such as "int8" says nothing of which model it was."""
    return whole.engine != "onnx" and (not served.model or whole.model.casefold() in served.model.casefold())


def _score_of(label: str, value: str, task: str | None) -> Score:
    if score := typed_score(value):
        return score
    name, _, variant = (value, "", "") if _is_file(value) else value.rpartition("#")
    if not _is_file(name):
        raise InputError(
            f"--accuracy {label}={value} is no number and no file: write 0.78, 78%, 0.78@1319, ppl:16.5 or a path"
        )
    path = Path(name).expanduser()
    inputs = read_inputs([path])
    if inputs.evaluations:
        return evaluation_score(inputs.evaluations[path], path.name, task)
    if inputs.perplexities:
        return served_score(*inputs.perplexities.values())
    variants = {arm.label: arm.score for arm in inputs.arms if arm.kind == MODEL and arm.score}
    for choice in inputs.choices:
        variants |= {row.name: score for row in choice.rows if (score := predicted_score(choice, row))}
    if not variants:
        raise InputError(
            f"{path} holds no accuracy: give lm-eval's results, or a perplexity, a choice or a whole model"
        )
    if not (found := find_label(variant or label, variants)):
        example = shlex.quote(f"{label}={path}#VARIANT")
        raise InputError(f"{path} has {', '.join(variants)}: choose one with --accuracy {example}")
    return variants[found]


def _is_file(name: str) -> bool:
    try:
        return Path(name).expanduser().is_file()
    except (OSError, RuntimeError):
        return False


def tie_plan_rows(plan: Plan | None, arms: Sequence[Arm], given: Sequence[str], notes: list[str]) -> dict[str, PlanRow]:
    if plan is None:
        if given:
            raise InputError("--plan-row needs a plan: add the file that `quantbench plan --save` wrote")
        return {}
    rows = {row.name: row for row in plan.rows}
    labels = dict.fromkeys(arm.label for arm in arms if arm.kind == SERVING)
    explicit = labelled_values("--plan-row", given, labels, notes)
    tied = {}
    for label in labels:
        wanted = explicit.get(label)
        name = find_label(wanted or label, rows) or _row_for(wanted or label, rows)
        if name:
            tied[label] = rows[name]
        elif wanted:
            raise InputError(f"the plan has no row {wanted!r}: choose from {', '.join(rows)}")
        else:
            notes.append(f"{label} names no row of the plan: tie it to one with --plan-row LABEL=WEIGHTS/KV")
    floats = {row.weights_bytes for row in rows.values() if row.weights in _SIXTEEN_BITS}
    if any(row.weights == STORED and row.weights_bytes not in floats for row in rows.values()):
        notes += [
            f"{label} is taken as {row.weights} in every linear layer: if it serves the plan's own checkpoint, "
            f"add --plan-row {shlex.quote(f'{label}={STORED}/{row.kv}')}"
            for label, row in tied.items()
            if label not in explicit and row.weights not in (STORED, *_SIXTEEN_BITS)
        ]
    return tied


def _row_for(label: str, rows: Collection[str]) -> str | None:
    """A label such as "fp8", "awq-int4" or "int4+fp8kv" names the weights, and then the KV if that is not 16 bits."""
    words = [_SAME.get(word, word) for word in _FORMAT_WORD.findall(label.lower())]
    if re.search(r"w8|8-?bit", label.lower()) and "int4" in words:  # AWQ and GPTQ come in 8 bits too
        return None
    if words and re.match(rf"(?:(?!{words[0]}).)*(kv{words[0]}|{words[0]}kv)", label.lower()):
        words.append(words.pop(0))  # the KV was named first
    if words[:2] == ["int4", "int4"]:
        del words[0]
    if not words or len(words) > 2 or (len(words) == 1 and "kv" in label.lower()):
        return None
    weights, kv = ([word, *_SIXTEEN_BITS] if word in _SIXTEEN_BITS else [word] for word in [*words, "bf16"][:2])
    return next((name for weight in weights for cache in kv if (name := f"{weight}/{cache}") in rows), None)
