"""The source's folders show its design. docs/how-it-works/extending.md has the map."""

import ast
from collections import Counter

from support.samples import ROOT

SOURCE = ROOT / "harness" / "quantbench"
PACKAGES = [
    *("files", "formats", "checkpoints", "operations", "kernels", "simulator"),
    *("results", "runner", "models", "report", "plugin", "cli"),
]
TREES = {path.relative_to(SOURCE): ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}


def test_there_are_these_packages_and_at_most_four_loose_modules():
    assert {path.parts[0] for path in TREES if len(path.parts) > 1} == set(PACKAGES)
    assert len([path for path in TREES if len(path.parts) == 1 and not path.name.startswith("__")]) <= 4


def imported_packages(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "quantbench" and name[1:2] and name[1] in PACKAGES)


def test_a_package_imports_only_from_those_before_it():
    backward = [
        f"{path} imports {package}"
        for path, tree in TREES.items()
        if path.parts[0] in PACKAGES
        for package in imported_packages(tree)
        if PACKAGES.index(package) > PACKAGES.index(path.parts[0])
    ]
    assert not backward


def test_no_two_types_share_a_name():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]
