"""The commands and their options."""

import os
import sys
from typing import Annotated, Any

import typer

import isoeval
from isoeval.cli import summaries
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


def _option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


def _switch(flag: str, text: str) -> Any:
    return typer.Option(flag, help=text)


_DATA_HELP = "An .npz or .npy file, or a file.py:name that gives the data."
_SIDE_HELP = "A run folder, an .npz or .npy file, or with --data a model file or file.py:name."

Json = Annotated[bool, _switch("--json", "Print the result as JSON.")]
Debug = Annotated[bool, _switch("--debug", "Show the whole traceback of an error.")]
Quiet = Annotated[bool, _switch("--quiet", "Show no progress.")]
BatchSize = Annotated[int | None, _option("--batch-size", "N", "Samples in a batch: a loader's own, else 32.")]
Device = Annotated[str | None, _option("--device", "D", "Where to run: cpu, cuda, cuda:1.")]
Metrics = Annotated[
    list[str] | None,
    _option("--metric", "NAME", "accuracy, top5, mse, mae or module:function, then any ,option=value. Repeatable."),
]
Inputs = Annotated[list[str] | None, _option("--input", "COLUMN", "A column that goes to the model. Repeatable.")]
Labels = Annotated[list[str] | None, _option("--labels", "COLUMN", "The column with the labels. Repeatable.")]
NoLabels = Annotated[bool, _switch("--no-labels", "Take no column for labels.")]
Keep = Annotated[list[str] | None, _option("--keep", "COLUMN", "A column to store beside the outputs. Repeatable.")]
Outputs = Annotated[list[str] | None, _option("--output", "NAME", "An output to store; all by default. Repeatable.")]
AllowGaps = Annotated[bool, _switch("--allow-gaps", "Let the data's index skip numbers.")]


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
    data: Annotated[str, _option("--data", "DATA", _DATA_HELP)],
    out: Annotated[str, _option("--out", "DIR", "A new or empty folder for the run.")],
    metric: Metrics = None,
    batch_size: BatchSize = None,
    format: Annotated[str, typer.Option("--format", metavar="npz|parquet", help="The format of the shards.")] = "npz",
    resume: Annotated[bool, _switch("--resume", "Go on with the run in DIR, and compute only what it lacks.")] = False,
    backend: Annotated[
        str | None, _option("--backend", "NAME", "A file's engine, or whose tensors a function takes.")
    ] = None,
    device: Device = None,
    threads: Annotated[int | None, _option("--threads", "N", "Threads for the model, on each rank.")] = None,
    mode: Annotated[str, typer.Option("--mode", metavar="M", help="eager, compiled or auto.")] = "eager",
    optimization: Annotated[int | None, _option("--optimization", "N", "How far a file is optimised: 0 to 3.")] = None,
    options: Annotated[list[str] | None, _option("--option", "KEY=JSON", "An engine's own option. Repeatable.")] = None,
    nproc: Annotated[int | None, _option("--nproc", "N", "Start this many ranks on this machine.")] = None,
    engine: Annotated[str | None, _option("--engine", "NAME", "The backend whose collectives join the ranks.")] = None,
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
                columns = _columns(inputs, labels, no_labels, keep, outputs)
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
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help=_SIDE_HELP)],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="Likewise.")],
    data: Annotated[str | None, _option("--data", "DATA", _DATA_HELP)] = None,
    tolerance: Annotated[
        list[str] | None,
        _option("--tolerance", "T", "1e-3, bfloat16 or atol=1e-5,rtol=1e-3; or FIELD:T, which is repeatable."),
    ] = None,
    field: Annotated[
        list[str] | None,
        _option("--field", "NAME", "Compare only this field; or pair two, as A=B. Repeatable."),
    ] = None,
    ignore: Annotated[list[str] | None, _option("--ignore", "NAME", "Leave a field out. Repeatable.")] = None,
    equal_nan: Annotated[bool, _switch("--equal-nan", "Accept NaN in the same place on both sides.")] = False,
    no_check_inputs: Annotated[bool, _switch("--no-check-inputs", "Accept runs over different inputs.")] = False,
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
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Say whether two runs or models agree."""
    with guarded(debug or context.obj):
        from isoeval.cli.parsing import parse_fields, parse_tolerances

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
            **_columns(inputs, labels, no_labels, keep, outputs),
        )
    print_result(as_json(summaries.comparison_json(result)) if json else result)
    if not result.passed:
        raise typer.Exit(DIFFERENT)


@app.command()
def show(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="RUN_OR_MODEL_FILE", help="A run folder or a model file.")],
    verify: Annotated[bool, _switch("--verify", "Read every shard, and check it against its checksum.")] = False,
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


def _columns(
    inputs: list[str] | None,
    labels: list[str] | None,
    no_labels: bool,
    keep: list[str] | None,
    outputs: list[str] | None,
) -> dict[str, Any]:
    if labels and no_labels:
        raise isoeval.DataError("--labels and --no-labels contradict each other. Give one.")
    named = {"inputs": inputs, "labels": labels, "keep": keep, "outputs": outputs}
    given = {option: [int(k) if k.isdecimal() else k for k in keys] for option, keys in named.items() if keys}
    return {**given, "labels": False} if no_labels else given


def main() -> None:
    """Run the command line."""
    # As under python -m, so that package.module:name is found in the current folder; but last on the
    # path, so that a folder called torch or paddle does not hide the framework.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    unwind_on_sigterm()
    app(prog_name="isoeval")
