"""``isoeval run``: evaluate a model on data, and write a run folder."""

import shlex
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import isoeval
from isoeval.base.text import counted
from isoeval.cli.options import (
    DATA_HELP,
    AllowGaps,
    BatchAxis,
    BatchSize,
    Classes,
    Debug,
    Device,
    Generate,
    Inputs,
    Json,
    Keep,
    Labels,
    Limit,
    Metrics,
    ModelGroup,
    NoLabels,
    Outputs,
    Overlap,
    Preprocess,
    Quiet,
    axes_of,
    columns_of,
    option,
    switch,
)
from isoeval.cli.shell import as_json, guarded, print_result
from isoeval.reports import summaries


def run(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="hf:NAME, a model file or folder, a URL, or file.py:name.")
    ],
    data: Annotated[str, option("--data", "DATA", DATA_HELP)],
    out: Annotated[str, option("--out", "DIR", "A new or empty folder for the run.")],
    metric: Metrics = None,
    batch_size: BatchSize = None,
    format: Annotated[str, typer.Option("--format", metavar="npz|parquet", help="The format of the shards.")] = "npz",
    resume: Annotated[bool, switch("--resume", "Go on with the run in DIR, and compute only what it lacks.")] = False,
    unchecked: Annotated[bool, switch("--resume-unchecked", "Resume, and compute no stored sample again.")] = False,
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
    preprocess: Preprocess = None,
    classes: Classes = None,
    limit: Limit = None,
    batch_axis: BatchAxis = None,
    outputs: Outputs = None,
    no_outputs: Annotated[
        bool, switch("--no-outputs", "Store no outputs, only the metrics and each sample's share.")
    ] = False,
    allow_gaps: AllowGaps = False,
    quiet: Quiet = False,
    json: Json = False,
    overlap: Overlap = None,
    generate: Generate = None,
    model_group: ModelGroup = None,
    debug: Debug = False,
) -> None:
    """Evaluate a model on data, into a run folder. It also runs under torchrun, Paddle's launcher and mpiexec."""
    code, text = 0, ""
    with guarded(debug or context.obj, lambda: _how_to_resume(out, sys.argv[1:])):
        from isoeval.cli import ranks

        if nproc is not None and ranks.must_launch(nproc):
            code, text = ranks.launch(nproc, engine, backend)
        else:
            group = ranks.join(engine, timeout)
            with group.guard():
                columns = columns_of(inputs, labels, no_labels, keep, outputs)
                if no_outputs and columns.setdefault("outputs", False):
                    raise isoeval.DataError("--output and --no-outputs contradict each other. Give one.")
                loaded: Any = model
                threads = ranks.threads_for(model) if threads is None else threads
                if (
                    threads is not None
                    or mode != "eager"
                    or optimization is not None
                    or options
                    or generate is not None
                ):
                    from isoeval.cli.parsing import parse_generation, parse_options

                    more: Any = {
                        "threads": threads,
                        "optimization": optimization,
                        "options": parse_options(options or []),
                        "generate": parse_generation(generate),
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
                model_group=model_group,
                format=format,
                resume="unchecked" if unchecked else resume,
                allow_gaps=allow_gaps,
                progress=not quiet,
                overlap=overlap,
                preprocess=preprocess,
                classes=classes,
                limit=limit,
                batch_axis=axes_of(batch_axis),
                **columns,
            )
            if group.rank == 0:
                text = (
                    as_json(summaries.run_json(result))
                    if json
                    else summaries.run_text(result, out, origin=False, columns=quiet)
                )
                text = "" if ranks.hand_to_parent(text) else text
    if text:
        print_result(text)
    raise typer.Exit(code)


def _how_to_resume(out: str, arguments: Sequence[str]) -> str:
    """Describe what an interrupted run has saved and how to resume it. Empty if there is nothing to resume."""
    try:
        run = isoeval.open_run(out)
    except isoeval.IsoevalError:
        return ""
    command = shlex.join(
        ["isoeval", *arguments, *([] if {"--resume", "--resume-unchecked"} & set(arguments) else ["--resume"])]
    )
    return f"{counted(len(run), 'sample')} saved in {out}. To go on:\n  {command}"
