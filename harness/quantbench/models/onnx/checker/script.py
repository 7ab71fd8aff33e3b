"""The check as a script. It prints JSON, and exits 0, 1 for a failed check or 2 for bad input."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from . import InputError
from .check import check


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("model", type=Path)
    for kind, options in (
        (Path, ("--vectors", "--reference", "--save-vectors")),
        (float, ("--temperature", "--threshold", "--max-error")),
        (int, ("--max-argmax-changes", "--max-crossings")),
        (str, ("--logits",)),
    ):
        for option in options:
            parser.add_argument(option, type=kind)
    parser.add_argument("--dimensions", type=json.loads, help='of generated inputs, as {"sequence": 128}')
    try:
        result = check(**vars(parser.parse_args()))
    except InputError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return 2
    print(json.dumps(asdict(result)))
    return int(not result.passed)
