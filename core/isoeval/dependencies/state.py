"""A model's tensors and settings, excluding what it mutates as it runs. Resuming a run compares these.

A cache must detect every change, and can afford a false positive. Resuming cannot, and must be fast on any object. So
this traversal reads only the code that the call can reach, skips all that this code writes, and has a budget.
"""

from __future__ import annotations

import argparse
import heapq
import itertools
import marshal
import os
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from functools import partial
from types import FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from isoeval.dependencies.bytecode import code_digest, names_in, nested_code
from isoeval.dependencies.libraries import is_library, module_name
from isoeval.dependencies.objects import UNSET, content_of, is_machinery, is_plain_object, parts_of, reduced, slots_of
from isoeval.dependencies.writes import Write, writes_in
from isoeval.errors import UnsupportedError
from isoeval.plugin_api import Layer
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import module_backend, owner_of
from isoeval.stand_ins import original_of, without_interception
from isoeval.tensors.leaves import is_listlike_array, tensor_backend
from isoeval.text import summary_of

# The budgets count work and not time, so that every process stops at the same place. Layers and weights are free.
_MAX_VALUES = 25_000
_SCALARS_PER_VALUE = 70
_MAX_INSTRUCTIONS = 60_000

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = (dict, MappingProxyType, list, tuple, deque, set, frozenset)
# Where a model came from and where it runs. What was loaded from there counts as weights.
_LOCATION = re.compile(r"(^|_)(path|dir|folder|file|filename|checkpoint|ckpt|device)$")
# Their state moves on as they are used.
_STREAMS = (Iterator, np.random.Generator, np.random.RandomState)
_NEVER_FOLLOWED = {"__init__", "__post_init__", "__setstate__", "__new__", "__module__", "__doc__", "__annotations__"}
_MODE_MATTERS = re.compile("dropout|batchnorm", re.IGNORECASE)


@dataclass(frozen=True)
class ModelState:
    """What a model's results depend on, apart from its code.

    Attributes:
        tensors: All tensors that the model reaches, in an order that is the same in every process.
        settings: For each name of a module's attribute, a digest of its values in all modules.
        unchecked: What could not be read, and why.
    """

    tensors: list[Any]
    settings: dict[str, str]
    unchecked: list[str]


def state_of(function: Callable[..., Any], module: Any | None) -> ModelState:
    """Return the state of a model: a function, or a module or its method."""
    # Code that is found late may write what was found early, so the first walk only learns the code.
    code = _KnownCode()
    _Walk(function, module, code)
    walk = _Walk(function, module, code)
    settings = {name: hasher.hexdigest() for name, hasher in sorted(walk.settings.items())}
    return ModelState(walk.tensors, settings, list(walk.unchecked.values()))


@dataclass
class _KnownCode:
    """The names that the code read so far uses and writes. Writes are keyed by the id of a class, cell or namespace."""

    names: set[str] = field(default_factory=lambda: {"__call__", "__getitem__", "__getattr__", "forward"})
    writes: defaultdict[int | None, dict[str, bool]] = field(default_factory=lambda: defaultdict(dict))
    logs: dict[int, Any] = field(default_factory=dict)
    # What objects gave for copying, since a tokenizer takes long to give it.
    copies: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def note(self, holder: Any, write: Write) -> None:
        names = self.writes[None if holder is None else id(holder)]
        names[write.name] = names.get(write.name, True) and write.by_method

    def is_written(self, holders: Iterable[Any], name: str, value: Any) -> bool:
        for holder in holders:
            by_method = self.writes[None if holder is None else id(holder)].get(name)
            if by_method is not None and (not by_method or issubclass(type(value), _CONTAINERS)):
                return True
        return id(value) in self.logs


class _Place(NamedTuple):
    """Where a value was found.

    Attributes:
        name: The attribute or variable that it is in.
        layer: The module that the value is a setting of. None if it is not a setting, and only its tensors matter.
        breadth: The product of the sizes of the containers around it.
        cls: The class whose method it is.
    """

    name: str
    layer: str | None = None
    breadth: int = 1
    cls: type | None = None


