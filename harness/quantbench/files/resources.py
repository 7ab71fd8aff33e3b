"""Where the suite and its data are: inside an installed wheel, or beside the source root of a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
SUITE_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]
BENCH = SUITE_ROOT / "bench"
MODEL_CONFIGS = SUITE_ROOT / "fixtures" / "models"

# For pytest, from any folder. With the root and the plugin fixed, `--model DIR` works with a space too.
SUITE_ARGUMENTS = (
    *("-c", str(SUITE_ROOT / "pytest.ini"), f"--rootdir={SUITE_ROOT}", "-p", "quantbench.plugin"),
    "--noconftest",  # pytest would otherwise run a conftest.py that came with a checkpoint
)
