"""How many single changes to our own kernels do the checks catch?

    python experiments/mutations.py FOLDER [--revision=HEAD] [--seed=1] [--again KEY ...]

The kernels are the revision's, and the checks are this tree's. Both are copied into FOLDER, and only that copy is
changed. FOLDER also keeps the log, so a run that was stopped goes on where it was. It needs Linux on x86.
mutations_readings.json says why each survivor changes no result.
"""

import argparse
import json
import math
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from mutations_rules import Mutation, mutations_of

ROOT = Path(__file__).resolve().parents[1]
KERNELS = "harness/quantbench/kernels"
TARGETS = ("cpu", "sm120", "sm70")
COUNTED = ("caught", "hazard", "survived")

# Language, operation and side -> how many mutants, and of which files. Those that only tune a launch are left out.
GROUPS = {
    ("C++", "linear", "device"): (26, "native/core/", "floats.h gemm.h integers.h layout.h prologue.h simd.h"),
    ("C++", "linear", "host"): (20, "native/", "core/core.cpp packing.py packed_layer.py"),
    ("C++", "moe", "device"): (22, "native/core/", "moe.h"),
    ("C++", "moe", "host"): (6, "native/", "packed_experts.py"),
    ("C++", "attention", "device"): (26, "native/attention_core/", "attend.h blocks.h vectors.h"),
    ("C++", "attention", "host"): (20, "native/", "attention_core/core.cpp attention.py"),
    ("CUDA", "linear", "device"): (44, "cuda/source/", "[!r]* rot*"),
    ("CUDA", "linear", "host"): (20, "cuda/", "product.py prologue.py packing.py quantizers.py"),
    ("CUDA", "moe", "device"): (22, "cuda/source/", "rout*"),
    ("CUDA", "moe", "host"): (10, "cuda/", "experts.py"),
    ("Triton", "linear", "device"): (40, "triton/", "product.py tokens.py numbers.py rotations.py"),
    ("Triton", "linear", "host"): (20, "triton/", "tiles.py tokens.py rotations.py"),
    ("Triton", "attention", "device"): (20, "triton/", "attention.py"),
    ("Triton", "attention", "host"): (6, "triton/", "attention.py"),
}


def drawn(group: tuple[str, str, str], kernels: Path, seed: int) -> list[Mutation]:
    """In a seeded order. A rule's chance grows with the root of its places, or constants would crowd out barriers."""
    _, folder, patterns = GROUPS[group]
    paths = [path for pattern in patterns.split() for path in kernels.glob(folder + pattern)]
    found = [one for path in paths for one in mutations_of(str(path.relative_to(kernels)), path.read_text())]
    found = [one for one in found if group[0] != "Triton" or one.is_jitted == (group[2] == "device")]
    places = Counter(one.rule for one in found)
    return sorted(found, key=lambda one: random.Random(f"{seed} {one.key}").expovariate(places[one.rule] ** -0.5))


def read_log(folder: Path) -> dict[str, dict[str, dict]]:
    """By key, and then by target. A later line replaces an earlier one."""
    log: dict[str, dict[str, dict]] = {}
    for entry in map(json.loads, (folder / "log.jsonl").read_text().splitlines()):
        log.setdefault(entry["key"], {})[entry["target"]] = entry
    return log


def read_readings() -> dict[str, dict[str, str]]:
    return json.loads((ROOT / "experiments/mutations_readings.json").read_text())["readings"]


def outcome_of(by_target: dict[str, dict]) -> str:
    outcomes = [entry["outcome"] for entry in by_target.values()]
    return next((one for one in ("caught", "not compiled", *COUNTED, "same code") if one in outcomes), "not reached")


def judge_all(target: str, folder: Path, seed: int, again: list[str]) -> None:
    """In a process that imports the copy."""
    from mutations_judge import Judge

    log, readings, judge = read_log(folder), read_readings(), None
    for group, (count, *_) in GROUPS.items():
        if (group[0] == "C++") != (target == "cpu") or (target == "sm70" and group[1] != "linear"):
            continue
        for mutation in drawn(group, folder / KERNELS, seed):
            known = log.setdefault(mutation.key, {})
            if count <= 0 or (target == "sm70" and not known):
                break
            is_settled = any(known[other]["outcome"] in ("caught", "not compiled") for other in known.keys() - {target})
            if (target not in known or mutation.key in again) and not is_settled:
                judge = judge or Judge(target, folder / KERNELS, folder / "builds")
                is_first = target != "sm70" or known["sm120"]["outcome"] not in COUNTED
                start = sum(os.times()[:4])
                verdict = judge.verdict(mutation, is_first, readings.get(mutation.key, {}).get("affects"))
                names = {name: getattr(mutation, name) for name in ("key", "file", "line", "rule", "before", "after")}
                known[target] = names | {"group": group, "target": target} | verdict
                with (folder / "log.jsonl").open("a") as file:
                    print(json.dumps(known[target] | {"seconds": round(sum(os.times()[:4]) - start, 1)}), file=file)
            count -= target != "sm70" and known.get(target, {}).get("outcome") in COUNTED


def copy_sources(folder: Path, revision: str) -> None:
    shutil.rmtree(folder / "harness", ignore_errors=True)
    shutil.copytree(ROOT / "harness", folder / "harness")
    shutil.rmtree(folder / KERNELS)
    archive = subprocess.check_output(["git", "archive", revision, KERNELS], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    (folder / "builds").mkdir(exist_ok=True)
    (folder / "log.jsonl").touch()


def report(folder: Path) -> None:
    """A survivor counts as a miss unless it has been read, and found to change no result."""
    readings, counts, others = read_readings(), {}, Counter[str]()
    for key, by_target in read_log(folder).items():
        entry, outcome = next(iter(by_target.values())), outcome_of(by_target)
        if outcome == "survived":
            reading = readings.get(key, {})
            outcome = (
                "equivalent" if "equivalent" in reading else "not reached" if "needs_a_device" in reading else "missed"
            )
        if outcome in ("missed", "hazard"):
            print(f"{outcome}: {key} {entry['file']}:{entry['line']}\n  - {entry['before']}\n  + {entry['after']}")
        if outcome in ("not compiled", "same code", "not reached"):
            others[outcome] += 1
        else:
            counts.setdefault(" ".join(entry["group"]), Counter[str]())[outcome] += 1
    counts["all"] = total = sum(counts.values(), Counter[str]())
    columns = "caught", "missed", "hazard", "equivalent"
    print(f"{'':24}{'mutants':>11}" + "".join(f"{column:>11}" for column in columns))
    for name, own in counts.items():
        print(f"{name:24}{own.total():11}" + "".join(f"{own[column]:11}" for column in columns))
    share = math.floor(1000 * total["caught"] / (total["caught"] + total["missed"])) / 10
    print(f"{share}% of those that change a result were caught. Not counted: {dict(others)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--revision", default="HEAD", help="of the kernels")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--again", nargs="+", default=[], metavar="KEY", help="mutants to judge anew")
    parser.add_argument("--target", choices=TARGETS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.target:
        judge_all(options.target, options.folder, options.seed, options.again)
        sys.exit()
    copy_sources(options.folder, options.revision)
    variables = dict.fromkeys(["OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "PYTHONDONTWRITEBYTECODE"], "1")
    variables |= {name: str(options.folder / name.lower()) for name in ("QUANTBENCH_CACHE_DIR", "TRITON_CACHE_DIR")}
    variables["PYTHONPATH"] = str(options.folder / "harness")
    for target in TARGETS:
        subprocess.run([sys.executable, *sys.argv, f"--target={target}"], env=os.environ | variables, check=True)
    report(options.folder)
