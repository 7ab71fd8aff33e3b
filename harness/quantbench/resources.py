"""Where the suite and its data are: inside an installed wheel, or beside the source root of a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
SUITE_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]
BENCH = SUITE_ROOT / "bench"
MODEL_CONFIGS = SUITE_ROOT / "fixtures" / "models"
