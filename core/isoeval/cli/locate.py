"""``isoeval locate``: find the layers and operations at which two models diverge."""

from typing import Annotated, Any, cast

import typer

import isoeval
from isoeval.cli.options import (
    DATA_HELP,
    Backends,
    BatchAxis,
    Classes,
    Debug,
    Device,
    Fields,
    Html,
    Ignore,
    Inputs,
    Json,
    Keep,
    Labels,
    Limit,
    Mask,
    ModelGroup,
    NoFloat32,
    NoLabels,
    NoMask,
    NoShapes,
    Preprocess,
    axes_of,
    columns_of,
    option,
    page_saver,
)
from isoeval.cli.shell import DIFFERENT, as_json, guarded, print_result
from isoeval.reports import summaries


def locate(
    context: typer.Context,
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help="file.py:name, a model file, or a recording.")],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="Likewise.")],
    data: Annotated[str | None, option("--data", "DATA", DATA_HELP)] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Compare the gradients too.")] = False,
    pair: Annotated[
        list[str] | None, option("--pair", "A=B", "Pair two layers; A= leaves one out. Repeatable.")
    ] = None,
    samples: Annotated[int | None, option("--samples", "N", "Run only the first N samples.")] = None,
    sample: Annotated[list[int] | None, option("--sample", "I", "Run only this sample. Repeatable.")] = None,
    tolerance: Annotated[str | None, option("--tolerance", "T", "A larger error to accept: 1e-3, bfloat16.")] = None,
    batch_size: Annotated[int | None, option("--batch-size", "N", "Samples in a batch, and to search.")] = None,
    extract: Annotated[str | None, option("--extract", "DIR", "Write a reproducer of the first finding.")] = None,
    field: Fields = None,
    ignore: Ignore = None,
    backend: Backends = None,
    device: Device = None,
    inputs: Inputs = None,
    labels: Labels = None,
    no_labels: NoLabels = False,
    keep: Keep = None,
    preprocess: Preprocess = None,
    classes: Classes = None,
    limit: Limit = None,
    batch_axis: BatchAxis = None,
    html: Html = None,
    json: Json = False,
    mask: Mask = None,
    no_mask: NoMask = False,
    no_check_float32: NoFloat32 = False,
    no_check_shapes: NoShapes = False,
    model_group: ModelGroup = None,
    debug: Debug = False,
) -> None:
    """Find the layers and operations at which two models diverge."""
    with guarded(debug or context.obj):
        from isoeval.cli.parsing import parse_backends, parse_fields, parse_pairs, parse_tolerances

        save, largest = page_saver(html), parse_tolerances([tolerance] if tolerance else [])
        result = isoeval.locate(
            reference,
            candidate,
            data,
            pairs=parse_pairs(pair or []),
            samples=sample or samples,
            tolerance=cast(Any, largest),
            mask=False if no_mask else mask,
            check_float32=not no_check_float32,
            backward=backward,
            fields=parse_fields(field or [], ignore or []),
            check_shapes=not no_check_shapes,
            extract=extract,
            model_group=model_group,
            batch_size=batch_size,
            backend=parse_backends(backend or []),
            device=device,
            preprocess=preprocess,
            classes=classes,
            limit=limit,
            batch_axis=axes_of(batch_axis),
            **columns_of(inputs, labels, no_labels, keep, None),
        )
        save(result.to_html)
    print_result(as_json(summaries.location_json(result)) if json else result)
    raise typer.Exit(0 if result.passed else DIFFERENT)
