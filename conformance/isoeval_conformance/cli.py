"""The ``isoeval-conformance`` command."""

from typing import Annotated

import typer

from isoeval.cli.shell import DIFFERENT, as_json, guarded, print_result
from isoeval_conformance.features import features_text
from isoeval_conformance.suites import TIMEOUT, check_backend

JSON_VERSION = 1

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(epilog="Exit 0: no rule failed. Exit 1: a rule failed, or a known failure passes. Exit 2: bad input.")
def check(
    backend: Annotated[str, typer.Argument(metavar="BACKEND", help="A name from 'isoeval backends'.")],
    device: Annotated[str, typer.Option("--device", metavar="D", help="Where tensors and models are.")] = "cpu",
    nproc: Annotated[int, typer.Option("--nproc", metavar="N", help="Processes for the RANK rules; 1 for none.")] = 2,
    rule: Annotated[
        list[str] | None, typer.Option("--rule", metavar="ID", help="Run only HASH-003, or HASH. Repeatable.")
    ] = None,
    known_failure: Annotated[
        list[str] | None, typer.Option("--known-failure", metavar="ID=REASON", help="Expect a failure. Repeatable.")
    ] = None,
    timeout: Annotated[float, typer.Option("--timeout", metavar="S", help="When a rule has hung.")] = TIMEOUT,
    json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show the whole traceback of an error.")] = False,
) -> None:
    """Check an isoeval backend against the rules."""
    with guarded(debug):
        known = {text.partition("=")[0]: text.partition("=")[2] for text in known_failure or ()}
        report = check_backend(
            backend,
            device=device,
            nproc=nproc,
            rules=rule or None,
            known_failures=known,
            timeout=timeout,
            raise_on_failure=False,
        )
    summary = {"version": JSON_VERSION, "backend": backend, "passed": report.passed, "counts": report.counts}
    if json:
        print_result(as_json({**summary, "results": report.results, "features": report.features}))
    else:
        print_result(f"{report}\n\n{features_text(backend, report.features)}" if report.features else report)
    if not report.passed:
        raise typer.Exit(DIFFERENT)


def main() -> None:
    """Run the command."""
    app(prog_name="isoeval-conformance")
