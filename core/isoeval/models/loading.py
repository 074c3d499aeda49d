"""``load_model``: build a ``Model`` from a module, a function, a ``file.py:name`` or a model file."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from isoeval.base.errors import DataError, ModelError, UnsupportedError
from isoeval.base.paths import PathLike, as_path, is_url
from isoeval.base.redacting import redacted
from isoeval.base.references import is_factory, is_reference, referenced
from isoeval.base.signatures import signature_of
from isoeval.base.sizes import whole_number
from isoeval.models.callees import Callee
from isoeval.models.deployed import FileCallee
from isoeval.models.dumping import Dump
from isoeval.models.files import Source, as_bytes, backend_for, find_file
from isoeval.models.live import LiveCallee
from isoeval.models.loaded import Callback, LoadedModel
from isoeval.models.model import Model, loaded_of
from isoeval.models.weights import devices_of
from isoeval.plugin_api import Pretrained, RunnerOptions
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import module_backend, opened_by_plugin, owner_of
from isoeval.ranks.finding import own_device_number
from isoeval.tensors.convert import as_backend

Generate = Mapping[str, Any] | bool | None

MODES = ("eager", "compiled", "auto")

_FOR_FILES = ("optimization", "keep_on_device", "profile", "save_optimized")
_ONCE = ("profile", "save_optimized", "dump")


def load_model(
    source: Any,
    *,
    backend: str | Backend | None = None,
    device: object = None,
    threads: int | None = None,
    mode: str = "eager",
    cast: bool = True,
    outputs: str | Iterable[str] | None = None,
    optimization: int | None = None,
    keep_on_device: bool = False,
    options: Mapping[str, Any] | None = None,
    on_start: Callback | None = None,
    on_finish: Callback | None = None,
    profile: PathLike | None = None,
    save_optimized: PathLike | None = None,
    dump: PathLike | None = None,
    generate: Generate = None,
) -> Model:
    """Return a model that takes tensors of any framework and runs in inference mode.

    Args:
        source: A framework's module or one of its methods, a ``paddle.Model``, a function, a ``Model``, or a
            ``"file.py:name"`` or ``"package.module:name"`` of one. A named function or class with no required
            parameter is called to build the model. Or a model file: its path, its folder, or its bytes.
            Or ``"hf:NAME"``, a folder with a ``config.json``, or a server's URL.
        backend: The framework whose tensors a plain function takes, NumPy by default; or a file's engine.
        device: Where to run. A module that is elsewhere is copied there; the original is not moved.
        threads: The number of threads to compute on, during calls only.
        mode: ``"eager"``, ``"compiled"``, or ``"auto"``, which times both and keeps the faster.
        cast: Whether to cast floating-point inputs to the dtype that the model takes, with a warning.
        outputs: The names of the only outputs to return.
        optimization: The engine's optimisation level for a file, from 0 to 3.
        keep_on_device: Whether a file's outputs stay on the device, in the engine's own type.
        options: Engine-specific options for a file, or those of ``from_pretrained``. With a ``mode``
            that compiles, the compiler's options.
        on_start: Called before each call, with the inputs by name.
        on_finish: Called after each call, with the outputs by name.
        profile: A new file for the engine's profile of a model file. It is complete after ``close()``.
        save_optimized: A new file to save the engine's optimised version of a model file to.
        dump: A new or empty folder for a run with each call's inputs and outputs.
        generate: True or the options of generation, for a Hub model or a server to return ``text``.

    >>> import numpy as np, torch
    >>> model = load_model(torch.nn.Linear(3, 2))
    >>> model(np.ones((5, 3), "float32")).shape
    torch.Size([5, 2])
    """
    arguments, defaults = locals(), load_model.__kwdefaults__ or {}
    given = {name: arguments[name] for name in defaults if not _is(arguments[name], defaults[name])}
    name = None
    if options is not None and not isinstance(options, Mapping):
        raise DataError(f"options= takes a dict, not {options!r}.")
    if generate is not None and not isinstance(generate, (bool, Mapping)):
        raise DataError(f"generate= takes True or a dict of options such as max_new_tokens, not {generate!r}.")
    generation = None if generate is None or generate is False else {} if generate is True else dict(generate)
    given.pop("generate", None)
    if isinstance(source, (str, os.PathLike)):
        name = os.fsdecode(source)
        source = _build(name, dict(options or {}) if mode == "eager" else {}, generation)
        if isinstance(source, Pretrained):
            name, generation = redacted(name) if is_url(name) else name, None
            given = {key: value for key, value in given.items() if key != "options" or mode != "eager"}
    elif is_factory(source) and not signature_of(source).parameters:
        source = source()
    if generation is not None:
        raise ModelError("generate= is for hf:NAME, a folder with a config.json or a server's URL. Give one of those.")
    if isinstance(source, Model):
        _check_backend(source.name, loaded_of(source).callee.backend, given.pop("backend", None))
        if "device" in given and _own_device(source.backend, device) == source.device:
            del given["device"]
        if not given:
            return source
        name, (source, earlier) = source.name, loaded_of(source).recipe
        given = {**earlier, **given}
    pretrained = source if isinstance(source, Pretrained) else None
    source = module_within(source if pretrained is None else pretrained.model)
    if inspect.ismethod(source) or not callable(source):
        source = opened_by_plugin("isoeval_adapt_model", model=source) or source
    model = _load(source, name, {**defaults, **given})
    model.callee.pretrained = pretrained
    model.recipe = pretrained or source, {option: value for option, value in given.items() if option not in _ONCE}
    return Model(model)


def module_within(source: Any) -> Any:
    """Unwrap the module from a framework's non-callable trainer object. Return anything else unchanged."""
    backend = None if callable(source) else owner_of(source, "modules")
    if backend is not None and "modules" in backend.capabilities:
        with suppress(AttributeError, TypeError):  # A backend's unwrap need only take modules.
            return backend.modules.unwrap(source)
    return source


