"""``locate``: the entry point, which loads both models, gets the verdict and searches for its cause."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from isoeval.base.closeness import Tolerance, coarsest, parse_tolerance
from isoeval.base.errors import DataError, ModelError
from isoeval.base.host import Array
from isoeval.base.paths import PathLike
from isoeval.base.trees import flatten
from isoeval.comparison.batches import error_of
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.on_device import statistics_beside
from isoeval.comparison.pairing import FieldChoice
from isoeval.comparison.sides import ROLES, Backends, backends_of, title_of
from isoeval.data.classes import Classes
from isoeval.data.options import DataOptions, Preprocess
from isoeval.data.padding import mask_name
from isoeval.data.roles import Key, Keys
from isoeval.data.schema import Step
from isoeval.data.steps import padding_of
from isoeval.locating.backward import with_gradients
from isoeval.locating.converted import locate_in_language_model
from isoeval.locating.effects import Case, Findings
from isoeval.locating.extracting import write_reproducer
from isoeval.locating.operations import Side
from isoeval.locating.results import Location
from isoeval.locating.search import Search
from isoeval.locating.verdict import SEARCHED_SAMPLES, Data, Verdict, judge_batches, judge_running
from isoeval.models.loading import load_model
from isoeval.models.precision import without_tf32
from isoeval.models.spreading import noting_collectives
from isoeval.plugins.registry import language_backend
from isoeval.recording.batches import on_rows_that_fit
from isoeval.recording.folders import Recording, check_empty, is_recording
from isoeval.recording.sides import Running
from isoeval.recording.values import Rule
from isoeval.store.files import open_folder
from isoeval.tensors.axes import BatchAxis
from isoeval.tensors.fingerprint import fingerprint


def locate(
    reference_model: Any,
    candidate_model: Any,
    data: Any = None,
    *,
    backend: Backends = None,
    pairs: Mapping[Any, Any] | None = None,
    samples: int | Iterable[int] | None = None,
    tolerance: float | str | None = None,
    batch_size: int | None = None,
    inputs: Keys | Mapping[str, Key] | None = None,
    labels: Keys | bool | None = None,
    keep: Keys = (),
    device: object = None,
    preprocess: Preprocess | None = None,
    classes: Classes | None = None,
    limit: int | None = None,
    batch_axis: BatchAxis | None = None,
    mask: str | bool | None = None,
    check_float32: bool = True,
    backward: bool = False,
    fields: FieldChoice | None = None,
    check_shapes: bool = True,
    extract: PathLike | None = None,
    model_group: Any = None,
) -> Location:
    """Find the layers and operations at which two models diverge.

    Both are first compared on all samples, as by ``compare``. On the samples that differ most, each candidate layer is
    then run on the reference's input. Neither model is modified.

    Args:
        reference_model: A framework module, a model file, a recording's folder, or a source of one.
        candidate_model: The model to check, in any of the same forms and in any framework.
        data: Anything that ``evaluate`` accepts. Not needed with a recording, which includes its inputs. With a
            GGUF file, a text as for ``compare_lm``.
        backend: As for ``compare``.
        pairs: A map from reference paths to candidate paths, for layers that are not paired automatically. ``*``
            matches one path component, and None skips a layer. A map returned by ``copy_weights`` also works.
        samples: The number of samples to run, or their positions. By default all.
        tolerance: As for ``compare``. A number also raises the relative L2 error allowed per layer.
        batch_size: As for ``evaluate``, and the number of samples to search. That is otherwise 8, or fewer if their
            layers' tensors would take more than 4 GiB.
        inputs: As for ``evaluate``.
        labels: As for ``evaluate``.
        keep: Columns that are not model inputs.
        device: The device to run both models on.
        preprocess: As for ``evaluate``.
        classes: As for ``evaluate``.
        limit: Use only the first ``limit`` samples.
        batch_axis: As for ``evaluate``.
        mask: As for ``compare``.
        check_float32: Whether to compare the layers in float32 if a model computes in lower precision.
        backward: Whether to also compare two modules' gradients and training settings.
        fields: As for ``compare``.
        check_shapes: As for ``compare``.
        extract: A new or empty folder, for a reproducer of the first finding that runs without isoeval.
        model_group: The candidate's, as for ``evaluate``. With a sharded candidate, every rank makes this call.

    >>> import numpy as np, paddle, torch, isoeval
    >>> original = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
    >>> port = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.GELU(approximate=True))
    >>> isoeval.copy_weights(original, port)
    >>> found = locate(original, port, np.ones((2, 4), "float32"))
    >>> found.first, found.findings[0].causes
    ('1', ('approximation none vs tanh',))
    """
    if any(map(_is_language_engines, (reference_model, candidate_model))):
        arguments, defaults = locals(), locate.__kwdefaults__ or {}
        if unused := [name for name in defaults if name != "device" and arguments[name] not in (defaults[name], {})]:
            raise DataError(f"A language model's file is searched on a text, with no {unused[0]}=. Leave it out.")
        return locate_in_language_model(reference_model, candidate_model, data, device)
    stated = None if tolerance is None else parse_tolerance(tolerance)
    if isinstance(stated, Tolerance):
        raise DataError("locate measures a relative error. Give tolerance= as a number or a dtype's name.")
    mask_name(mask)
    folder = None if extract is None else open_folder(extract, "extract", sync=False)
    if folder is not None:
        check_empty(folder)
    sources = reference_model, candidate_model
    named = list(zip(sources, ROLES, backends_of(sources, backend), strict=True))
    sides: list[Side] = [
        Recording(own) if is_recording(own) else Running(load_model(own, backend=name, device=device), role, group)
        for (own, role, name), group in zip(named, (None, model_group), strict=True)
    ]
    are_sharded = [side.module is not None and side.module.lockstep is not None for side in sides]
    is_file = isinstance(sides[0], Running) and sides[0].module is None
    if are_sharded[0] or (are_sharded[1] and (is_file or backward or extract)):
        raise ModelError(
            "A sharded model is searched as the candidate, against an unsharded module or a recording, with no "
            "backward= or extract=. For other pairs, use compare."
        )
    if any(side.module is None for side in sides) and pairs:
        raise DataError("A model file or a recording is paired by its values. Leave pairs= out.")
    if any(side.module is None for side in sides) and backward:
        raise ModelError("A model file or a recording has no backward pass. Give two modules, or leave backward out.")
    fields = fields if fields is None or isinstance(fields, (str, Mapping)) else list(fields)
    running = [side for side in sides if isinstance(side, Running)]
    on_device = statistics_beside(side.callee for side in running)
    criteria = Criteria(stated, fields, check_inputs=False, mask=mask, one_loader=True, on_device=on_device)
    if len(running) < 2:
        search, case, found = _search_with_recording(sides, criteria, data is not None)
    elif data is None:
        raise DataError("Both models have to be run. Give data, or --data; only a recording brings its own.")
    else:
        options = DataOptions.of(
            running[0].callee,
            inputs=inputs,
            labels=labels,
            keep=keep,
            batch_size=batch_size,
            limit=limit,
            batch_axis=batch_axis,
            preprocess=preprocess,
            classes=classes,
            allow_gaps=True,
            peers=[side.callee for side in running],
        )
        with noting_collectives() as collectives:
            verdict = judge_running(running, Data(data, options, samples), criteria, check_float32, check_shapes)
        if collectives and not any(are_sharded):
            raise ModelError("A model communicates with other ranks. Give their process group as model_group=.")
        search = Search(sides, sides[0], pairs or {}, verdict)
        case, found = _search_worst_rows(search, options)
    if backward:
        with without_tf32(search.modules):
            found = with_gradients(found, search.modules, pairs or {}, case)
    result = _location(title_of(*named[0]), title_of(*named[1]), search.verdict, found)
    if folder is not None and not result.passed:
        write_reproducer(folder, search, case, found, str(result))
    return result


def _is_language_engines(source: Any) -> bool:
    """Return whether a source is a language model that no framework runs, such as a GGUF file."""
    backend = language_backend(os.fsdecode(source)) if isinstance(source, (str, os.PathLike)) else None
    return backend is not None and not backend.language.gives_modules


def _search_worst_rows(search: Search, options: DataOptions) -> tuple[Case, Findings]:
    verdict, mask = search.verdict, search.verdict.criteria.mask

    def look(step: Step, free_bytes: float) -> tuple[Case, Findings]:
        case = _case(
            verdict, step, None if mask is False else padding_of(step), math.inf if options.batch_size else free_bytes
        )
        found = search.run(case)
        if case.rule.mask is not None:
            found = found.with_note(f"the layers were compared at the positions that {mask_name(mask)!r} marks")
        return case, found

    sizes = min((side.sizes for side in search.sides if side.sizes), key=len, default=None)
    return on_rows_that_fit(look, verdict.step, verdict.rows[: options.batch_size or SEARCHED_SAMPLES], options, sizes)


def _search_with_recording(sides: Sequence[Side], criteria: Criteria, has_data: bool) -> tuple[Search, Case, Findings]:
    recordings = [side for side in sides if isinstance(side, Recording)]
    step, mask = recordings[0].batch
    if len(recordings) == 2 and _inputs_of(recordings[0]) != _inputs_of(recordings[1]):
        raise DataError("The two recordings were made on different inputs. Record both on the same data and samples.")
    if sizes := next((side.sizes for side in sides if side.sizes and len(step.indices) not in side.sizes), None):
        raise DataError(
            f"The recording has {len(step.indices)} samples, which the file does not take. Record {sizes[0]}."
        )
    verdict = judge_batches(sides, recordings[0], [(step, mask)], criteria, check_float32=False)
    search, case = Search(sides, recordings[0], {}, verdict), _case(verdict, step, mask, math.inf)
    found = search.run(case)
    if has_data:
        found = found.with_note("the recording's own inputs were used, and not the data")
    if mask is not None:
        found = found.with_note("only the positions that the recording's mask marks were compared")
    return search, case, found


def _case(verdict: Verdict, step: Step, mask: Array | None, free_bytes: float) -> Case:
    stated, criteria = verdict.criteria.tolerance, verdict.criteria
    if isinstance(stated, str):  # It says how a side was run, where a number says what the user accepts.
        criteria = dataclasses.replace(criteria, precision=coarsest(stated, criteria.precision or stated))
    rule = Rule(stated if isinstance(stated, float) else 0.0, mask)
    return Case(step, rule, criteria, verdict.comparison.passed, error_of(verdict.comparison), free_bytes)


def _location(reference: str, candidate: str, verdict: Verdict, found: Findings) -> Location:
    result = verdict.comparison
    notes = [*result.notes, *found.notes]
    notes += [f"the two differ on {title}" for title, own in result.shapes.items() if not own.passed]
    return Location(
        reference,
        candidate,
        verdict.samples,
        tuple(found.layers),
        tuple(found.only_reference),
        tuple(found.only_candidate),
        error_of(result),
        None if result.float32 is None else error_of(result.float32),
        tuple(dict.fromkeys(notes)),
        found.ranked,
    )


def _inputs_of(recording: Recording) -> list[str]:
    step = recording.batch[0]
    return sorted(map(fingerprint, flatten((step.args, step.kwargs))[0]))
