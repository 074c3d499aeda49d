"""``isoeval record``: store a model's intermediate values, for ``locate`` in another environment."""

from typing import Annotated

import typer

import isoeval
from isoeval.base.text import printable
from isoeval.cli.options import (
    DATA_HELP,
    BatchAxis,
    Classes,
    Debug,
    Device,
    Inputs,
    Keep,
    Labels,
    Mask,
    NoLabels,
    NoMask,
    Preprocess,
    axes_of,
    columns_of,
    option,
)
from isoeval.cli.shell import guarded, print_result


def record(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="file.py:name, or a model file.")],
    data: Annotated[str, option("--data", "DATA", DATA_HELP)],
    out: Annotated[str, option("--out", "DIR", "A new or empty folder.")],
    weights: Annotated[bool, typer.Option("--weights", help="Store the weights too, for copy_weights.")] = False,
    samples: Annotated[int, typer.Option("--samples", metavar="N", help="The most samples to run.")] = 4,
    backend: Annotated[str | None, option("--backend", "NAME", "A file's engine.")] = None,
    device: Device = None,
    inputs: Inputs = None,
    labels: Labels = None,
    no_labels: NoLabels = False,
    keep: Keep = None,
    preprocess: Preprocess = None,
    classes: Classes = None,
    batch_axis: BatchAxis = None,
    mask: Mask = None,
    no_mask: NoMask = False,
    debug: Debug = False,
) -> None:
    """Store a model's intermediate values on one batch, for locate in another environment."""
    with guarded(debug or context.obj):
        isoeval.record(
            model,
            data,
            out=out,
            weights=weights,
            samples=samples,
            mask=False if no_mask else mask,
            backend=backend,
            device=device,
            preprocess=preprocess,
            classes=classes,
            batch_axis=axes_of(batch_axis),
            **columns_of(inputs, labels, no_labels, keep, None),
        )
        from isoeval.store.files import open_folder

        files = open_folder(out, "--out").files
        size = sum(files.stat(name)[0] for name in files.names())
    print_result(printable(f"Recorded {model} in {out}: {size / 1024**2:,.1f} MiB."))
