"""Detecting a model's compute precision, and running it in a higher one or with a lower precision simulated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from isoeval.base.closeness import PRECISIONS, coarsest, is_low, is_rounding_of
from isoeval.base.errors import IsoevalError, UnsupportedError
from isoeval.base.host import is_float
from isoeval.base.numerics import recorded_precision
from isoeval.base.trees import flatten, map_leaves
from isoeval.models.callees import Args, Callee, Casts, Kwargs
from isoeval.models.intercepting import Forward, attributes_kept, distinct_layers, intercepting, run_around
from isoeval.models.live import LiveCallee
from isoeval.models.weights import weights_of
from isoeval.plugins.backend import Backend
from isoeval.tensors.convert import convert_leaf
from isoeval.tensors.leaves import tensor_backend

FULL = "float32"


def stated_precision(callee: Callee) -> str:
    """Return the precision that a run of a model would record."""
    return recorded_precision({**callee.numerics(), "device": callee.device})


def observed_precision(callee: LiveCallee, args: Args, kwargs: Kwargs) -> str:
    """Return the lowest-precision dtype that a module's layers output, which reveals autocast in its own code."""
    found = {FULL}

    def watch(path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        result = forward(*args, **kwargs)
        with suppress(IsoevalError):
            found.update(_dtype_of(leaf) for leaf in flatten(result)[0])
        return result

    run_around(callee, distinct_layers(callee.backend.modules.layers(callee.module)).values(), watch, args, kwargs)
    return coarsest(*found)


def in_float32(callees: Sequence[LiveCallee]) -> list[LiveCallee]:
    """Return the modules set to compute in float32, with all weights rounded to the lowest precision among them."""
    stand_ins = _StandIns(callees)
    return [_InFloat32(callee, partial(stand_ins.of, callee.backend), None) for callee in callees]


def with_replaced_weights(
    callee: LiveCallee, peers: Sequence[LiveCallee], replaced: Callable[[Any], Any]
) -> LiveCallee:
    """Return one of ``in_float32(peers)``, which uses ``replaced(tensor)`` for a tensor unless that is None."""
    stand_ins = _StandIns(peers)

    def stand_in(tensor: Any) -> Any:
        return stand_ins.of(callee.backend, tensor) if (other := replaced(tensor)) is None else other

    return _InFloat32(callee, stand_in, None)


def in_float64(callee: LiveCallee) -> LiveCallee:
    """Return a module set to compute in float64, on the inputs that it gets in float32."""
    backend, layers = callee.backend, callee.backend.modules.layers(callee.module)

    def widened(leaf: Any) -> Any:
        is_own = tensor_backend(leaf) is backend.tensor_owner and is_float(_dtype_of(leaf))
        return backend.precision.cast(leaf, "float64") if is_own else leaf

    def call(*args: Any, **kwargs: Any) -> Any:
        with attributes_kept(layers), intercepting(callee, (), None), backend.precision.in_float64(callee.module):
            return callee.function(*map_leaves(widened, args), **map_leaves(widened, kwargs))

    return (in_float32([callee])[0] if is_low(stated_precision(callee)) else callee).with_function(call)


@contextmanager
def without_tf32(callees: Sequence[LiveCallee]) -> Iterator[None]:
    """Have the modules' frameworks compute float32 in float32, where they can be told to."""
    with ExitStack() as stack:
        for backend in dict.fromkeys(callee.backend for callee in callees):
            if "precision" in backend.capabilities:
                stack.enter_context(backend.precision.without_tf32())
        yield


def with_rounding(callees: Sequence[LiveCallee], precision: str) -> LiveCallee:
    """Return the first module with its weights, its inputs and each layer's outputs rounded to a precision.

    This approximates the error of computing in that precision, without needing kernels for it.
    """
    dtype = "float16" if precision == "tf32" else precision  # The two have the same digits.
    return _InFloat32(callees[0], partial(_StandIns(callees, dtype).of, callees[0].backend), dtype)


class _StandIns:
    """Supplies replacement tensors in float32 or better, so that two that differ only by rounding become equal."""

    def __init__(self, callees: Sequence[LiveCallee], *dtypes: str) -> None:
        self._saved = {id(w.tensor) for c in callees for w in weights_of(c.backend, c.module).values()}
        self._halves: dict[tuple[int, ...], list[Any]] = defaultdict(list)
        # A table that is not saved often stays in float32 beside narrow weights, and may be no buffer in the port.
        low: dict[bool, set[str]] = {True: set(dtypes), False: set()}
        for callee in callees:
            for tensor in callee.backend.precision.tensors_of(callee.module):
                if is_low(dtype := _dtype_of(tensor)):
                    low[id(tensor) in self._saved].add(dtype)
                if dtype == "bfloat16":
                    self._halves[callee.backend.tensors.describe(tensor).shape].append(tensor)
        self._dtypes = {saved: sorted(found, key=PRECISIONS.__getitem__) for saved, found in low.items()}
        self._twins: dict[int, Any] = {}

    def of(self, backend: Backend, tensor: Any) -> Any:
        if not is_float(dtype := _dtype_of(tensor)):
            return tensor
        dtypes = self._dtypes[id(tensor) in self._saved]
        if dtype == "float16" and (twin := self._twin(backend, tensor)) is not None:
            tensor = convert_leaf(twin, backend, backend.device_of(tensor))
        return _rounded(backend, tensor, *dtypes)

    def _twin(self, backend: Backend, tensor: Any) -> Any:
        """Find the bfloat16 version of a float16 weight, since rounding twice, through float16, gives other values."""
        if id(tensor) not in self._twins and (others := self._halves.get(backend.tensors.describe(tensor).shape)):
            own = backend.tensors.to_host(tensor)
            arrays = ((other, owner.tensors.to_host(other)) for other in others if (owner := tensor_backend(other)))
            self._twins[id(tensor)] = next((other for other, array in arrays if is_rounding_of(own, array)), None)
        return self._twins.get(id(tensor))


class _SilentCasts(Casts):
    def note(self, dtype: str, wanted: str, whose: str) -> None:
        """Do not record or warn: these casts are internal."""


class _InFloat32(LiveCallee):
    """Runs a shared module in float32, and restores the module after each call."""

    def __init__(self, callee: LiveCallee, stand_in: Callable[[Any], Any], rounding: str | None) -> None:
        vars(self).update(vars(callee))
        self.casts, self.function = _SilentCasts(), partial(self._call, callee.function)
        self._layers = list(distinct_layers(self.backend.modules.layers(self.module)).values())
        self._stand_in, self._rounding = stand_in, rounding

    @contextmanager
    def session(self) -> Iterator[None]:
        with super().session():
            self._floats = {FULL if is_low(dtype) else dtype for dtype in self._floats}
            yield

    def _call(self, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        around = None if self._rounding is None else self._round
        with (
            attributes_kept(self._layers),
            intercepting(self, self._layers, around),
            self.backend.precision.in_float32(self.module, self._stand_in),
        ):
            if around is None:
                return function(*args, **kwargs)
            return around("", function, *map_leaves(self._rounded, (args, kwargs)))

    def _round(self, path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        return map_leaves(self._rounded, forward(*args, **kwargs))

    def _rounded(self, leaf: Any) -> Any:
        is_own = tensor_backend(leaf) is self.backend.tensor_owner and is_float(_dtype_of(leaf))
        return _rounded(self.backend, leaf, str(self._rounding)) if is_own else leaf


def _rounded(backend: Backend, tensor: Any, *dtypes: str) -> Any:
    """Return a tensor's values rounded to some dtypes in turn, as float32 unless it is float64."""
    own = _dtype_of(tensor)
    for dtype in (*dtypes, FULL if is_low(own) else own):
        tensor = tensor if _dtype_of(tensor) == dtype else backend.precision.cast(tensor, dtype)
    return tensor


def _dtype_of(value: Any) -> str:
    backend = tensor_backend(value)
    with suppress(UnsupportedError):
        return "" if backend is None else backend.tensors.describe(value).dtype
    return ""
