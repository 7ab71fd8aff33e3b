"""From what the user typed to the code that each side runs. Nothing here writes to the repository."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from quantbench.errors import InputError
from quantbench.runner.worker.parent import WorkerProcess

WORKING_TREE = "working tree"
_PACKAGE = Path("harness", "quantbench")


@dataclass(frozen=True)
class Side:
    label: str
    kernel_files: tuple[str, ...]
    scratch: str  # for what it builds
    package: str | None = None  # a quantbench of its own, whose built-in kernels take part
    root: str | None = None  # the repository's files, which kernel files may import from
    foreign_root: str | None = None  # the working tree, from which a revision must import nothing
    commit: str | None = None
    is_dirty: bool = False

    def own_copy(self, path: Path) -> Path:
        """Where this side has, or would have, a path of the working tree."""
        if self.root and self.foreign_root and path.is_relative_to(self.foreign_root):
            return self.root / path.relative_to(self.foreign_root)
        return path


@contextmanager
def started_workers(sides: Sequence[Side]) -> Iterator[list[WorkerProcess]]:
    """Not in client.py, so that they start up while torch is imported for that."""
    with ExitStack() as stack:
        processes = [WorkerProcess("its process", f"{__package__}.worker", side) for side in sides]
        for process in processes:
            stack.enter_context(closing(process)).start()
        yield processes


def resolve_sides(base: str, head: str | None, kernel_files: Sequence[Path], scratch: Path) -> tuple[Side, Side]:
    sides = resolve_side(base, kernel_files, scratch / "base"), resolve_side(head, kernel_files, scratch / "head")
    for path in kernel_files:
        if not any(side.own_copy(path.expanduser().resolve()).is_file() for side in sides):
            raise InputError(f"neither side has {path}: check the path given to --kernel-file, and commit the file")
    return sides


def resolve_side(given: str | None, kernel_files: Sequence[Path], scratch: Path) -> Side:
    """`given` is a kernel file, a revision, or None for the working tree. A revision is unpacked into `scratch`."""
    files = [path.expanduser().resolve() for path in kernel_files]
    if given is not None and given.lower().endswith(".py"):
        if not Path(given).is_file():
            raise InputError(f"there is no kernel file {given}: check the path")
        return Side(given, tuple(map(str, dict.fromkeys([Path(given).resolve(), *files]))), str(scratch))

    top = _git("rev-parse", "--show-toplevel")
    if top is None and given is None and files:
        return Side(WORKING_TREE, tuple(map(str, files)), str(scratch))
    if top is None:
        raise InputError(f"there is no git repository here to take {given or 'HEAD'} from: give two kernel files (.py)")
    working = root = Path(top)
    label, commit = WORKING_TREE, _git("rev-parse", "--verify", "--quiet", "HEAD")
    if given is not None:
        commit = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{given}^{{commit}}")
        if not commit:
            raise InputError(f"{given!r} is no revision and no kernel file (.py): check the name, or `git fetch` it")
        root = _unpack(commit, working, scratch)
        label = given if commit.startswith(given) else f"{given} ({commit[:7]})"
    package = str(root / _PACKAGE) if (root / _PACKAGE / "kernels" / "registry.py").is_file() else None
    is_dirty = given is None and bool(_git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))
    side = Side(
        label, (), str(scratch), package, str(root), None if root == working else str(working), commit, is_dirty
    )
    # A file that only the other side has holds kernels that are new, or gone.
    if not (own := [str(path) for path in map(side.own_copy, files) if path.exists()]) and not package:
        fix = "commit the file that --kernel-file names" if kernel_files else "name their file with --kernel-file=PATH"
        raise InputError(f"there are no kernels in {label}: {fix}")
    return replace(side, kernel_files=tuple(own))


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
