"""The options that several commands share."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

import isoeval
from isoeval.base.paths import as_path


def option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


def switch(flag: str, text: str) -> Any:
    return typer.Option(flag, help=text)


DATA_HELP = (
    "A table (.csv, .jsonl, .parquet and more), .npz or .npy file, a folder of images or shards, or file.py:name."
)
SIDE_HELP = "A run folder, an .npz or .npy file, or with --data a model file or file.py:name."

Json = Annotated[bool, switch("--json", "Print the result as JSON.")]
Mask = Annotated[str | None, option("--mask", "NAME", "The input that is 0 at padding: attention_mask by default.")]
NoMask = Annotated[bool, switch("--no-mask", "Compare the padding too.")]
NoFloat32 = Annotated[bool, switch("--no-check-float32", "Do not run low-precision modules in float32 too.")]
Fields = Annotated[
    list[str] | None, option("--field", "NAME", "Compare only this field; or pair two, as A=B. Repeatable.")
]
Ignore = Annotated[list[str] | None, option("--ignore", "NAME", "Leave a field out. Repeatable.")]
NoShapes = Annotated[bool, switch("--no-check-shapes", "Do not try a model file on other shapes that it declares.")]
Overlap = Annotated[
    bool | None, typer.Option("--overlap/--no-overlap", help="Run your loading code ahead on a thread too; or nothing.")
]
Generate = Annotated[
    str | None, option("--generate", "OPTIONS", "Generate text, with options such as max_new_tokens=32,chat=true.")
]
ModelGroup = Annotated[str | None, option("--model-group", "FILE.py:NAME", "The group that a model communicates in.")]
Debug = Annotated[bool, switch("--debug", "Show the whole traceback of an error.")]
Quiet = Annotated[bool, switch("--quiet", "Show no progress.")]
BatchSize = Annotated[int | None, option("--batch-size", "N", "Samples in a batch: a loader's own, else 32.")]
Device = Annotated[str | None, option("--device", "D", "Where to run: cpu, cuda, cuda:1.")]
Metrics = Annotated[
    list[str] | None,
    option(
        "--metric",
        "NAME",
        "accuracy, top5, f1, iou, perplexity, mse and more, or module:function; then any ,option=value. Repeatable.",
    ),
]
Inputs = Annotated[
    list[str] | None, option("--input", "COLUMN", "A column that goes to the model, or PARAMETER=COLUMN. Repeatable.")
]
Labels = Annotated[list[str] | None, option("--labels", "COLUMN", "The column with the labels. Repeatable.")]
NoLabels = Annotated[bool, switch("--no-labels", "Take no column for labels.")]
Keep = Annotated[list[str] | None, option("--keep", "COLUMN", "A column to store beside the outputs. Repeatable.")]
Outputs = Annotated[list[str] | None, option("--output", "NAME", "An output to store; all by default. Repeatable.")]
AllowGaps = Annotated[
    bool, switch("--allow-gaps", "Let samples be missing: skipped by the index, or dropped by a loader.")
]
Preprocess = Annotated[
    str | None, option("--preprocess", "FILE.py:NAME", "A function from a batch's input columns to the model's inputs.")
]
Classes = Annotated[
    str | None,
    option("--classes", "NAMES", "The classes in the order of the scores: a,b,c or a file with one on each line."),
]
Limit = Annotated[int | None, option("--limit", "N", "Take only the first N samples.")]
Backends = Annotated[
    list[str] | None, option("--backend", "NAME", "The files' engine. Or each side's: onnx,openvino or -,openvino.")
]
BatchAxis = Annotated[
    list[str] | None,
    option("--batch-axis", "AXIS", "The axis that counts the samples; or NAME=AXIS, which is repeatable."),
]
By = Annotated[list[str] | None, option("--by", "COLUMN", "Also each value of a kept column or label. Several cross.")]
AtLeast = Annotated[list[str] | None, option("--at-least", "METRIC=V", "Fail if this metric is below V. Repeatable.")]
Markdown = Annotated[str | None, option("--markdown", "FILE", "Also write a summary for a pull request.")]
Junit = Annotated[str | None, option("--junit", "FILE", "Also write JUnit XML for CI.")]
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
    given: dict[str, Any] = {name: list(map(_key, keys)) for name, keys in named.items() if keys}
    if inputs and all(text.partition("=")[0].isidentifier() for text in inputs) and any("=" in text for text in inputs):
        given["inputs"] = {text.partition("=")[0]: _key(text.split("=", 1)[-1]) for text in inputs}
    return {**given, "labels": False} if no_labels else given


def crossed(by: list[str] | None) -> str | list[str] | None:
    return by[0] if by and len(by) == 1 else by or None


def _key(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def axes_of(texts: list[str] | None) -> int | dict[str, int] | None:
    """Return one batch axis for all inputs and outputs, or one for each of those that are named."""
    parts = [part.rpartition("=") for text in texts or () for part in text.split(",")]
    try:
        axes = {name.strip(): int(axis) for name, _, axis in parts}
    except ValueError:
        axes = {}
    if len(axes) != len(parts) or ("" in axes and len(axes) > 1):
        raise isoeval.DataError("Give --batch-axis once as a number, or once for each input or output as NAME=AXIS.")
    return axes.get("", axes or None)


def page_saver(path: str | None, flag: str = "--html") -> Callable[[Callable[[], str]], None]:
    """Check up front that a report can be written, and return a function that writes it."""
    if path is None:
        return lambda page: None
    from isoeval.reports.pages import templates
    from isoeval.store.files import open_folder

    if flag == "--html":
        templates()
    file = as_path(path, flag, isoeval.DataError)
    if file.is_dir() or not file.parent.is_dir():
        raise isoeval.DataError(f"{flag} {path!r} is not a file in a folder that exists. Give another path.")

    def save(page: Callable[[], str]) -> None:
        open_folder(file.parent, flag, sync=False).put(file.name, page().encode())

    return save
