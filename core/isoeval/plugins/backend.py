"""One backend, whose capabilities load when they are first used."""

from __future__ import annotations

import importlib
import re
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

from isoeval import plugin_api as api
from isoeval.base.errors import BackendError, DeviceError, IsoevalError, UnsupportedError
from isoeval.base.text import summary_of
from isoeval.plugin_api.defaults import is_optional

_T = TypeVar("_T")

CAPABILITIES: dict[str, type] = {}
BORROWED = ("tensors", "devices")


class _Capability(Generic[_T]):
    """An attribute of ``Backend`` that loads the capability of its name, and keeps it."""

    def __init__(self, protocol: Callable[[], _T]) -> None:
        self._protocol: Any = protocol

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, CAPABILITIES[name] = name, self._protocol

    def __get__(self, backend: Backend | None, owner: type) -> _T:
        return cast(_T, self if backend is None else backend._capability(self._name))


class Backend:
    """A backend's capabilities, each a protocol of ``plugin_api``. One that it lacks raises ``UnsupportedError``."""

    tensors = _Capability(api.Tensors)
    devices = _Capability(api.Devices)
    collectives = _Capability(api.Collectives)
    modules = _Capability(api.Modules)
    loaders = _Capability(api.Loaders)
    caching = _Capability(api.Caching)
    runners = _Capability(api.Runners)
    metrics = _Capability(api.Metrics)
    transfers = _Capability(api.Transfers)
    reductions = _Capability(api.Reductions)
    precision = _Capability(api.Precision)
    operations = _Capability(api.Operations)
    gradients = _Capability(api.Gradients)
    sharding = _Capability(api.Sharding)
    language = _Capability(api.Languages)

    def __init__(self, spec: api.BackendSpec, lender: Callable[[], Backend] | None = None) -> None:
        self._spec = spec
        self._lender = lender
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<isoeval backend {self.name!r}>"

    @property
    def name(self) -> str:
        """The name that ``backend=`` and ``convert`` take."""
        return self._spec.name

    @cached_property
    def capabilities(self) -> tuple[str, ...]:
        """The names of the capabilities that it has."""
        return tuple(name for name in CAPABILITIES if name in self._spec.capabilities or self._borrows(name))

    @cached_property
    def tensor_owner(self) -> Backend:
        """The backend whose tensors this one uses: itself, or the one in its spec's ``tensors_from``."""
        return self if self._lender is None else self._lender()

    @property
    def versions(self) -> dict[str, str]:
        """The versions of the backend's required packages that are already imported."""
        modules = {name: sys.modules.get(name) for name in self._spec.requires}
        return {name: str(getattr(module, "__version__", "")) for name, module in modules.items() if module}

    def device_of(self, tensor: Any) -> str:
        """Return the device that holds one of its tensors."""
        return self.devices.device_of(tensor) if "devices" in self.capabilities else "cpu"

    def device(self, device: object, local_rank: int = 0) -> str:
        """Return a device's canonical name, or raise if it is unavailable. A bare ``cuda`` follows ``local_rank``."""
        match = re.fullmatch(r"([a-z_]+)(?::(\d{1,6}))?", str(device).strip().lower())
        there = self.devices.available() if "devices" in self.capabilities else ["cpu"]
        if match:
            kind, number = "cuda" if match[1] == "gpu" else match[1], int(match[2] or 0)
            if match[2] is None and (count := sum(name.startswith(f"{kind}:") for name in there)):
                number = local_rank % count
            name = "cpu" if (kind, number) == ("cpu", 0) else f"{kind}:{number}"
            if name in there:
                return name
        raise DeviceError(
            f"The device {str(device)!r} is not available to the {self.name} backend. Use one of: {', '.join(there)}."
        )

    def _borrows(self, capability: str) -> bool:
        return self._lender is not None and capability in BORROWED and capability not in self._spec.capabilities

    def _capability(self, capability: str) -> Any:
        with self._lock:
            if capability not in vars(self):
                vars(self)[capability] = self._load(capability)
        return vars(self)[capability]

    def _load(self, capability: str) -> Any:
        if self._borrows(capability):
            return getattr(self.tensor_owner, capability)
        if capability not in self._spec.capabilities:
            raise UnsupportedError(
                f"The {self.name} backend has no {capability!r} capability. "
                f"It has: {', '.join(self.capabilities) or 'none'}."
            )
        module, _, attribute = self._spec.capabilities[capability].partition(":")
        try:
            loaded = getattr(importlib.import_module(module), attribute)()
        except IsoevalError:
            raise
        except (Exception, SystemExit) as cause:
            fix = f" To install what it needs: {self._spec.install}" if self._spec.install else ""
            raise BackendError(
                f"The {self.name} backend failed to load its {capability!r} ({summary_of(cause)}).{fix}"
            ) from cause
        return self.completed(loaded, CAPABILITIES[capability], repr(capability))

    def completed(self, loaded: Any, protocol: type, title: str) -> Any:
        """Return one of its objects with the protocol's defaults, or raise if it lacks a member that has none."""
        members = {name: member for name, member in vars(protocol).items() if not name.startswith("_")}
        absent = [name for name in members if not hasattr(loaded, name)]
        if missing := [name for name in absent if not is_optional(members[name])]:
            raise BackendError(
                f"The {title} of the {self.name} backend lacks {', '.join(missing)}. "
                f"See isoeval.plugin_api.{protocol.__name__}."
            )
        defaults = {name: members[name] for name in absent}
        return type(type(loaded).__name__, (_Forwarding,), defaults)(loaded) if defaults else loaded


class _Forwarding:
    """A proxy for a plugin's object. A subclass adds the defaults for the members that the object lacks."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)
