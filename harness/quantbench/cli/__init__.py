"""The `quantbench` command. Each subcommand imports its heavy packages only when it runs."""

import typer

from quantbench.cli import doctor, run

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def main() -> None:
    """Checked, honestly timed and gated benchmarks of quantized LLM inference."""


app.command(add_help_option=False, context_settings={"ignore_unknown_options": True, "allow_extra_args": True})(run.run)
app.command()(doctor.doctor)
