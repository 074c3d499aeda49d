"""Rules for runners, on each kind of file that the kit writes."""

from __future__ import annotations

import io
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import isoeval
from isoeval.plugin_api import Array, Runner, RunnerOptions, host_dtype, named_leaves
from isoeval.plugins.registry import registered_specs
from isoeval_conformance.expectations import expect, expect_bits, expect_close, expect_equal, expect_refusal
from isoeval_conformance.inputs import model_inputs, model_outputs, model_weights
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject

_RARE_TYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float64", "complex64")


def _files(subject: Subject, doing: str) -> Iterator[Path]:
    subject.given("the kit's model files")
    for kind, path in subject.model_files.items():
        subject.given(f"{kind}: {doing}")
        yield path


def _load(subject: Subject, source: Any, **options: Any) -> isoeval.Model:
    return isoeval.load_model(source, device=subject.device, **options)


def _expect_result(result: Any, x: Array) -> None:
    expect_close(isoeval.convert(result, "numpy"), model_outputs(model_weights(), x))


def _files_of(subject: Subject, path: Path) -> list[Path]:
    return list(subject.backend.runners.load(path, RunnerOptions()).files)


@rule("RUN-001", "runners", call="isoeval.load_model(file)(x)")
def files_run(subject: Subject) -> None:
    """A file is given to this backend by its ending, and computes what NumPy does, by position and by name."""
    x = model_inputs()
    for path in _files(subject, "5 samples"):
        model = _load(subject, path)
        expect_equal({"backend": model.backend.name}, {"backend": subject.name})
        _expect_result(model(x), x)
        _expect_result(model(**{model.inputs[0].name: x}), x)


@rule("RUN-002", "runners", call="runner.inputs, runner.outputs")
def specifications_are_true(subject: Subject) -> None:
    """What a file states of its input and output is true, and there before it has run."""
    for path in _files(subject, "its inputs and outputs"):
        model = _load(subject, path)
        expect_equal((len(model.inputs), len(model.outputs)), (1, 1))
        for spec, shape in ((model.inputs[0], (5, 2, 3, 3)), (model.outputs[0], (5, 8))):
            stated = spec.shape or shape
            fits = stated[1:] == shape[1:] and (stated[0] == 5 or not isinstance(stated[0], int))
            expect(fits and spec.dtype in (None, "float32"), str(spec), f"float32 {list(shape)}, or a dynamic batch")


@rule("RUN-003", "runners", call="isoeval.load_model(file)(x)")
def results_and_inputs_stay(subject: Subject) -> None:
    """Strided and read-only inputs are read right and stay as they are, and a later run changes no result."""
    x = np.asfortranarray(model_inputs(10))
    x.flags.writeable = False
    for path in _files(subject, "x[::2], then x[1::2], of a read-only array in Fortran order"):
        model = _load(subject, path)
        first, second = model(x[::2]), model(x[1::2])
        _expect_result(first, x[::2])
        _expect_result(second, x[1::2])
        if "tensors" in subject.backend.capabilities:
            view = subject.kit.view(subject.tensor(x), (slice(1, None, 2),))
            state = subject.kit.state(view)
            _expect_result(model(view), x[1::2])
            expect_equal(subject.kit.state(view), state)
            expect_bits(subject.kit.values(view), x[1::2])


@rule("RUN-004", "runners", call="isoeval.evaluate(file, x)")
def any_number_of_samples(subject: Subject) -> None:
    """evaluate gives every sample's outputs, whatever batch size the file has."""
    x = model_inputs(23)
    for path in _files(subject, "23 samples in batches of 7"):
        _expect_result(isoeval.evaluate(path, x, batch_size=7, device=subject.device).read(_output(subject, path)), x)


def _output(subject: Subject, path: Path) -> str:
    return _load(subject, path).outputs[0].name


