"""A framework's module as a ``LanguageModel``. It is called with the names that transformers gives its arguments."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

from isoeval.base.closeness import is_low
from isoeval.base.differences import scaled_error
from isoeval.base.errors import IsoevalError, ModelError, UnsupportedError, is_system_failure
from isoeval.base.host import Array, is_float
from isoeval.base.text import first_line
from isoeval.data.roles import Parameters
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Forward, intercepting
from isoeval.models.live import LiveCallee
from isoeval.models.precision import in_float32, in_float64, with_replaced_weights
from isoeval.models.weights import dotted
from isoeval.plugin_api import Format, Layer, OnInput, Pretrained, StoredWeight, Tokenizer, Tokens, Weight
from isoeval.tensors.convert import convert_leaf
from isoeval.tensors.leaves import host_array, shape_of
from isoeval.tensors.on_device import reducing_backend

CACHES = ("past_key_values", "cache", "cache_params", "kv_cache", "past")

Readers = Mapping[str, Callable[[], Array]]


class ModuleModel:
    """Runs a module, or a function with the same arguments.

    Attributes:
        peers: The modules whose precisions decide the rounding of weights that are not given, in float32.
    """

    def __init__(self, callee: LiveCallee, name: str) -> None:
        self._callee, self._name = callee, name
        self._pretrained = callee.pretrained or Pretrained(model=callee.source)
        self._parameters = Parameters.of(callee.signature)
        self.settings, self.context = self._pretrained.settings, self._pretrained.context
        self.peers = [] if callee.module is None else [callee]

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self._pretrained.tokenizer()

    @property
    def has_cache(self) -> bool:
        return self._cache is not None

    @cached_property
    def _cache(self) -> str | None:
        """The argument that takes the cache. A module that passes ``**kwargs`` on is run, to see if it returns one."""
        named = next((name for name in CACHES if name in self._parameters.names), None)
        if named is not None or not self._parameters.any_keyword:
            return named
        ids = np.zeros((1, 2), np.int64)
        with self._callee.session():
            return next(iter(self._call(ids, self._inputs(np.ones_like(ids), 2), {"use_cache": True})[1]), None)

    def _takes(self, name: str) -> bool:
        """Return whether the module names an argument, or was seen to pass those of transformers on."""
        names = self._parameters.names
        return name in names or (name != "cache_position" and self.has_cache and self._cache not in names)

    def logits(self, tokens: Tokens) -> Array:
        return np.asarray(host_array(self.logits_as_computed(tokens)), np.float32)

    def logits_as_computed(self, tokens: Tokens) -> Any:
        """Return ``logits`` in the module's dtype, and on its accelerator if they can be reduced there."""
        ids = np.array([tokens], np.int64)
        options = {"use_cache": False} if "use_cache" in self._parameters.names else {}
        with self._callee.session():
            logits = self._call(ids, self._inputs(np.ones_like(ids), len(tokens)), options, keep=True)[0]
        if logits.shape[1] != len(tokens):
            raise ModelError(
                f"{self._name} gave logits of the shape {tuple(logits.shape)} for {len(tokens)} tokens. "
                "Return each token's."
            )
        return logits[0]

    def greedy(self, prompts: Sequence[Tokens], steps: int) -> Array:
        if len(prompts) > 1 and not self._takes("attention_mask"):
            raise UnsupportedError(f"{self._name} takes no attention_mask.")
        rows, found, cache = [list(prompt) for prompt in prompts], [], None
        # Padding on the left moves the tokens, which only a model that decodes or takes positions has to allow for.
        pads_left = self.has_cache or self._takes("position_ids")
        with self._callee.session():
            for _ in range(steps):
                lengths = np.array([len(row) for row in rows])
                mask = (np.arange(lengths.max()) < lengths[:, None])[:, :: -1 if pads_left else 1].astype(np.int64)
                ids = np.zeros_like(mask)
                ids[mask > 0] = np.concatenate(rows)
                logits, cache = self._step(ids if cache is None else ids[:, -1:], mask, cache)
                found.append(np.array(logits[np.arange(len(rows)), -1 if pads_left else lengths - 1], np.float32))
                rows = [[*row, token] for row, token in zip(rows, found[-1].argmax(-1).tolist(), strict=True)]
        return np.stack(found, 1)

    def _step(self, ids: Array, mask: Array, cache: Any) -> tuple[Array, Any]:
        inputs = self._inputs(mask, ids.shape[1])
        if self._cache is None:
            return self._call(ids, inputs, {})[0], None
        options = {self._cache: cache, **({"use_cache": True} if self._takes("use_cache") else {})}
        logits, caches = self._call(ids, inputs, options)
        if not caches:
            raise ModelError(f"{self._name} takes {self._cache!r} and returns no cache. Return it after the logits.")
        return logits, next(iter(caches.values()))

    def _inputs(self, mask: Array, new: int) -> Kwargs:
        """Return what goes with the last ``new`` tokens. Only a padded batch is told what a model can work out."""
        positions, places = np.maximum(mask.cumsum(1) - 1, 0), np.arange(mask.shape[1])
        inputs = {"attention_mask": mask, "position_ids": positions[:, -new:], "cache_position": places[-new:]}
        required = self._parameters.names[: self._parameters.required]
        return {name: own for name, own in inputs.items() if name in required or (len(mask) > 1 and self._takes(name))}

    def _call(self, ids: Array, inputs: Kwargs, options: Kwargs, keep: bool = False) -> tuple[Any, Kwargs]:
        """Return the logits, and any cache under its name. With ``keep``, a copy of them stays on an accelerator."""
        callee, required = self._callee, self._parameters.names[: self._parameters.required]
        args, kwargs = callee.prepare((ids,), inputs, True)
        kwargs.update({**{name: None for name in CACHES if name in required}, **options})
        try:
            result = callee.function(*args, **kwargs)
        except Exception as cause:
            if isinstance(cause, IsoevalError) or is_system_failure(cause):
                raise
            raise ModelError(
                f"{self._name} failed on {ids.shape[1]} tokens up to the id {ids.max()} with {first_line(cause)}. "
                "Give a causal language model, and a text in its vocabulary."
            ) from cause
        logits, cache = _logits_and_cache(result)
        if keep and len(shape_of(logits) or ()) == 3 and (backend := reducing_backend(logits)):
            return backend.tensors.clone(logits), cache
        if len(shape_of(logits) or ()) != 3 or (array := host_array(logits)) is None:
            raise ModelError(
                f"{self._name} returns no logits of the shape [batch, tokens, vocabulary]. Give a causal language "
                "model, which returns them first or as 'logits'; for other models, use compare."
            )
        return array, cache

    @cached_property
    def _layers(self) -> list[Layer]:
        callee = self._callee
        if callee.module is None or "precision" not in callee.backend.capabilities:
            raise UnsupportedError(f"{self._name} is no module that can be run in float32.")
        return callee.backend.modules.layers(callee.module)

    @cached_property
    def _weights(self) -> dict[str, tuple[str, Any, StoredWeight]]:
        """Each weight's layer, tensor and description."""
        backend, found = self._callee.backend, {}
        for layer in self._layers:
            for role, weight in layer.weights.items():
                if weight.part is None and is_float(dtype := backend.tensors.describe(weight.tensor).dtype):
                    name = dotted(layer.path, role)
                    stored = StoredWeight(name, Format(dtype), partial(_read, weight), partial(_as_stored, weight))
                    found[name] = layer.path, weight.tensor, stored
            for tensor, stored in backend.precision.packed_weights(layer.module) if layer.quantised else ():
                name = dotted(layer.path, stored.name)
                found[name] = layer.path, tensor, StoredWeight(name, stored.format, stored.read)
        return found

    def weights(self, names: Collection[str]) -> dict[str, StoredWeight]:
        own = {name: stored for name, (_, _, stored) in self._weights.items()}
        # A wrapper puts one prefix before every name.
        first = next(iter(names), "")
        prefixes = (name.removesuffix(first) for name in own if first and name.endswith(f".{first}"))
        prefix = next((prefix for prefix in prefixes if all(prefix + name in own for name in names)), "")
        return {name.removeprefix(prefix): stored for name, stored in own.items()}

    def check_tables(self) -> None:
        """Raise if it holds a table in 16 bits that is no weight, since another engine cannot be given that."""
        backend, weights = self._callee.backend, {id(tensor) for _, tensor, _ in self._weights.values()}
        for tensor in backend.precision.tensors_of(self._callee.module):
            if id(tensor) not in weights and is_low(dtype := backend.tensors.describe(tensor).dtype):
                raise UnsupportedError(
                    f"{self._name} has rounded a table, such as RoPE's, to {dtype}, as casting a whole module does. "
                    "Load it with dtype= instead."
                )

    @contextmanager
    def in_float32(self, weights: Readers, on_input: OnInput | None = None) -> Iterator[ModuleModel]:
        callee, running = self._callee, [""]
        readers: dict[int, dict[str, Callable[[], Array]]] = defaultdict(dict)
        for name, (path, tensor, stored) in self._weights.items():
            if name in weights or stored.format.bits:
                readers[id(tensor)][path] = weights.get(name, stored.read)

        def replacement(tensor: Any) -> Any:
            # An embedding and a head that are one tensor here may be two in a file.
            if not (own := readers.get(id(tensor))):
                return None
            values = np.require(own.get(running[-1], next(iter(own.values())))(), np.float32, ["C", "W"])
            return convert_leaf(values, callee.backend, callee.backend.device_of(tensor))

        def around(path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            if on_input is not None and kinds[path] == "linear" and args:
                values = np.asarray(host_array(args[0]))
                values = on_input(dotted(path, "weight"), path, values.reshape(-1, values.shape[-1])).reshape(
                    values.shape
                )
                args = (convert_leaf(values, callee.backend, callee.backend.device_of(args[0])), *args[1:])
            running.append(path)
            try:
                return forward(*args, **kwargs)
            finally:
                running.pop()

        kinds = {layer.path: layer.kind for layer in self._layers if layer.weights or layer.quantised}
        exact = with_replaced_weights(callee, self.peers, replacement)
        with intercepting(callee, [layer for layer in self._layers if layer.path in kinds], around):
            yield self._running(exact)

    def rounding_noise(self, tokens: Tokens) -> float:
        """Return the error of its logits in float32 against those in float64."""
        callees = in_float64(self._callee), *in_float32([self._callee])
        exact, found = (self._running(callee).logits(tokens)[None] for callee in callees)
        return scaled_error(exact, found)

    def _running(self, callee: LiveCallee) -> ModuleModel:
        twin = copy.copy(self)
        twin._callee = callee
        return twin

    def close(self) -> None:
        """Do nothing: the module belongs to the user."""


def _logits_and_cache(result: Any) -> tuple[Any, Kwargs]:
    if shape_of(result) is not None:
        return result, {}
    if isinstance(result, (tuple, list)):
        parts = dict(zip(("logits", CACHES[0]), result, strict=False))
    else:
        parts = dict(result.items() if isinstance(result, Mapping) else getattr(result, "__dict__", {}))
    return parts.get("logits"), {name: parts[name] for name in CACHES if parts.get(name) is not None}


def _read(weight: Weight) -> Array:
    values = np.asarray(weight.read(), np.float32)
    return values.T if weight.transposed else values


def _as_stored(weight: Weight, values: Array) -> Array:
    # A language model's layouts differ from the canonical ones at most by a transposition, which undoes itself.
    return weight.arrange(values.T if weight.transposed else values)
