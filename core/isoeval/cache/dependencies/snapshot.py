"""A snapshot of everything that a function or module depends on, except the values of its tensors.

docs/caching.md lists the supported types. An object of any other type is recorded as unknown, never skipped. Changing
the ``words`` that a type produces turns the stored entries into misses.
"""

from __future__ import annotations

import builtins
import enum
import importlib.util
import os
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import Context, ContextVar
from functools import partial
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from isoeval.base.errors import UnsupportedError
from isoeval.base.stand_ins import original_of, without_interception
from isoeval.base.text import summary_of
from isoeval.cache.dependencies.bytecode import code_digest, environment_names, imports_in, names_in
from isoeval.cache.dependencies.counters import Use, is_counter, uses_of_counters
from isoeval.cache.dependencies.libraries import import_with_version, is_library, module_name, package_of, qualified
from isoeval.cache.dependencies.objects import (
    PLAIN,
    UNSET,
    code_of,
    content_of,
    default_of,
    is_constant,
    is_plain_object,
    is_python_object,
    is_stateless,
    kept_by,
    options_of_tokenizer,
    own_attributes,
    parts_of,
    reader_of,
    reduced,
    slots_of,
)
from isoeval.cache.dependencies.watchlist import Watchlist
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import module_backend, owner_of
from isoeval.tensors.leaves import is_listlike_array, tensor_backend

MAX_VALUES = 2_000_000

_CLASS_NOISE = frozenset({"__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"})
_CLASS_NOISE |= {"__annotate__", "__annotate_func__"}  # From Python 3.14 on, annotations are a function.
_CONTAINERS = (dict, MappingProxyType, list, tuple, deque, set, frozenset)