@rule("RUN-005", "runners", call="isoeval.load_model(bytes)(x)")
def bytes_load(subject: Subject) -> None:
    """A model in one file loads from its bytes, which say whose they are. Text and NumPy's files are not claimed."""
    arrays = io.BytesIO()
    np.savez(arrays, x=np.zeros(3))
    recognises = next(spec for spec in registered_specs() if spec.name == subject.name).recognises
    for kind, data in {"text": b"name,label\n" * 40, "a .npz file": arrays.getvalue()}.items():
        subject.given(f"recognises() of {kind}")
        expect(recognises is None or not recognises(data), "True", "False")
    for path in _files(subject, "its bytes"):
        parts = tuple(file.read_bytes() for file in _files_of(subject, path))
        try:
            model = _load(subject, parts)
        except isoeval.ModelError:
            if len(parts) == 1:
                raise
        else:
            _expect_result(model(model_inputs()), model_inputs())


@rule("RUN-006", "runners", call="isoeval.load_model(file)")
def damaged_files_are_refused(subject: Subject) -> None:
    """If any of a model's files is empty, cut short, foreign or missing, that is a ModelError and no crash."""
    for path in _files(subject, "its files"):
        folder = subject.folder() / "copy"
        shutil.copytree(path.parent, folder)
        files = _files_of(subject, folder / path.name)
        for file in files:
            good = file.read_bytes()
            damages = {"empty": b"", "half": good[: len(good) // 2], "7 bytes short": good[:-7], "text": b"text\n" * 9}
            for text, data in {**damages, "missing": None}.items():
                subject.given(f"{file.name} of {path.name}: {text}")
                file.unlink() if data is None else file.write_bytes(data)
                expect_refusal(isoeval.ModelError, _load, subject, folder / path.name, backend=subject.name)
            file.write_bytes(good)
        subject.given(f"{path.name}, with only the files that its runner lists")
        for other in set(folder.iterdir()) - set(files):
            other.unlink()
        _expect_result(_load(subject, folder / path.name)(model_inputs()), model_inputs())


@rule("RUN-007", "runners", call="isoeval.load_model(file)(x)")
def wrong_inputs_are_refused(subject: Subject) -> None:
    """A wrong name, dtype or shape of an input is an error, after which the model still runs."""
    x = model_inputs()
    for path in _files(subject, "a wrong name, integers, and other shapes"):
        model = _load(subject, path)
        expect_refusal(isoeval.DataError, model, no_such_input=x)
        for wrong in (x.astype("int64"), x[:, :1], x[0, 0]):
            expect_refusal(isoeval.IsoevalError, model, wrong)
        _expect_result(model(x), x)


@rule("RUN-008", "runners", call="model.clone()(x), model.submit(x)")
def clones_run_side_by_side(subject: Subject) -> None:
    """Clones give their own results in their own threads, also after the original is closed, as submit does."""
    batches = np.split(model_inputs(100), 20)
    for path in _files(subject, "two clones on two threads"):
        with _load(subject, path) as model:
            clones, futures = [model.clone(), model.clone()], [model.submit(x) for x in batches[:3]]
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda clone, part: [clone(x) for x in part], clones, (batches[:10], batches[10:])))
        for result, x in zip(
            [*(f.result() for f in futures), *results[0], *results[1]], [*batches[:3], *batches], strict=True
        ):
            _expect_result(result, x)


@rule("RUN-009", "runners", call="isoeval.load_model(file, **options)(x)")
def options_are_obeyed_or_refused(subject: Subject) -> None:
    """Threads and optimisation levels keep the result or are refused, and an unknown option is refused."""
    x = model_inputs()
    for path in _files(subject, "options"):
        expect_refusal(isoeval.ModelError, _load, subject, path, options={"no_such_option": 1})
        for options in ({"threads": 2}, {"optimization": 0}, {"optimization": 3}):
            subject.given(f"{path.name} with {options}")
            model = None
            with suppress(isoeval.ModelError):
                model = _load(subject, path, **options)
            if model is not None:
                _expect_result(model(x), x)


@rule("RUN-010", "runners", call="isoeval.load_model(file, **options)")
def profiles_and_saved_models_are_written(subject: Subject) -> None:
    """A profile is written by the close, and a saved optimised model runs, unless the option is refused."""
    x = model_inputs()
    for path in _files(subject, "profile= and save_optimized="):
        for option in ("profile", "save_optimized"):
            target = subject.folder() / f"written{'.json' if option == 'profile' else path.suffix}"
            try:
                model = _load(subject, path, **{option: target})
            except isoeval.ModelError:
                continue
            with model:
                _expect_result(model(x), x)
            expect(target.is_file() and target.stat().st_size > 100, f"{option}= wrote nothing", "a file")
            if option == "save_optimized":
                _expect_result(_load(subject, target)(x), x)


