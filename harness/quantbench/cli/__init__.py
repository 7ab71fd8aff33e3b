"""The `quantbench` command. Each subcommand imports its heavy packages only when it runs."""

import signal
from typing import Any

import typer
from typer.core import TyperGroup

from quantbench.cli import ab, choose, compare, doctor, language, latency, onnx, perplexity, plan, profile, report, run
from quantbench.errors import InputError
from quantbench.files.interrupts import Terminated, terminating_gently

# pathlib has no error class of its own for these.
_BAD_PATHS = {
    "Could not determine home directory": "a path starts with ~ and names no user's home: write ~/NAME, or ./~NAME",
    "Symlink loop": "a path has a symbolic link that leads back to itself: mend the link, or name another path",
}


class _Commands(TyperGroup):
    def invoke(self, context: Any) -> Any:
        try:
            with terminating_gently():
                return super().invoke(context)
        except Terminated:
            raise typer.Exit(128 + signal.SIGTERM) from None
        except InputError as error:
            typer.echo(f"ERROR: {error}", err=True)
            raise typer.Exit(2) from None
        except RuntimeError as error:
            if not (advice := next((line for start, line in _BAD_PATHS.items() if str(error).startswith(start)), None)):
                raise
            typer.echo(f"ERROR: {advice}", err=True)
            raise typer.Exit(2) from None


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
quantize = typer.Typer(no_args_is_help=True, help="Quantize a whole model, and measure what it cost.")


@app.callback()
def main() -> None:
    """Checked, honestly timed and gated benchmarks of quantized LLM inference."""


app.command(add_help_option=False, context_settings={"ignore_unknown_options": True, "allow_extra_args": True})(run.run)
app.command()(doctor.doctor)
app.command()(ab.ab)
app.command()(profile.profile)
app.command()(compare.compare)
app.command(cls=report.ReportCommand)(report.report)
app.command()(plan.plan)
app.command()(choose.choose)
app.command()(latency.latency)
app.command()(perplexity.perplexity)
app.command()(onnx.check)
app.add_typer(quantize, name="quantize")
quantize.command("torch")(language.quantize_torch)
quantize.command("nvfp4")(language.quantize_nvfp4)
quantize.command("onnx")(onnx.quantize_onnx)
