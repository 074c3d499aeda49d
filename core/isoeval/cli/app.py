"""The command line's entry point, which registers the commands."""

import os
import sys
from typing import Annotated

import typer

import isoeval
from isoeval.base.signals import unwind_on_sigterm
from isoeval.cli.backends import backends
from isoeval.cli.compare import compare
from isoeval.cli.compare_lm import compare_lm
from isoeval.cli.export import export
from isoeval.cli.locate import locate
from isoeval.cli.options import Debug
from isoeval.cli.record import record
from isoeval.cli.run import run
from isoeval.cli.score import score
from isoeval.cli.shell import DIFFERENT, FAILED, discard, fail, print_result
from isoeval.cli.show import show

app = typer.Typer(
    name="isoeval",
    help="Evaluate a model on any framework, and check that two implementations of it agree.",
    epilog="Exit 0: done, or they agree. Exit 1: they differ. Exit 2: bad input, or a failed run.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print_result(f"isoeval {isoeval.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    debug: Debug = False,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    context.obj = debug


for command in (backends, run, score, compare, compare_lm, locate, record, show, export):
    app.command()(command)


def main() -> None:
    """Run the command line."""
    # As under python -m, so that package.module:name is found in the current folder; but last on the
    # path, so that a folder called torch or paddle does not hide the framework.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    unwind_on_sigterm()
    # Python exits with 1 after an error, and Typer after a closed pipe or an abort. Here 1 means "they differ".
    try:
        app(prog_name="isoeval")
    except SystemExit as ending:
        if ending.code == DIFFERENT and isinstance(ending.__context__, (OSError, typer.Abort)):
            raise SystemExit(FAILED) from None
        raise
    except Exception as error:
        if isinstance(error, OSError):
            discard(sys.stdout)
        fail(error, debug="--debug" in sys.argv)