@rule("RUN-011", "runners", call="isoeval.load_model(file)(z, a)")
def inputs_and_outputs_keep_their_order(subject: Subject) -> None:
    """Two inputs of one shape are told apart by name and by position, and so are two outputs, without gradients."""
    z, a = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")
    subject.given("the kit's files with two inputs")
    for kind, path in subject.kit.two_input_files(subject.folder()).items():
        model = _load(subject, path)
        is_ordered = getattr(subject.backend.runners.load(path, RunnerOptions()), "ordered", True)
        for way, result in {"name": model(a=a, z=z), **({"position": model(z, a)} if is_ordered else {})}.items():
            subject.given(f"{kind}: z - a and 2 * z + a, with the inputs by {way}")
            outputs = list(named_leaves(result).values())
            expect_close(np.stack([isoeval.convert(y, "numpy") for y in outputs]), np.stack([z - a, 2 * z + a]))
            if subject.kit.has("needs_gradient"):
                expect(not any(map(subject.kit.needs_gradient, outputs)), "outputs that need gradients", "none")


@rule("RUN-012", "runners", call="isoeval.load_model(file, threads=count)(x)")
def threads_reach_the_engine(subject: Subject) -> None:
    """The engine computes on the number of threads that was asked for."""

    def run(path: Path, count: int) -> None:
        _load(subject, path, threads=count)(model_inputs())

    threads_used = subject.kit.threads_used
    for path in _files(subject, "threads=1, and threads=3"):
        expect_equal({"threads": [threads_used(partial(run, path, count)) for count in (1, 3)]}, {"threads": [1, 3]})


@rule("RUN-013", "runners", call="runners.load(file, options).run(inputs, None)")
def rare_types_keep_their_bits(subject: Subject) -> None:
    """A file whose input, weight and output have a rare dtype states that dtype, and keeps every bit."""
    subject.given("the kit's typed files")
    values = np.arange(-7, 14).reshape(7, 3) * 5
    arrays = {dtype: values.astype(host_dtype(dtype)) for dtype in _RARE_TYPES}
    files = subject.kit.typed_files({dtype: array[:2].copy() for dtype, array in arrays.items()}, subject.folder())
    for dtype, path in files.items():
        subject.given(f"a file that puts a weight of {dtype} before its input")
        runner = subject.backend.runners.load(path, RunnerOptions())
        expect_equal({spec.dtype or dtype for spec in (*runner.inputs, *runner.outputs)}, {dtype})
        expect_bits(isoeval.convert(_load(subject, path)(arrays[dtype][2:]), "numpy"), arrays[dtype])
        _check_compressed(subject.backend.completed(runner, Runner, "runner"), arrays[dtype])


def _check_compressed(runner: Runner, values: Array) -> None:
    """Check that a runner which calls its weight compressed gives it, and replaces it only in a new runner."""
    for constant in runner.compressed:
        expect_bits(constant.reshape(2, 3), values[:2])
        with suppress(isoeval.UnsupportedError):
            for own, weight in ((runner.with_compressed([-constant]), -values[:2]), (runner, values[:2])):
                (result,) = own.run({runner.inputs[0].name: values[2:]}, None).values()
                expect_bits(result[:2], weight)


@rule("RUN-014", "runners", call="runner.bounds, isoeval.evaluate(file, x)")
def bounds_are_kept(subject: Subject) -> None:
    """A file whose batch axis has bounds states them, and evaluate keeps within them for any number of samples."""
    x = np.arange(60, dtype="float32").reshape(20, 3)
    subject.given("the kit's bounded files")
    for kind, path in subject.kit.bounded_files(subject.folder()).items():
        subject.given(f"{kind}, which takes 3 to 9 samples, and 20 samples in batches of 18")
        runner = subject.backend.runners.load(path, RunnerOptions())
        axis = (runner.inputs[0].shape or (None,))[0]
        expect_equal({"bounds": getattr(runner, "bounds", {}).get(axis)}, {"bounds": range(3, 10)})
        expect_bits(isoeval.evaluate(path, x, batch_size=18, device=subject.device).read(_output(subject, path)), 2 * x)