def _is(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def _build(text: str, options: dict[str, Any], generate: dict[str, Any] | None) -> Any:
    if (build := opened_by_plugin("isoeval_open_model", name=text, options=options, generate=generate)) is not None:
        built = build()
    elif text.endswith(".py"):
        raise ModelError(f"{text!r} names a file but no model in it. Give {text}:name.")
    elif not is_reference(text) or os.path.exists(text):
        built = text
    else:
        with referenced(text, ModelError) as found:
            built = found() if is_factory(found) else found
    return find_file(os.fsdecode(built)) if isinstance(built, (str, os.PathLike)) else built


def _load(source: Any, name: str | None, given: dict[str, Any]) -> LoadedModel:
    if given["mode"] not in MODES:
        raise DataError(f"mode must be 'eager', 'compiled' or 'auto', not {given['mode']!r}.")
    for option in ("on_start", "on_finish"):
        if given[option] is not None and not callable(given[option]):
            raise DataError(f"{option}= takes a function, not {given[option]!r}.")
    chosen = None if given["backend"] is None else as_backend(given["backend"])
    outputs = given["outputs"]
    if isinstance(outputs, (list, tuple, set)) and not outputs:
        raise ModelError("outputs= is empty. Name at least one, or leave it out for all.")
    given = {
        **given,
        "threads": None if given["threads"] is None else whole_number(given["threads"], "threads"),
        "outputs": None if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs),
        "options": dict(given["options"] or {}),
    }
    file = source if isinstance(source, Path) else as_bytes(source)
    if file is None:
        name = name or str(getattr(source, "__qualname__", type(source).__qualname__))
        callee: Callee = _live(source, name, chosen, given)
    else:
        name = name or f"<{sum(map(len, file)):,} bytes>"  # type: ignore[arg-type]
        callee = _deployed(file, name, chosen, given)
    model = LoadedModel(name, callee, given["mode"], given["on_start"], given["on_finish"])
    model.dump = None if given["dump"] is None else Dump(given["dump"])
    return model


