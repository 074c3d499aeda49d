"""All that a function or module is made of, apart from the values of its tensors."""

from __future__ import annotations

import sys
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from isoeval.dependencies.bytecode import assigned_in, code_digest, names_in, tallies_in
from isoeval.dependencies.libraries import is_library, module_name, qualified
from isoeval.dependencies.objects import (
    PLAIN,
    UNSET,
    code_of,
    content_of,
    is_plain_object,
    is_plumbing,
    parts_of,
    reduced,
    slots_of,
)
from isoeval.dependencies.watchlist import Watchlist
from isoeval.errors import UnsupportedError
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import module_backend, owner_of
from isoeval.stand_ins import original_of, without_interception
from isoeval.tensors.leaves import tensor_backend
from isoeval.text import summary_of

MAX_VALUES = 2_000_000

_CLASS_NOISE = frozenset({"__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"})

# For each object that cannot be looked into: the object, so that its id stays its own, and a name for it.
Tokens = dict[int, tuple[Any, str]]


class DependencySnapshot:
    """One walk from some roots, through attributes, containers, classes, closures and the globals of users' code.

    Attributes:
        words: What was found, in an order that is the same in every process.
        tensors: The tensors that were found, by backend.
        modules: The frameworks' modules, each with its path and backend.
        watchlist: What has to stay as it is for this snapshot to hold.
        unreadable: Why its tensors cannot all be seen, if they cannot.
        training: The path of a module that is in training mode, if there is one.
        opaque: The path of an object that is known only within this process, if there is one.
        entries: The code of the roots, and of each module's ``forward``.
        codes: The code of all functions and methods that were found.
    """

    def __init__(self, roots: Iterable[Any], tokens: Tokens, ignored: frozenset[str] = frozenset()) -> None:
        self.words: list[str] = []
        self.tensors: dict[Backend, list[Any]] = {}
        self.modules: list[tuple[str, Backend, Any]] = []
        self.watchlist = Watchlist()
        self.unreadable: str | None = None
        self.training: str | None = None
        self.opaque: str | None = None
        self.settings: dict[str, Any] = {}
        self._tokens = tokens
        self._ignored = ignored
        self.entries: set[CodeType] = set()
        self.codes: set[CodeType] = set()
        self._names: set[str] = set()
        self._namespaces: list[tuple[str, ModuleType, set[str]]] = []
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

    def _visit(self, path: str, value: Any) -> None:
        if type(value) in PLAIN:
            self.words.append(hex(value) if type(value) is int else ascii(value))
        elif type(value) is tuple:
            self._add("tuple", [(path, item) for item in value])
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
            self._add("cached", [(path, original)])
        elif isinstance(value, FunctionType):
            self._function(path, value)
        elif isinstance(value, (dict, MappingProxyType, list, tuple, deque, set, frozenset)):
            self._container(path, value)
        elif isinstance(value, ModuleType):
            self.words.append(qualified(SimpleNamespace(__module__=value.__name__)))
            self._namespaces += [] if is_library(value.__name__) else [(path, value, set())]
        elif (parts := parts_of(value)) is not None:
            self._add(qualified(type(value)), [(path, part) for part in parts])
        else:
            self._object(path, value)

    def _add(self, word: str, children: list[tuple[str, Any]]) -> None:
        self.words.append(f"{word}({len(children)})")
        self._pending.extend(children)

    def _named(self, word: str, path: str, items: Mapping[str, Any], more: Iterable[Any] = ()) -> None:
        names = sorted(items, key=str)
        children = [(f"{path}.{name}" if path else str(name), items[name]) for name in names]
        self.settings.update((place, value) for place, value in children)
        self._add(f"{word} {names!a}", [*children, *((path, value) for value in more)])

    def _tensor(self, path: str, backend: Backend, tensor: Any) -> None:
        try:
            backend.tensors.describe(tensor)
        except UnsupportedError as error:
            self.unreadable = f"{path!r} cannot be read: {error}".rstrip(".")
        else:
            self.words.append(f"{backend.name} tensor")
            self.tensors.setdefault(backend, []).append(tensor)

    def _module(self, path: str, backend: Backend, module: Any) -> None:
        if "caching" not in backend.capabilities:
            self.unreadable = f"the {backend.name} backend has no 'caching' capability"
            return
        self.modules.append((path, backend, module))
        # eval() does not reach a module that another holds in a plain list or dict. Its mode is still in the key.
        if (reached := self._registered.get(id(module))) is None:
            reached = not any(path.startswith(f"{outer}." if outer else "") for outer, _, _ in self.modules[:-1])
        if reached and self.training is None and backend.caching.is_training(module):
            self.training = path
        for hooks in backend.caching.hooks_of(module):
            self.watchlist.identity(hooks)
        self.entries.update(filter(None, [code_of(backend.modules.forward_of(module))]))
        items = self._attributes(vars(module), partial(backend.caching.settings_of, module))
        # What is in the framework's own containers has its place in the paths without their names.
        inner = {name: items.pop(name) for name in backend.caching.containers if isinstance(items.get(name), dict)}
        for container in inner.values():
            self.watchlist.identity(container)
        self.words.append(ascii([list(container) for container in inner.values()]))
        members = {name: value for container in inner.values() for name, value in container.items()}
        self._registered.update(dict.fromkeys(map(id, members.values()), reached))
        self._named("module", path, {**items, **backend.caching.settings_of(module, members)}, [type(module)])

    def _attributes(self, attributes: dict[str, Any], choose: Callable[[Any], dict[str, Any]] = dict) -> dict[str, Any]:
        """Watch an object's attributes, and return those that count."""
        items = choose(without_interception(attributes))
        items = {name: items[name] for name in items if f".{name}" not in self._ignored}
        self._watch_attributes(attributes, [name for name in items if name in attributes])
        return items

    def _watch_attributes(self, attributes: Mapping[str, Any], names: list[str]) -> None:
        self.watchlist.attributes(attributes, tuple(names))
        for name in names:
            if tensor_backend(attributes[name]):  # A tensor of one element is == to another that has its value.
                self.watchlist.binding(partial(attributes.get, name))

    def _watch(self, container: Any, values: Iterable[Any]) -> None:
        if any(type(value) not in PLAIN and owner_of(value) for value in values):
            self.watchlist.identity(container)
        else:
            self.watchlist.equality(container)

    def _container(self, path: str, container: Any) -> None:
        is_mapping = isinstance(container, Mapping)
        if not isinstance(container, (tuple, frozenset)):
            self._watch(container, container.values() if is_mapping else container)
        items = [part for pair in container.items() for part in pair] if is_mapping else list(container)
        if isinstance(container, (set, frozenset)):
            items.sort(key=repr)
        if module_name(type(container)) not in ("builtins", "collections"):
            attributes = getattr(container, "__dict__", container)
            items += [type(container), None if attributes is container else attributes]
        self._add(type(container).__name__, [(path, item) for item in items])

    def _class(self, path: str, cls: type) -> None:
        library, members, replaceable = is_library(module_name(cls)), {}, set()
        for name, member in vars(cls).items():
            functions = [part for part in parts_of(member) or [member] if isinstance(part, FunctionType)]
            self.codes.update(filter(None, map(code_of, functions)))
            replaceable.update([name] if functions else [])
            if name in _CLASS_NOISE or f".{name}" in self._ignored:
                continue
            # Of a library's class only what a user may have patched counts.
            own = [function for function in functions if not is_library(function.__globals__.get("__name__"))]
            if own or (type(member) in PLAIN if library else not name.startswith(("__", "_abc")) or functions):
                members[name] = member
        if module_name(cls).partition(".")[0] not in sys.stdlib_module_names:
            self._watch_attributes(vars(cls), [name for name in vars(cls) if name in members or name in replaceable])
        self._named(qualified(cls), path, members, cls.__bases__)

    def _function(self, path: str, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self.codes.add(code)
        self._names.update(() if is_library(scope.get("__name__")) else names_in(code)[1])
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        getters: dict[str, Callable[[], Any]] = {name: partial(content_of, cell) for name, cell in cells}
        if is_library(scope.get("__name__")):
            captured = {name: getter() for name, getter in getters.items()}
        else:
            getters.update({name: partial(scope.get, name, UNSET) for name in names_in(code)[0] if name in scope})
            captured = {n: self.watchlist.binding(get) for n, get in getters.items() if n not in self._ignored}
            self.watchlist.binding(partial(getattr, function, "__code__"))
        defaults = function.__defaults__, function.__kwdefaults__
        self._named(f"{qualified(function)} {code_digest(code)}", path, captured, defaults)

    def _open_namespaces(self) -> None:
        """Add those members of the user's own Python modules that any of the code found so far names."""
        for path, namespace, done in self._namespaces:
            members = vars(namespace)
            names = sorted(n for n in self._names - done if n in members and f".{n}" not in self._ignored)
            done.update(names)
            if names := [name for name in names if not name.startswith("__")]:
                self._named("members", path, {n: self.watchlist.binding(partial(members.get, n)) for n in names})

    def _object(self, path: str, value: Any) -> None:
        cls = type(value)
        if isinstance(value, Backend):
            self.words.append(value.name)
        elif is_plumbing(value):
            self.words.append(qualified(cls))
        elif is_plain_object(value):
            slots = [name for name in slots_of(cls) if f".{name}" not in self._ignored]
            items = {name: self.watchlist.binding(partial(getattr, value, name, UNSET)) for name in slots}
            self._named("object", path, {**items, **self._attributes(getattr(value, "__dict__", {}))}, [cls])
        elif (state := reduced(value)) is not None:
            self._add("state", [(path, cls), (path, state)])
        elif owner_of(value) is not None:
            self.unreadable = f"{path!r} is a {cls.__qualname__}, whose weights cannot be seen. Cache an eager module"
        else:
            self.opaque = f"{path!r}, a {cls.__qualname__}"
            self.words.append(self._tokens.setdefault(id(value), (value, uuid.uuid4().hex))[1])


def snapshot_of(roots: Iterable[Any], tokens: Tokens, read_or_not: bool = False) -> DependencySnapshot:
    """Return a snapshot that leaves out the unread counters and logs of calls, or else all that calls set."""
    snapshot = DependencySnapshot(roots, tokens)
    ignored = tallies_in(snapshot.entries, () if read_or_not else snapshot.codes | snapshot.entries)
    if read_or_not:
        ignored |= {name for code in snapshot.entries for name in assigned_in(code)}
    return DependencySnapshot(roots, tokens, ignored) if ignored else snapshot
