"""From what the user typed to the code that each side runs. Nothing here writes to the repository."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantbench.errors import InputError

WORKING_TREE = "working tree"
_PACKAGE = Path("harness", "quantbench")


@dataclass(frozen=True)
class Side:
    label: str
    kernel_files: tuple[str, ...]
    package: str | None = None  # a quantbench of its own, whose built-in kernels take part
    root: str | None = None  # the repository's files, which kernel files may import from
    foreign_root: str | None = None  # the working tree, from which a revision must import nothing


def resolve_side(given: str | None, kernel_files: Sequence[Path], scratch: Path) -> Side:
    """`given` is a kernel file, a revision, or None for the working tree. A revision is unpacked into `scratch`."""
    files = [path.expanduser().resolve() for path in kernel_files]
    if given is not None and given.lower().endswith(".py"):
        if not Path(given).is_file():
            raise InputError(f"there is no kernel file {given}: check the path")
        return Side(given, tuple(map(str, dict.fromkeys([Path(given).resolve(), *files]))))

    top = _git("rev-parse", "--show-toplevel")
    if top is None and given is None and files:
        return Side(WORKING_TREE, tuple(map(str, files)))
    if top is None:
        raise InputError(f"there is no git repository here to take {given or 'HEAD'} from: give two kernel files (.py)")
    working = root = Path(top)
    label = WORKING_TREE
    if given is not None:
        commit = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{given}^{{commit}}")
        if not commit:
            raise InputError(f"{given!r} is no revision and no kernel file (.py): check the name, or `git fetch` it")
        root, label = (
            _unpack(commit, working, scratch),
            given if commit.startswith(given) else f"{given} ({commit[:7]})",
        )
        # A file that the revision lacks holds new kernels. One outside the repository is the same on both sides.
        moved = [root / path.relative_to(working) for path in files if path.is_relative_to(working)]
        files = [path for path in files if not path.is_relative_to(working)] + list(filter(Path.exists, moved))
    has_package = (root / _PACKAGE / "kernels" / "registry.py").is_file()
    if not has_package and not files:
        fix = "commit the file that --kernel-file names" if kernel_files else "name their file with --kernel-file=PATH"
        raise InputError(f"there are no kernels in {label}: {fix}")
    package = str(root / _PACKAGE) if has_package else None
    return Side(label, tuple(map(str, files)), package, str(root), None if root == working else str(working))


def _unpack(commit: str, working: Path, scratch: Path) -> Path:
    # With an index of its own. `git archive` would drop what is marked export-ignore, and a worktree leaves traces.
    root = scratch.resolve() / "tree"
    root.mkdir(parents=True)
    for step in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={root}/"]):
        if _git("-C", str(working), *step, GIT_INDEX_FILE=str(root.with_name("index"))) is None:
            raise InputError(f"git could not unpack {commit[:7]}: free space in {scratch.parent}, or `git fetch` it")
    return root


def _git(*arguments: str, **variables: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, env=os.environ | variables)
    except FileNotFoundError:
        raise InputError("git is not installed: install it, or give two kernel files (.py)") from None
    return done.stdout.strip() if done.returncode == 0 else None
