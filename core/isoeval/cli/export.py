"""``isoeval export``: write a run as one table."""

from typing import Annotated

import typer

import isoeval
from isoeval.base.text import counted, printable
from isoeval.cli.options import Debug, Json, option
from isoeval.cli.shell import as_json, guarded, print_result


def export(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")],
    file: Annotated[str, typer.Argument(metavar="FILE", help="A new .csv, .tsv, .jsonl or .parquet file.")],
    field: Annotated[list[str] | None, option("--field", "NAME", "Export only this field. Repeatable.")] = None,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a run as one table, with a row for each sample."""
    with guarded(debug or context.obj):
        from isoeval.evaluation.exporting import export_run

        run = isoeval.open_run(path)
        columns = export_run(run, file, field or None)
    document = {"file": file, "samples": len(run), "columns": columns, "complete": run.complete}
    text = f"Wrote {counted(len(run), 'sample')} in {counted(len(columns), 'column')} to {printable(file)}"
    print_result(as_json(document) if json else text)
