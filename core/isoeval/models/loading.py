"""From a model source to a model."""

from __future__ import annotations

import inspect
import os
from typing import Any

from isoeval.errors import ModelError
from isoeval.models.model import Model
from isoeval.models.weights import devices_of
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import module_backend
from isoeval.ranks.finding import launch_here
from isoeval.references import is_factory, is_reference, referenced
from isoeval.sizes import whole_number
from isoeval.tensors.convert import as_backend


def load_model(
    source: Any,
    *,
    backend: str | Backend | None = None,
    device: object = None,
    threads: int | None = None,
    cast: bool = True,
) -> Model:
    """Return a model that takes tensors of any framework and runs in inference mode.

    Args:
        source: A framework's module or one of its methods, a function, a ``Model``, or a
            ``"file.py:name"`` or ``"package.module:name"`` of one. A named function or class with no required
            parameter is called to build the model.
        backend: The framework whose tensors a plain function takes; NumPy by default.
        device: Where to run. A module that is elsewhere is copied there, and stays where it is.
        threads: The number of threads to compute on, during calls only.
        cast: Whether to cast floating-point inputs to the dtype of the weights, with a warning.

    >>> import numpy as np, torch
    >>> model = load_model(torch.nn.Linear(3, 2))
    >>> model(np.ones((5, 3), "float32")).shape
    torch.Size([5, 2])
    """
    chosen = None if backend is None else as_backend(backend)
    threads = None if threads is None else whole_number(threads, "threads")
    if chosen is not None and device is not None:
        _own_device(chosen, device)
    name = None
    if isinstance(source, (str, os.PathLike)):
        name = os.fsdecode(source)
        source = _build(name)
    elif is_factory(source) and not inspect.signature(source).parameters:
        source = source()
    if isinstance(source, Model):
        _check_backend(source.name, source.backend, chosen)
        if device is None and threads is None and cast:
            return source
        name, chosen, device = source.name, source.backend, source.device if device is None else device
        threads, cast = threads or source._threads, cast and source._cast
        source = source._function
    return _wrap(source, name, chosen, device, threads, cast)


def _build(text: str) -> Any:
    if not is_reference(text):
        if text.endswith(".py"):
            raise ModelError(f"{text!r} names a file but no model in it. Give {text}:name.")
        problem = "is a file or folder" if os.path.exists(text) else "does not exist"
        raise ModelError(
            f"The model {text!r} {problem}. Give file.py:name or package.module:name, "
            "where the name is a model or a function that builds one."
        )
    with referenced(text, ModelError) as found:
        return found() if is_factory(found) else found


def _wrap(
    function: Any, name: str | None, chosen: Backend | None, device: object, threads: int | None, cast: bool
) -> Model:
    shown = name or str(getattr(function, "__qualname__", type(function).__qualname__))
    if inspect.isclass(function):
        raise ModelError(f"{shown!r} is a class. Give an instance, or a function with no parameters that makes one.")
    if not callable(function):
        raise ModelError(
            f"The model{f' {name!r}' if name else ''} is of type {type(function).__qualname__}, "
            "which cannot be called. Give a module, a function, or a function with no parameters that returns one."
        )
    module = function.__self__ if inspect.ismethod(function) else function
    backend = module_backend(module)
    if backend is None:
        backend = chosen or as_backend("numpy")
        if threads is not None and "modules" not in backend.capabilities:
            raise ModelError(f"The {backend.name} backend cannot set the number of threads. Leave threads= out.")
        place = _own_device(backend, "cpu" if device is None else device)
        return Model(function, None, name=shown, backend=backend, device=place, threads=threads, cast=cast)
    _check_backend(shown, backend, chosen)
    if function is module or (function.__name__ == "forward" and backend.modules.unwrap(module) is not module):
        function = module = backend.modules.unwrap(module)
    homes = devices_of(backend, module)
    if any(home.startswith("meta") for home in homes):
        raise ModelError(f"{shown!r} has weights on the meta device, with no values. Load its weights first.")
    place = next(iter(homes), "cpu") if device is None else _own_device(backend, device)
    if device is not None and (homes or ["cpu"]) != [place]:
        moved = backend.modules.copy_to(module, place)
        function, module = moved if function is module else getattr(moved, function.__name__), moved
    return Model(function, module, name=shown, backend=backend, device=place, threads=threads, cast=cast)


def _own_device(backend: Backend, device: object) -> str:
    launch = launch_here()
    return backend.device(device, 0 if launch is None else launch[1].local_rank)


def _check_backend(name: str, own: Backend, chosen: Backend | None) -> None:
    if chosen is not None and chosen is not own:
        raise ModelError(f"{name!r} is a {own.name} model, and cannot run on {chosen.name}. Leave the backend out.")
