"""``isoeval show``: summarise a run or a model file."""

from typing import Annotated

import typer

import isoeval
from isoeval.cli.options import (
    Debug,
    Json,
    switch,
)
from isoeval.cli.shell import as_json, guarded, print_result
from isoeval.reports import summaries


def show(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="RUN_OR_MODEL_FILE", help="A run folder or a model file.")],
    verify: Annotated[bool, switch("--verify", "Read every shard, and check it against its checksum.")] = False,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Summarise a run, or list a model file's inputs and outputs."""
    with guarded(debug or context.obj):
        from isoeval.models.files import is_model_path

        if is_model_path(path) and not verify:
            with isoeval.load_model(path) as model:
                text, document = summaries.model_text(model), summaries.model_json(model)
        else:
            result = isoeval.open_run(path)
            if verify:
                result.verify()
            text = summaries.run_text(result, path, origin=True, columns=True)
            text += "\nEvery shard is intact." if verify else ""
            document = {**summaries.run_json(result), "verified": verify}
    print_result(as_json(document) if json else text)
