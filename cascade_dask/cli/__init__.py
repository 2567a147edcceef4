"""The command line. Commands import the rest of the package only when they run, so that `--help` is quick."""

import signal
import sys
import warnings
from typing import Annotated, Any

import typer

from cascade_dask import __version__
from cascade_dask.cli.calibrate import calibrate
from cascade_dask.cli.demo import demo
from cascade_dask.cli.evaluate import evaluate
from cascade_dask.cli.export import export
from cascade_dask.cli.info import info
from cascade_dask.cli.options import spread
from cascade_dask.cli.plan import plan
from cascade_dask.cli.pyramid import pyramid
from cascade_dask.cli.report import report
from cascade_dask.cli.run import run
from cascade_dask.cli.status import status
from cascade_dask.cli.theory import theory
from cascade_dask.cli.train import train
from cascade_dask.errors import CascadeError, InputError, redact

COMMANDS: list[Any] = [
    demo,
    info,
    plan,
    run,
    status,
    report,
    export,
    calibrate,
    theory,
    pyramid,
    train,
    evaluate,
]

# Locals could show credentials, and markup would eat brackets in help texts.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in COMMANDS:
    app.command()(spread(command))


def _version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Find sparse objects in huge microscopy images with a cascade of detectors on Dask."""


def _stop(number: int, _: Any) -> None:
    print("\nstopped" + "; run the same command again to resume" * (sys.argv[1:2] == ["run"]), file=sys.stderr)
    signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt  # Unwinding stops the workers.


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {redact(str(message))}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        app(prog_name="cascade-dask")
    except CascadeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
