"""The command line. Commands import the rest of the package only when they run, so that `--help` is quick."""

import inspect
import signal
import sys
import warnings
from collections.abc import Callable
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


def _show_logs(asked: bool) -> None:
    if asked:
        from cascade_dask.executor.logs import show_logs

        show_logs()


Verbose = Annotated[
    bool, typer.Option("--verbose", callback=_show_logs, help="Show each step, and Dask's own log, on standard error.")
]


def _with_verbose(command: Callable[..., None]) -> Callable[..., None]:
    """`command` with the option --verbose, so that it may stand after the command's name as well as before."""

    def called(**values: Any) -> None:
        del values["verbose"]  # Its callback has acted on it.
        command(**values)

    verbose = inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Verbose)
    own = inspect.signature(command, eval_str=True).parameters.values()
    called.__name__ = command.__name__
    called.__doc__ = command.__doc__
    called.__signature__ = inspect.Signature([*own, verbose])  # type: ignore[attr-defined]
    return called


# Locals could show credentials, and markup would eat brackets in help texts.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in COMMANDS:
    app.command()(_with_verbose(spread(command)))


def _version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
    verbose: Verbose = False,
) -> None:
    """Find sparse objects in huge microscopy images with a cascade of detectors on Dask."""


def _stop(number: int, _: Any) -> None:
    command_name = next((arg for arg in sys.argv[1:] if not arg.startswith("-")), None)
    advice = "; run the same command again to resume" if command_name == "run" else ""
    print(f"\nstopped{advice}", file=sys.stderr)
    signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt  # Unwinding stops the workers.


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {redact(str(message))}", file=sys.stderr)


def main() -> None:
    """Run the command line. The exit status is 2 for wrong input, and 1 for a run that failed."""
    warnings.showwarning = _show_warning
    warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr")  # It bears only on writing them.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        app(prog_name="cascade-dask")
    except CascadeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
