"""`quantbench run`: the suite, from any folder."""

from pathlib import Path

import typer

from quantbench.files.resources import BENCH, SUITE_ARGUMENTS


def run(context: typer.Context) -> None:
    """Run the suite. Takes pytest's arguments, and keeps baselines under ./baselines."""
    import pytest

    class DefaultToSuite:
        @pytest.hookimpl(tryfirst=True)
        def pytest_configure(self, config: pytest.Config) -> None:
            if not config.getoption("file_or_dir", None):  # under --help, pytest stops parsing early
                config.args = [str(BENCH)]

    here = Path.cwd()
    arguments = [
        *SUITE_ARGUMENTS,
        f"--override-ini=cache_dir={here / '.pytest_cache'}",
        f"--benchmark-storage={here / 'baselines'}",
    ]
    raise typer.Exit(int(pytest.main([*arguments, *context.args], plugins=[DefaultToSuite()])))
