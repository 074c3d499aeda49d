"""The commands and their options."""

import os
import sys
from typing import Annotated, Any, cast

import typer

import isoeval
from isoeval.cli import summaries
from isoeval.cli.options import (
    DATA_HELP,
    SIDE_HELP,
    AllowGaps,
    BatchSize,
    Debug,
    Device,
    Html,
    Inputs,
    Json,
    Keep,
    Labels,
    Metrics,
    NoLabels,
    Outputs,
    Quiet,
    columns_of,
    option,
    switch,
)
from isoeval.cli.shell import DIFFERENT, as_json, guarded, print_result, unwind_on_sigterm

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


@app.command()
def backends(context: typer.Context, json: Json = False, debug: Debug = False) -> None:
    """List the backends, without importing their frameworks."""
    with guarded(debug or context.obj):
        found = isoeval.list_backends()
    print_result(as_json(found) if json else summaries.backends_text(found))


@app.command()
def run(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model file, file.py:name or package.module:name.")],
    data: Annotated[str, option("--data", "DATA", DATA_HELP)],
    out: Annotated[str, option("--out", "DIR", "A new or empty folder for the run.")],
    metric: Metrics = None,
    batch_size: BatchSize = None,
    format: Annotated[str, typer.Option("--format", metavar="npz|parquet", help="The format of the shards.")] = "npz",
    resume: Annotated[bool, switch("--resume", "Go on with the run in DIR, and compute only what it lacks.")] = False,
    backend: Annotated[
        str | None, option("--backend", "NAME", "A file's engine, or whose tensors a function takes.")
    ] = None,
    device: Device = None,
    threads: Annotated[int | None, option("--threads", "N", "Threads for the model, on each rank.")] = None,
    mode: Annotated[str, typer.Option("--mode", metavar="M", help="eager, compiled or auto.")] = "eager",
    optimization: Annotated[int | None, option("--optimization", "N", "How far a file is optimised: 0 to 3.")] = None,
    options: Annotated[list[str] | None, option("--option", "KEY=JSON", "An engine's own option. Repeatable.")] = None,
    nproc: Annotated[int | None, option("--nproc", "N", "Start this many ranks on this machine.")] = None,
    engine: Annotated[str | None, option("--engine", "NAME", "The backend whose collectives join the ranks.")] = None,
    timeout: Annotated[float, typer.Option("--timeout", metavar="S", help="Seconds to wait for another rank.")] = 1800,
    inputs: Inputs = None,
    labels: Labels = None,
    no_labels: NoLabels = False,
    keep: Keep = None,
    outputs: Outputs = None,
    allow_gaps: AllowGaps = False,
    quiet: Quiet = False,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Evaluate a model on data, into a run folder. It also runs under torchrun, Paddle's launcher and mpiexec."""
    code, text = 0, ""
    with guarded(debug or context.obj, lambda: summaries.how_to_resume(out, sys.argv[1:])):
        from isoeval.cli import ranks

        if nproc is not None and ranks.must_launch(nproc):
            code, text = ranks.launch(nproc, engine, backend)
        else:
            group = ranks.join(engine, timeout)
            with group.guard():
                columns = columns_of(inputs, labels, no_labels, keep, outputs)
                loaded: Any = model
                threads = ranks.threads_for(model) if threads is None else threads
                if threads is not None or mode != "eager" or optimization is not None or options:
                    from isoeval.cli.parsing import parse_options

                    more: Any = {
                        "threads": threads,
                        "optimization": optimization,
                        "options": parse_options(options or []),
                    }
                    loaded = isoeval.load_model(model, backend=backend, device=device, mode=mode, **more)
            result = isoeval.evaluate(
                loaded,
                data,
                out=out,
                metrics=metric or (),
                batch_size=batch_size,
                backend=backend,
                device=device,
                group=group,
                format=format,
                resume=resume,
                allow_gaps=allow_gaps,
                progress=not quiet,
                **columns,
            )
            if group.rank == 0:
                text = as_json(summaries.run_json(result)) if json else summaries.run_text(result, out, origin=False)
                text = "" if ranks.hand_to_parent(text) else text
    if text:
        print_result(text)
    raise typer.Exit(code)


@app.command()
def compare(
    context: typer.Context,
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help=SIDE_HELP)],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="Likewise.")],
    data: Annotated[str | None, option("--data", "DATA", DATA_HELP)] = None,
    tolerance: Annotated[
        list[str] | None,
        option("--tolerance", "T", "1e-3, bfloat16 or atol=1e-5,rtol=1e-3; or FIELD:T, which is repeatable."),
    ] = None,
    field: Annotated[
        list[str] | None,
        option("--field", "NAME", "Compare only this field; or pair two, as A=B. Repeatable."),
    ] = None,
    ignore: Annotated[list[str] | None, option("--ignore", "NAME", "Leave a field out. Repeatable.")] = None,
    equal_nan: Annotated[bool, switch("--equal-nan", "Accept NaN in the same place on both sides.")] = False,
    no_check_inputs: Annotated[bool, switch("--no-check-inputs", "Accept runs over different inputs.")] = False,
    metric: Metrics = None,
    batch_size: BatchSize = None,
    device: Device = None,
    inputs: Inputs = None,
    labels: Labels = None,
    no_labels: NoLabels = False,
    keep: Keep = None,
    outputs: Outputs = None,
    allow_gaps: AllowGaps = False,
    quiet: Quiet = False,
    html: Html = None,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Say whether two runs or models agree."""
    with guarded(debug or context.obj):
        from isoeval.cli.parsing import parse_fields, parse_tolerances

        save = summaries.page_saver(html)
        result = isoeval.compare(
            reference,
            candidate,
            data=data,
            tolerance=parse_tolerances(tolerance or []),
            fields=parse_fields(field or [], ignore or []),
            equal_nan=equal_nan,
            check_inputs=not no_check_inputs,
            metrics=metric or (),
            batch_size=batch_size,
            device=device,
            allow_gaps=allow_gaps,
            progress=not quiet,
            **columns_of(inputs, labels, no_labels, keep, outputs),
        )
        save(result)
    print_result(as_json(summaries.comparison_json(result)) if json else result)
    raise typer.Exit(0 if result.passed else DIFFERENT)


@app.command()
def locate(
    context: typer.Context,
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help="A module, as file.py:name.")],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="Likewise.")],
    data: Annotated[str, option("--data", "DATA", DATA_HELP)],
    pair: Annotated[
        list[str] | None, option("--pair", "A=B", "Pair two layers; A= leaves one out. Repeatable.")
    ] = None,
    samples: Annotated[int, typer.Option("--samples", metavar="N", help="The most samples to run.")] = 256,
    sample: Annotated[list[int] | None, option("--sample", "I", "Run only this sample. Repeatable.")] = None,
    tolerance: Annotated[str | None, option("--tolerance", "T", "A larger error for a layer: 1e-3, bfloat16.")] = None,
    batch_size: Annotated[int | None, option("--batch-size", "N", "Samples in a batch: 8 by default.")] = None,
    device: Device = None,
    inputs: Inputs = None,
    labels: Labels = None,
    no_labels: NoLabels = False,
    keep: Keep = None,
    html: Html = None,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Find the layers at which two models part."""
    with guarded(debug or context.obj):
        from isoeval.cli.parsing import parse_pairs, parse_tolerances

        save, limit = summaries.page_saver(html), parse_tolerances([tolerance] if tolerance else [])
        result = isoeval.locate(
            reference,
            candidate,
            data,
            pairs=parse_pairs(pair or []),
            samples=sample or samples,
            tolerance=cast(Any, limit),
            batch_size=batch_size,
            device=device,
            **columns_of(inputs, labels, no_labels, keep, None),
        )
        save(result)
    print_result(as_json(summaries.location_json(result)) if json else result)
    raise typer.Exit(0 if result.passed else DIFFERENT)


@app.command()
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
            text = summaries.run_text(result, path, origin=True) + "\nEvery shard is intact." * verify
            document = {**summaries.run_json(result), "verified": verify}
    print_result(as_json(document) if json else text)


def main() -> None:
    """Run the command line."""
    # As under python -m, so that package.module:name is found in the current folder; but last on the
    # path, so that a folder called torch or paddle does not hide the framework.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    unwind_on_sigterm()
    app(prog_name="isoeval")