def _deployed(file: Source, name: str, chosen: Backend | None, given: dict[str, Any]) -> FileCallee:
    backend = backend_for(file, name, chosen)
    level, compiles = given["optimization"], given["mode"] != "eager"
    if level is not None and whole_number(level, "optimization", least=0) > 3:
        raise DataError(f"optimization must be 0, 1, 2 or 3, not {level}.")
    options = RunnerOptions(
        device=_own_device(backend, given["device"] or "cpu"),
        threads=given["threads"],
        optimization=level,
        keep_on_device=bool(given["keep_on_device"]),
        profile=_new_file(given["profile"], "profile"),
        save_optimized=_new_file(given["save_optimized"], "save_optimized"),
        engine={} if compiles else given["options"],
    )
    for_compiler = given["options"] if compiles else {}
    return FileCallee(
        file, name, backend, options, cast=given["cast"], chosen=given["outputs"], compiler_options=for_compiler
    )


def _live(function: Any, name: str, chosen: Backend | None, given: dict[str, Any]) -> LiveCallee:
    if inspect.isclass(function):
        raise ModelError(f"{name!r} is a class. Give an instance, or a function with no parameters that makes one.")
    if not callable(function):
        raise ModelError(
            f"The model {name!r} is of type {type(function).__qualname__}, "
            "which cannot be called. Give a module, a function, or a function with no parameters that returns one."
        )
    unusable = [option for option in _FOR_FILES if given[option] is not None and given[option] is not False]
    if given["options"] and given["mode"] == "eager":
        unusable.append("options")
    if unusable:
        raise ModelError(f"{unusable[0]}= is for model files, and {name!r} is not one. Leave it out.")
    device, module = given["device"], function.__self__ if inspect.ismethod(function) else function
    backend = module_backend(module)
    is_wrapped = backend is not None and backend.modules.unwrap(module) is not module
    if backend is None:
        backend, module = chosen or as_backend("numpy"), None
        _ = backend.tensors
        place = _own_device(backend, "cpu" if device is None else device)
    else:
        _check_backend(name, backend, chosen)
        if function is module or (function.__name__ == "forward" and is_wrapped):
            function = module = backend.modules.unwrap(module)
        homes = devices_of(backend, module)
        if any(home.startswith("meta") for home in homes):
            raise ModelError(f"{name!r} has weights on the meta device, with no values. Load its weights first.")
        place = next(iter(homes), "cpu") if device is None else _own_device(backend, device)
        if device is not None and (homes or ["cpu"]) != [place]:
            moved = backend.modules.copy_to(module, place)
            function, module = moved if function is module else getattr(moved, function.__name__), moved
    if given["threads"] is not None:
        _check_threads(backend, given["threads"])
    settings = {"threads": given["threads"], "cast": given["cast"], "chosen": given["outputs"]}
    callee = LiveCallee(function, module, backend, place, compiler_options=given["options"], **settings)
    callee.is_data_parallel = is_wrapped
    return callee


def _check_threads(backend: Backend, count: int) -> None:
    try:
        with backend.modules.threads(count):
            pass
    except UnsupportedError:
        raise ModelError(f"The {backend.name} backend cannot set the number of threads. Leave threads= out.") from None


def _new_file(path: Any, option: str) -> Path | None:
    if path is None:
        return None
    file = as_path(path, option, ModelError)
    if os.path.lexists(file):
        raise ModelError(f"{option}={os.fspath(path)!r} exists already. Give a new file.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as cause:
        raise ModelError(f"{option}={os.fspath(path)!r} cannot be written: {cause.strerror}. Give another.") from None
    return file


def _own_device(backend: Backend, device: object) -> str:
    return backend.device(device, own_device_number())


def takes_tensors_of(backend: Backend, name: str) -> bool:
    """Return whether a name matches a backend. One that borrows tensors also matches their owner, and NumPy."""
    return name == backend.name or (
        backend.tensor_owner is not backend and name in (backend.tensor_owner.name, "numpy")
    )


def _check_backend(name: str, own: Backend, chosen: str | Backend | None) -> None:
    if chosen is not None and not takes_tensors_of(own, as_backend(chosen).name):
        raise ModelError(
            f"{name!r} is a {own.name} model, and cannot run on {as_backend(chosen).name}. Leave the backend out."
        )