class DependencySnapshot:
    """One traversal from the roots, through attributes, containers, classes, closures and the globals of user code.

    Args:
        ignore: The names or paths of variables and attributes to leave out, and objects to leave out.
        counters: How the code uses the names that may be counters or logs.

    Attributes:
        words: Strings that describe what was found, for hashing, in an order that is the same in every process.
        tensors: The tensors that were found, by backend.
        parameters: The ids of the tensors that are module parameters.
        modules: The frameworks' modules, each with its path and backend.
        packages: The libraries that were reached.
        settings: The value at each path.
        watchlist: What must stay unchanged for this snapshot to be valid.
        unknown: The objects whose state cannot be captured, each with its path.
        unreadable: Why some tensors cannot be read, or None.
        training: The path of a module that is in training mode, if there is one.
        entries: The code of the roots, and of each module's ``forward``.
        helpers: The code of the user's functions that were found.
        codes: The code of all functions and methods that were found.
        names: The names and strings in the user's code.
    """

    def __init__(
        self, roots: Iterable[Any], ignore: Collection[Any] = (), counters: Mapping[str, Collection[Use]] | None = None
    ) -> None:
        self.words: list[str] = []
        self.tensors: dict[Backend, list[Any]] = {}
        self.parameters: set[int] = set()
        self.modules: list[tuple[str, Backend, Any]] = []
        self.packages: set[str] = set()
        self.settings: dict[str, Any] = {}
        self.watchlist = Watchlist()
        self.unknown: list[tuple[str, Any]] = []
        self.unreadable: str | None = None
        self.training: str | None = None
        self.entries: set[CodeType] = set()
        self.helpers: set[CodeType] = set()
        self.codes: set[CodeType] = set()
        self._ignored_names = {item for item in ignore if isinstance(item, str)}
        self._ignored_ids = {id(item) for item in ignore if not isinstance(item, str)}
        self._counters = counters or {}
        self.names: set[str] = set()
        self._namespaces: list[tuple[str, Any, set[str]]] = []
        self._items: dict[int, list[Any]] = {}
        self._events: list[threading.Event] = []
        self._tokenizers: list[tuple[str, Any]] = []
        self._registered: dict[int, bool] = {}
        self._seen: dict[int, tuple[int, Any]] = {}
        self._pending = deque(("", root) for root in roots)
        self.entries.update(code for _, root in self._pending if (code := code_of(root)))
        while self._pending:
            path, value = self._pending.popleft()
            if len(self.words) + len(self._pending) > MAX_VALUES:
                self.unreadable = f"it holds more than {MAX_VALUES:,} values, such as those in {path!r}"
                return
            try:
                self._visit(path, value)
            except Exception as error:  # Looking at an object can run its own code.
                self.unreadable = f"{path!r} cannot be read: {summary_of(error)}".rstrip(".")
            if not self._pending:
                self._open_namespaces()
        self._read_on_request()

    def first_change(self, earlier: DependencySnapshot) -> str | None:
        """Return the first path whose value, or whose container's items, differ from an earlier snapshot's."""
        for path, value in self.settings.items():
            items, before = self._items.get(id(value), ()), earlier._items.get(id(value), ())
            if earlier.settings.get(path, UNSET) is not value or list(map(id, items)) != list(map(id, before)):
                return path
        return None

    def _visit(self, path: str, value: Any) -> None:
        if type(value) in PLAIN:
            self.words.append(hex(value) if type(value) is int else ascii(value))
        elif id(value) in self._ignored_ids:
            self.words.append("ignored")
        elif type(value) is tuple:
            self._add("tuple", path, value)
        elif id(value) in self._seen:
            self.words.append(f"#{self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._visit_new(path, value)

    def _visit_new(self, path: str, value: Any) -> None:
        if backend := tensor_backend(value):
            self._tensor(path, backend, value)
        elif backend := module_backend(value, "caching"):
            self._module(path, backend, value)
        elif isinstance(value, type):
            self._class(path, value)
        elif (original := original_of(value)) is not value:
            self._add("cached", path, [original])
        elif isinstance(value, FunctionType):
            self._function(path, value)
        elif isinstance(value, _CONTAINERS):
            self._container(path, value)
        elif isinstance(value, ModuleType):
            self._note_package(value.__name__)
            self.words.append(qualified(SimpleNamespace(__module__=value.__name__)))
            self._namespaces += [] if is_library(value.__name__) else [(path, value, set())]
        elif (parts := parts_of(value)) is not None:
            self._note_package(module_name(value))
            self._add(qualified(type(value)), path, [*parts, *self._besides_items(value), *self._kept_by(value)])
        else:
            self._object(path, value)

    def _add(self, word: str, path: str, children: Collection[Any]) -> None:
        self.words.append(f"{word}({len(children)})")
        self._pending.extend((path, child) for child in children)

    def _named(self, word: str, path: str, items: Mapping[str, Any], more: Collection[Any] = ()) -> None:
        names = sorted(items, key=str)
        children = [(_joined(path, name), items[name]) for name in names]
        self.settings.update(children)
        self.words.append(f"{word} {names!a}({len(children) + len(more)})")
        self._pending.extend([*children, *((path, value) for value in more)])

    def _note_package(self, module: str) -> None:
        self.packages.add(module.partition(".")[0])

    def _counts(self, path: str, name: str, getter: Callable[[], Any], mark: str = ".") -> bool:
        """Return whether an attribute (or, with an empty ``mark``, a variable) is part of the cache key."""
        if self._ignored_names and not self._ignored_names.isdisjoint((name, _joined(path, name))):
            return False
        if (uses := self._counters.get(f"{mark}{name}")) and is_counter(getter(), uses):
            self.watchlist.binding(lambda: type(getter()))
            return False
        return True

    def _bound(self, path: str, getters: Mapping[str, Callable[[], Any]], mark: str = ".") -> dict[str, Any]:
        """Watch and return the values that are part of the cache key."""
        counted = (name for name, getter in getters.items() if self._counts(path, name, getter, mark))
        return {name: self.watchlist.binding(getters[name]) for name in counted}

    def _attributes(self, path: str, attributes: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Watch and return those of an object's chosen attributes that are part of the cache key."""
        items = {name: chosen[name] for name in chosen if self._counts(path, name, partial(attributes.get, name))}
        self.watchlist.attributes(attributes, tuple(name for name in items if name in attributes))
        return items

    def _tensor(self, path: str, backend: Backend, tensor: Any) -> None:
        try:
            backend.tensors.describe(tensor)
        except UnsupportedError as error:
            self.unreadable = f"{path!r} cannot be read: {error}".rstrip(".")
        else:
            self.words.append(f"{backend.name} tensor")
            self.tensors.setdefault(backend, []).append(tensor)
            if hasattr(tensor, "__dict__"):  # Frameworks keep notes there, so what the code names counts.
                self._namespaces += [(path, tensor, set())]
                if id(tensor) not in self.parameters or not is_library(module_name(type(tensor))):
                    own = self._attributes(path, vars(tensor), own_attributes(tensor))
                    self._named("tensor", path, own, [type(tensor)])

    def _kept_by(self, wrapper: Any) -> list[Any]:
        """Watch and return what a built-in wrapper holds beside its function."""
        if not callable(wrapper) or isinstance(wrapper, (MethodType, enum.Enum)) or not hasattr(wrapper, "__dict__"):
            return []
        own = self._attributes("", vars(wrapper), own_attributes(wrapper))
        self.watchlist.value(lambda: list(map(id, kept_by(wrapper))))
        return [*own.items(), *self._items.setdefault(id(wrapper), kept_by(wrapper))]

    def _module(self, path: str, backend: Backend, module: Any) -> None:
        if "caching" not in backend.capabilities:
            self.unreadable = f"the {backend.name} backend has no 'caching' capability"
            return
        caching = backend.caching
        self.modules.append((path, backend, module))
        self.watchlist.type_of(module)
        # eval() does not reach a module that another holds in a plain list or dict. Its mode is still in the key.
        if (reached := self._registered.get(id(module))) is None:
            reached = not any(path.startswith(f"{outer}." if outer else "") for outer, _, _ in self.modules[:-1])
        if reached and self.training is None and caching.is_training(module):
            self.training = path
        for hooks in caching.hooks_of(module):
            self.watchlist.members(hooks)
        self.entries.update(filter(None, [code_of(backend.modules.forward_of(module))]))
        items = self._attributes(path, vars(module), caching.settings_of(module, without_interception(vars(module))))
        # What is in the framework's own containers has its place in the paths without their names.
        inner = {name: items.pop(name) for name in caching.containers if isinstance(items.get(name), dict)}
        members: dict[str, Any] = {}
        for name, container in inner.items():
            members.update(self._attributes(path, container, container))
            self.watchlist.members(container.keys())
            self.parameters.update(map(id, container.values()) if name == caching.containers[0] else ())
        self.words.append(ascii([list(container) for container in inner.values()]))
        self._registered.update(dict.fromkeys(map(id, members.values()), reached))
        self._named("module", path, {**items, **caching.settings_of(module, members)}, [type(module)])

    def _container(self, path: str, container: Any) -> None:
        if not isinstance(container, (tuple, frozenset)):
            self.watchlist.members(container)
        is_mapping = isinstance(container, Mapping)
        items = [part for pair in container.items() for part in pair] if is_mapping else list(container)
        if isinstance(container, (set, frozenset)):
            items.sort(key=repr)
        self._items[id(container)] = items
        if module_name(type(container)) not in ("builtins", "collections"):
            attributes = getattr(container, "__dict__", container)
            items = [*items, type(container), None if attributes is container else attributes]
        self._add(type(container).__name__, path, [*items, *self._besides_items(container)])

    def _besides_items(self, value: Any) -> list[Any]:
        """Watch and return what a container or one of the user's functions holds in its attributes."""
        if isinstance(value, enum.Enum):
            members = (parts_of(member) or [member] for cls in type(value).__mro__ for member in vars(cls).values())
            functions = (part for parts in members for part in parts if isinstance(part, FunctionType))
            return [type(value)] if any(not is_library(module_name(function)) for function in functions) else []
        if isinstance(value, defaultdict):
            return [self.watchlist.binding(lambda: value.default_factory)]
        if isinstance(value, FunctionType):
            names = vars(value).keys() - {"__wrapped__", "__isabstractmethod__"}
            own = self._attributes("", vars(value), {name: vars(value)[name] for name in sorted(names)})
            return [*own.items()]
        slots = [self.watchlist.binding(partial(getattr, value, name, UNSET)) for name in slots_of(type(value))]
        return [*slots, value.maxlen] if isinstance(value, deque) and value.maxlen is not None else slots

    def _class(self, path: str, cls: type) -> None:
        library, members, methods = is_library(module_name(cls)), {}, []
        self._note_package(module_name(cls))
        for name, member in vars(cls).items():
            functions = [part for part in parts_of(member) or [member] if isinstance(part, FunctionType)]
            self.codes.update(filter(None, map(code_of, functions)))
            methods += [name] if functions else []
            # Of a library's class only what a user may have patched counts.
            own = [function for function in functions if not is_library(function.__globals__.get("__name__"))]
            matters = own or (type(member) in PLAIN if library else not name.startswith(("__", "_abc")) or functions)
            if matters and name not in _CLASS_NOISE and self._counts(path, name, partial(vars(cls).get, name)):
                members[name] = member
        if package_of(cls) not in sys.stdlib_module_names:
            self.watchlist.attributes(vars(cls), tuple(dict.fromkeys([*members, *methods])))
        self._named(qualified(cls), path, members, cls.__bases__)

    def _function(self, path: str, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self.codes.add(code)
        self._note_package(str(scope.get("__name__")))
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        getters: dict[str, Callable[[], Any]] = {name: partial(content_of, cell) for name, cell in cells}
        more = [self.watchlist.binding(partial(getattr, function, name)) for name in ("__defaults__", "__kwdefaults__")]
        if not is_library(scope.get("__name__")):
            self.helpers.add(code)
            self.names.update(names_in(code)[1])
            self.watchlist.binding(partial(getattr, function, "__code__"))
            for name in names_in(code)[0]:
                getter = partial(scope.get, name, UNSET)
                if name in scope:
                    getters[name] = getter
                else:  # A built-in, or a global that may be defined later.
                    self.watchlist.binding(getter)
            more += [*self._besides_items(function), *self._imports(function)]
            self._look_for_dynamic_lookups(path, code, [getter() for getter in getters.values()])
        self._named(f"{qualified(function)} {code_digest(code)}", path, self._bound(path, getters, ""), more)

    def _look_for_dynamic_lookups(self, path: str, code: CodeType, captured: list[Any]) -> None:
        """Note code that finds values by names which it computes, and so does not show what it reaches."""
        variables, names = names_in(code)
        found = [name for name in ("globals", "eval", "exec", "__import__") if name in variables]
        for name in [*found, *(["import_module"] if "import_module" in names else [])]:
            if self._counts(path, name, lambda: None, ""):
                self.unknown.append((name, getattr(builtins, name, importlib.import_module)))
        if "getattr" in variables or "vars" in variables:
            modules = [value for value in captured if isinstance(value, ModuleType) and not is_library(value.__name__)]
            self.names.update(name for module in modules for name in vars(module))

    def _imports(self, function: FunctionType) -> list[Any]:
        """Return what a function imports at run time: a library as its version, and a user module once it is loaded."""
        found = []
        for stated in imports_in(function.__code__):
            name = importlib.util.resolve_name(stated, function.__globals__.get("__package__") or "__main__")
            package = name.partition(".")[0]
            self._note_package(name)
            if not is_library(package):
                found.append(self.watchlist.binding(partial(sys.modules.get, name)))
            elif package not in sys.stdlib_module_names:
                found.append(import_with_version(package))
        return found

    def _open_namespaces(self) -> None:
        """Add the members of the user's Python modules that are named by any code found so far."""
        for path, namespace, done in self._namespaces:
            members = vars(namespace)
            if not done:
                self.watchlist.length(members)
            names = sorted(name for name in self.names - done if name in members and not name.startswith("__"))
            done.update(names, ["__name__"])
            if items := self._bound(path, {name: partial(members.get, name) for name in names}):
                self._named("members", path, items)

    def _read_on_request(self) -> None:
        """Add the state that matters only if user code reads it: events, a tokenizer's options and the environment."""
        for path, tokenizer in self._tokenizers:  # transformers sets the options of the one that it wraps at each call.
            if not path.endswith("._tokenizer") or not self.names.isdisjoint(("_tokenizer", "backend_tokenizer")):
                self.words.append(ascii(self.watchlist.value(partial(options_of_tokenizer, tokenizer))))
        if "is_set" in self.names:
            self.words += [str(self.watchlist.binding(event.is_set)) for event in self._events]
        read = [environment_names(code) for code in self.helpers]
        if None in read:
            self.words.append(ascii(self.watchlist.value(lambda: sorted(os.environ.items()))))
        elif names := sorted({name for own in read for name in own or ()}):
            self.words.append(ascii(self.watchlist.value(lambda: list(map(os.environ.get, names)))))

    def _object(self, path: str, value: Any) -> None:
        cls = type(value)
        if isinstance(value, Backend):
            self.words.append(value.name)
        elif is_stateless(value):
            self.words.append(qualified(cls))
            self._events += [value] if isinstance(value, threading.Event) else []
        elif (read := reader_of(value)) is not None:
            self.words.append(f"{qualified(cls)} {self.watchlist.value(read)!a}")
            self._tokenizers += [(path, value)] if cls.__name__ == "Tokenizer" else []
        elif is_plain_object(value):
            self._python_object(path, value)
        elif is_constant(value) and (state := reduced(value)) is not None:
            self._add("state", path, [cls, state])
        elif is_python_object(value):
            self._python_object(path, value)
        elif isinstance(value, threading.local):  # Each thread has its own __dict__.
            self._named("local", path, self._own_attributes(path, value), [cls])
        elif isinstance(value, ContextVar):
            self._add(
                "context", path, [self.watchlist.binding(partial(value.get, UNSET)), Context().run(default_of, value)]
            )
        elif is_listlike_array(value):
            items = (lambda: list(map(id, value.flat))) if value.dtype == object else value.tolist
            self.watchlist.value(lambda: (value.shape, items()))
            self._add(f"array {value.dtype} {value.shape}", path, [value.ravel().tolist()])
        elif owner_of(value) is not None and package_of(cls) != "numpy":
            advice = f"Cache an eager module or, if no result depends on that state, give ignore={path!r}"
            self.unreadable = f"{path!r} is a {cls.__qualname__}, whose state cannot be read. {advice}"
        else:
            self.unknown.append((path, value))

    def _python_object(self, path: str, value: Any) -> None:
        self.watchlist.type_of(value)
        slots = self._bound(path, {name: partial(getattr, value, name, UNSET) for name in slots_of(type(value))})
        self._named("object", path, {**slots, **self._own_attributes(path, value)}, [type(value)])

    def _own_attributes(self, path: str, value: Any) -> dict[str, Any]:
        if not hasattr(value, "__dict__"):
            return {}
        attributes = self.watchlist.binding(partial(vars, value))
        return self._attributes(path, attributes, without_interception(attributes))


def snapshot_of(roots: Iterable[Any], ignore: Collection[Any] = ()) -> DependencySnapshot:
    """Return a snapshot that leaves out the counters and logs that nothing reads."""
    snapshot = DependencySnapshot(roots, ignore)
    counters = uses_of_counters(snapshot.entries, snapshot.codes)
    # A library may read any attribute of an object that it is given, but no variable of a helper.
    of_helpers = uses_of_counters(snapshot.helpers, snapshot.codes)
    counters.update({name: uses for name, uses in of_helpers.items() if not name.startswith(".")})
    return DependencySnapshot(roots, ignore, counters) if counters else snapshot


def _joined(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)
