"""For `quantbench report` on serving arms: two made-up rows. Name it in `pytest_plugins`."""

import pytest

from support.samples import write_json
from support.serving_support import ROWS


@pytest.fixture
def plain(tmp_path):
    return write_json(tmp_path / "rows.json", ROWS)
