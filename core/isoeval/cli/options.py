"""The options that several commands share."""

from typing import Annotated, Any

import typer

import isoeval


def option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


def switch(flag: str, text: str) -> Any:
    return typer.Option(flag, help=text)


DATA_HELP = "An .npz or .npy file, or a file.py:name that gives the data."
SIDE_HELP = "A run folder, an .npz or .npy file, or with --data a model file or file.py:name."

Json = Annotated[bool, switch("--json", "Print the result as JSON.")]
Debug = Annotated[bool, switch("--debug", "Show the whole traceback of an error.")]
Quiet = Annotated[bool, switch("--quiet", "Show no progress.")]
BatchSize = Annotated[int | None, option("--batch-size", "N", "Samples in a batch: a loader's own, else 32.")]
Device = Annotated[str | None, option("--device", "D", "Where to run: cpu, cuda, cuda:1.")]
Metrics = Annotated[
    list[str] | None,
    option("--metric", "NAME", "accuracy, top5, mse, mae or module:function, then any ,option=value. Repeatable."),
]
Inputs = Annotated[list[str] | None, option("--input", "COLUMN", "A column that goes to the model. Repeatable.")]
Labels = Annotated[list[str] | None, option("--labels", "COLUMN", "The column with the labels. Repeatable.")]
NoLabels = Annotated[bool, switch("--no-labels", "Take no column for labels.")]
Keep = Annotated[list[str] | None, option("--keep", "COLUMN", "A column to store beside the outputs. Repeatable.")]
Outputs = Annotated[list[str] | None, option("--output", "NAME", "An output to store; all by default. Repeatable.")]
AllowGaps = Annotated[bool, switch("--allow-gaps", "Let the data's index skip numbers.")]
Html = Annotated[str | None, option("--html", "FILE", "Also write the report as a page.")]


def columns_of(
    inputs: list[str] | None,
    labels: list[str] | None,
    no_labels: bool,
    keep: list[str] | None,
    outputs: list[str] | None,
) -> dict[str, Any]:
    if labels and no_labels:
        raise isoeval.DataError("--labels and --no-labels contradict each other. Give one.")
    named = {"inputs": inputs, "labels": labels, "keep": keep, "outputs": outputs}
    given = {name: [int(k) if k.isdecimal() else k for k in keys] for name, keys in named.items() if keys}
    return {**given, "labels": False} if no_labels else given
