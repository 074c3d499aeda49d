"""``isoeval compare``: check whether two runs or models agree."""

from typing import Annotated

import typer

import isoeval
from isoeval.cli.options import (
    DATA_HELP,
    SIDE_HELP,
    AllowGaps,
    AtLeast,
    Backends,
    BatchAxis,
    BatchSize,
    By,
    Classes,
    Debug,
    Device,
    Fields,
    Generate,
    Html,
    Ignore,
    Inputs,
    Json,
    Junit,
    Keep,
    Labels,
    Limit,
    Markdown,
    Mask,
    Metrics,
    ModelGroup,
    NoFloat32,
    NoLabels,
    NoMask,
    NoShapes,
    Outputs,
    Overlap,
    Preprocess,
    Quiet,
    axes_of,
    columns_of,
    crossed,
    option,
    page_saver,
    switch,
)
from isoeval.cli.shell import DIFFERENT, as_json, guarded, print_result
from isoeval.reports import summaries


def compare(
    context: typer.Context,
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help=SIDE_HELP)],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="Likewise.")],
    data: Annotated[str | None, option("--data", "DATA", DATA_HELP)] = None,
    tolerance: Annotated[
        list[str] | None,
        option("--tolerance", "T", "1e-3, bfloat16, cosine=0.99 or atol=1e-5,rtol=1e-3; or FIELD:T, repeatable."),
    ] = None,
    field: Fields = None,
    ignore: Ignore = None,
    equal_nan: Annotated[bool, switch("--equal-nan", "Accept NaN in the same place on both sides.")] = False,
    no_check_inputs: Annotated[bool, switch("--no-check-inputs", "Accept runs over different inputs.")] = False,
    max_drop: Annotated[
        list[str] | None, option("--max-drop", "METRIC=D", "Judge by this metric, which may drop by D. Repeatable.")
    ] = None,
    at_least: AtLeast = None,
    by: By = None,
    metric: Metrics = None,
    batch_size: BatchSize = None,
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
    outputs: Outputs = None,
    allow_gaps: AllowGaps = False,
    quiet: Quiet = False,
    html: Html = None,
    markdown: Markdown = None,
    junit: Junit = None,
    json: Json = False,
    overlap: Overlap = None,
    generate: Generate = None,
    mask: Mask = None,
    no_mask: NoMask = False,
    no_check_float32: NoFloat32 = False,
    no_check_shapes: NoShapes = False,
    model_group: ModelGroup = None,
    debug: Debug = False,
) -> None:
    """Check whether two runs or models agree."""
    with guarded(debug or context.obj):
        from isoeval.cli.parsing import parse_backends, parse_fields, parse_generation, parse_limits, parse_tolerances
        from isoeval.reports.comparison import report

        save, save_markdown, save_junit = (
            page_saver(html),
            page_saver(markdown, "--markdown"),
            page_saver(junit, "--junit"),
        )
        result = isoeval.compare(
            reference,
            candidate,
            data=data,
            tolerance=parse_tolerances(tolerance or []),
            fields=parse_fields(field or [], ignore or []),
            equal_nan=equal_nan,
            check_inputs=not no_check_inputs,
            max_drop=parse_limits(max_drop or [], "--max-drop"),
            at_least=parse_limits(at_least or [], "--at-least"),
            by=crossed(by),
            mask=False if no_mask else mask,
            check_float32=not no_check_float32,
            check_shapes=not no_check_shapes,
            metrics=metric or (),
            batch_size=batch_size,
            backend=parse_backends(backend or []),
            device=device,
            allow_gaps=allow_gaps,
            progress=not quiet,
            overlap=overlap,
            model_group=model_group,
            generate=parse_generation(generate),
            preprocess=preprocess,
            classes=classes,
            limit=limit,
            batch_axis=axes_of(batch_axis),
            **columns_of(inputs, labels, no_labels, keep, outputs),
        )
        save(result.to_html)
        save_markdown(result.to_markdown)
        save_junit(result.to_junit)
    print_result(as_json(summaries.comparison_json(result)) if json else report(result, with_speed=True))
    raise typer.Exit(0 if result.passed else DIFFERENT)