class _Walk:
    def __init__(self, function: Any, module: Any | None, code: _KnownCode) -> None:
        self.tensors: list[Any] = []
        self.settings: defaultdict[str, Any] = defaultdict(xxhash.xxh32)
        self.unchecked: dict[str, str] = {}
        self._model, self._code = module, code
        self._values_left, self._instructions_left = _MAX_VALUES, _MAX_INSTRUCTIONS
        self._seen: dict[tuple[int, Any], tuple[Any, _Place]] = {}
        self._unpackers: dict[Backend, Callable[[Any], Mapping[str, Any] | None]] = {}
        self._namespaces: list[tuple[Any, set[str]]] = []
        self._models = itertools.count()
        self._order = itertools.count()
        # Narrow places come first, so that a long list cannot use up the budget before a setting is read.
        self._pending: list[tuple[int, int, _Place, Any]] = []
        self._push(_Place("model"), [module, function])
        while self._pending:
            _, _, place, value = heapq.heappop(self._pending)
            try:
                self._visit(place, value)
            except Exception as error:  # Looking at an object can run its own code.
                self._skip(place, f"cannot be read ({summary_of(error)})")
            if not self._pending:
                self._open_namespaces()

    def _push(self, place: _Place, values: Iterable[Any]) -> None:
        for value in values:
            if place.layer is not None or type(value) not in _SCALARS:
                heapq.heappush(self._pending, (place.breadth, next(self._order), place, value))

    def _record(self, place: _Place, value: Any) -> None:
        if place.layer is not None:
            # Later versions of the format tell equal objects from identical ones.
            self.settings[place.name].update(marshal.dumps((place.layer, value), 2))

    def _skip(self, place: _Place, reason: str) -> None:
        self.unchecked.setdefault(reason, f"{place.name!r} {reason}")

    def _afford(self, place: _Place, cost: int) -> bool:
        if cost > self._values_left:
            self._skip(place, "holds too many values")
            return False
        self._values_left -= cost
        return True

    def _is_new(self, place: _Place, value: Any, role: Any = None) -> bool:
        if (seen := self._seen.get((id(value), role))) is None:
            self._seen[id(value), role] = value, place
        return seen is None

    def _visit(self, place: _Place, value: Any) -> None:
        cls = type(value)
        if cls in _SCALARS:
            self._record(place, value)
        elif place.layer is not None and isinstance(value, (np.generic, Enum, range)):
            self._record(place, value.name if isinstance(value, Enum) else str(value))
        elif cls is tuple:
            self._container(place, value)
        elif (original := original_of(value)) is not value:
            self._push(place, [original])
        elif backend := tensor_backend(value):
            self._tensor(place, backend, value)
        elif backend := module_backend(value):
            self._modules(place, backend, value)
        elif not isinstance(value, (os.PathLike, Backend)) and id(value) not in self._code.logs:
            self._record(place, _label(value))
            if self._is_new(place, value, role := (place.layer is None, place.cls)):
                self._look_into(place, value)
            else:
                self._record(place, self._seen[id(value), role][1][:2])

    def _look_into(self, place: _Place, value: Any) -> None:
        if isinstance(value, (type, ModuleType)):
            self._add_namespace(value)
        elif isinstance(value, FunctionType):
            self._function(place, value)
        elif isinstance(value, MethodType):
            self._push(place._replace(cls=type(value.__self__)), [value.__func__])
            self._push(_Place(place.name, None, place.breadth), [value.__self__])
        elif (parts := parts_of(value)) is not None:
            if not hasattr(value, "__name__") or hasattr(value, "__wrapped__"):  # Else its label says it all.
                self._push(place, parts)
        elif isinstance(value, _CONTAINERS):
            self._container(place._replace(cls=None), value)
        elif is_listlike_array(value):
            if self._afford(place, value.size // _SCALARS_PER_VALUE):
                self._container(place, value.ravel().tolist())
        elif not (is_machinery(value) or isinstance(value, _STREAMS) or (place.cls and _is_descriptor(value))):
            self._object(place._replace(cls=None), value)

    def _unpacked(self, value: Any) -> Mapping[str, Any] | None:
        """Return a value's parts according to a backend. Ask all, since objects of their libraries have no owner."""
        backend = owner_of(value)
        if backend and backend not in self._unpackers and "caching" in backend.capabilities:
            self._unpackers[backend] = backend.caching.state_of
        return next((state for unpack in self._unpackers.values() if (state := unpack(value)) is not None), None)

    def _tensor(self, place: _Place, backend: Backend, tensor: Any) -> None:
        if not self._is_new(place, tensor) or (place.breadth > 1 and not self._afford(place, 3)):
            return
        try:
            backend.tensors.describe(tensor)
        except UnsupportedError:
            if (parts := self._unpacked(tensor)) is None:
                raise
            self._push(place, parts.values())
        else:
            self.tensors.append(tensor)

    def _modules(self, place: _Place, backend: Backend, module: Any) -> None:
        if (id(module), None) in self._seen or (place.breadth > 1 and not self._afford(place, 10)):
            return
        number = next(self._models)
        for layer in backend.modules.layers(module):
            path = layer.alias or layer.path  # Keras numbers its layers through the whole process.
            name = next((part for part in reversed(path.split(".")) if not part.isdigit()), "") or "class"
            inner = _Place(name, f"{number}:{path}", place.breadth)
            self._push(inner._replace(layer=None), [weight.tensor for weight in layer.weights.values()])
            if layer.module is not None:
                self._record(inner, type(layer.module).__name__)
                if self._is_new(inner, layer.module):
                    self._layer(inner, backend, layer, is_evaluated=module is self._model)
        self._is_new(place, module)

    def _layer(self, place: _Place, backend: Backend, layer: Layer, is_evaluated: bool) -> None:
        module = layer.module
        if "caching" not in backend.capabilities:
            self._skip(_Place("model"), f"has {backend.name} layers, of which only weights and usual settings are read")
            self._attributes(place, module, layer.settings)
            return
        state = self._unpacked(module)
        attributes = dict(backend.caching.settings_of(module, vars(module)) if state is None else state)
        for container in backend.caching.containers:
            members = backend.caching.settings_of(module, attributes.pop(container, {}))
            attributes.update({name: member for name, member in members.items() if not module_backend(member)})
        attributes.pop("training", None)
        # Nothing sets the mode of a module that a plain function calls, unless the function does.
        if not is_evaluated and _MODE_MATTERS.search(layer.operation) and "eval" not in self._code.names:
            self._record(place._replace(name="training"), backend.caching.is_training(module))
        self._attributes(place._replace(name=""), module, without_interception(attributes))

    def _object(self, place: _Place, value: Any) -> None:
        if not self._afford(place, 2):
            return
        cls, module = type(value), module_name(type(value))
        if (state := self._unpacked(value)) is not None:
            self._attributes(place, value, state)
        elif is_plain_object(value) and (hasattr(value, "__dict__") or slots_of(cls)):
            attributes = {name: getattr(value, name, None) for name in slots_of(cls)} | getattr(value, "__dict__", {})
            if isinstance(value, argparse.Namespace):  # It also holds options such as --resume.
                attributes = {name: item for name, item in attributes.items() if name in self._code.names}
            is_record = is_dataclass(value) or isinstance(value, (SimpleNamespace, argparse.Namespace, Mapping))
            # A library's other objects, such as a tokenizer, keep caches and flags among their attributes.
            if callable(value) or not (is_record or "Config" in cls.__name__ or not is_library(module)):
                place = place._replace(layer=None)
            if self._afford(place, len(attributes) // 2):
                self._attributes(place, value, attributes)
        elif hasattr(cls, "__members__"):  # An enum of compiled code.
            self._record(place, str(value))
        else:
            if id(value) not in self._code.copies:
                self._code.copies[id(value)] = value, reduced(value)
            if (copy := self._code.copies[id(value)][1]) is not None:
                self._push(place, [copy])
            elif module.partition(".")[0] not in sys.stdlib_module_names:
                self._skip(place, f"is a {cls.__qualname__}, which cannot be read")

    def _attributes(self, place: _Place, holder: Any, attributes: Mapping[str, Any]) -> None:
        cls = type(holder)
        self._add_namespace(cls)
        inherited = {}
        if place.layer is not None:
            members = {name: vars(base)[name] for base in cls.__mro__[::-1] for name in self._named_in(base)}
            inherited = {name: item for name, item in members.items() if not _is_descriptor(item)}
            inherited.pop("training", None)
        for name, value in sorted({**inherited, **attributes}.items(), key=lambda item: str(item[0])):
            if self._code.is_written((None, *cls.__mro__), name, value):
                continue
            # Two parts name a setting well enough, and keep the manifest small.
            full = place.name if "." in place.name else f"{place.name}.{name}".lstrip(".")
            is_location = _LOCATION.search(str(name)) and (value is None or type(value) is str)
            inner = _Place(full, None if is_location else place.layer, place.breadth)
            if type(value) in _SCALARS:
                self._record(inner, (name, value))
            else:
                self._push(inner, [value])

    def _container(self, place: _Place, container: Collection[Any]) -> None:
        is_mapping = isinstance(container, Mapping)
        # Sorting a key costs as much as reading ten numbers.
        is_sorted = is_mapping or isinstance(container, (set, frozenset))
        work = len(container) * (10 if is_sorted and place.layer is not None else 1)
        self._record(place, len(container))
        if not self._afford(place, 2 + work // _SCALARS_PER_VALUE):
            return
        items = list(container)
        if is_sorted and (place.layer is not None or not is_mapping) and set(map(type, items)) in ({str}, {int}):
            items.sort()  # The order of a set differs between processes, as does that of a dict made from one.
        elif is_sorted and not is_mapping:
            items.sort(key=lambda item: repr(item) if isinstance(item, (*_SCALARS, tuple, Enum)) else _label(item))
        if isinstance(container, Mapping):
            # Not a subclass's own lookup, which may build or load what it gives.
            lookup = partial(dict.__getitem__, container) if isinstance(container, dict) else container.__getitem__
            items += list(map(lookup, items))
        if _SCALARS.issuperset(map(type, items)):
            self._record(place, items)
        elif self._afford(place, len(items)):
            self._push(place._replace(breadth=place.breadth * len(items)), items)
        if (attributes := getattr(container, "__dict__", None)) and attributes is not container:
            self._attributes(place, container, attributes)

    def _function(self, place: _Place, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        is_own = not is_library(scope.get("__name__"))
        if is_own and place.layer is not None:
            self._record(place, code_digest(code))
        if self._is_new(place, code):
            instructions = sum(len(inner.co_code) for inner in nested_code(code)) // 4
            self._instructions_left -= instructions
        if self._instructions_left < 0:
            self._skip(_Place("model"), "reaches too much code")
            return
        for inner in nested_code(code):
            self._code.names.update(inner.co_names, (text for text in inner.co_consts if type(text) is str))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        variables: dict[str, tuple[Any, Any]] = {name: (cell, content_of(cell)) for name, cell in cells.items()}
        if is_own:
            variables.update({name: (scope, scope[name]) for name in names_in(code)[0] if name in scope})
        for write in writes_in(code):
            if write.scope != "variable":
                self._code.note(place.cls if write.scope == "self" else None, write)
            elif write.name in variables:
                holder, value = variables[write.name]
                self._code.note(holder, write)
                if issubclass(type(value), (dict, list, deque, set)):  # A module may hold the same log.
                    self._code.logs[id(value)] = value
        layer = place.layer if is_own else None
        for name, (holder, value) in variables.items():
            if value is UNSET or self._code.is_written([holder], name, value):
                continue
            if holder is scope or layer is None:
                # A decorator's function captures the method that it wraps.
                cls = place.cls if holder is not scope and type(value) is FunctionType else None
                self._push(_Place(name, None, place.breadth, cls), [value])
            else:
                self._push(place, [value])
        self._push(_Place(place.name, layer, place.breadth), [function.__defaults__, function.__kwdefaults__])

    def _named_in(self, namespace: Any) -> set[str]:
        return self._code.names.intersection(vars(namespace)) - _NEVER_FOLLOWED

    def _add_namespace(self, namespace: type | ModuleType) -> None:
        if isinstance(namespace, ModuleType):
            found: list[Any] = [] if is_library(namespace.__name__) else [namespace]
        else:
            standard = sys.stdlib_module_names
            found = [base for base in namespace.__mro__ if module_name(base).partition(".")[0] not in standard]
        self._namespaces += [(one, set()) for one in found if self._is_new(_Place(""), one, "namespace")]

    def _open_namespaces(self) -> None:
        """Add the members of classes, and of the user's Python modules, that are named by the code found so far."""
        for namespace, done in self._namespaces:
            members, cls = vars(namespace), namespace if isinstance(namespace, type) else None
            for name in sorted(self._named_in(namespace) - done):
                done.add(name)
                value = members[name]
                if not self._code.is_written((None, members if cls is None else cls), name, value):
                    self._push(_Place(name, cls=cls), [value])


def _is_descriptor(value: Any) -> bool:
    return any("__get__" in vars(base) for base in type(value).__mro__)


def _label(value: Any) -> str:
    """Return a label for a value's type, without its module, since a script's module name changes when imported."""
    if isinstance(value, (type, FunctionType, ModuleType)) or (callable(value) and parts_of(value)):
        return str(getattr(value, "__name__", ""))
    return type(value).__name__
