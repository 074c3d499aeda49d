"""``isoeval backends``: list the registered backends."""

import typer

import isoeval
from isoeval.cli.options import (
    Debug,
    Json,
)
from isoeval.cli.shell import as_json, guarded, print_result
from isoeval.reports import summaries


def backends(context: typer.Context, json: Json = False, debug: Debug = False) -> None:
    """List the backends, without importing their frameworks."""
    with guarded(debug or context.obj):
        found = isoeval.list_backends()
    print_result(as_json(found) if json else summaries.backends_text(found))
