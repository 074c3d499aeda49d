"""One backend, whose capabilities load when they are first used."""

from __future__ import annotations

import importlib
import re
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

from isoeval.base.errors import BackendError, DeviceError, IsoevalError, UnsupportedError
from isoeval.base.text import summary_of
from isoeval.plugin_api import (
    BackendSpec,
    Caching,
    Collectives,
    Devices,
    Gradients,
    Loaders,
    Metrics,
    Modules,
    Operations,
    Precision,
    Reductions,
    Runners,
    Tensors,
    Transfers,
)
from isoeval.plugin_api.defaults import is_optional

CAPABILITIES: dict[str, type] = {
    "tensors": Tensors,
    "devices": Devices,
    "collectives": Collectives,
    "modules": Modules,
    "loaders": Loaders,
    "caching": Caching,
    "runners": Runners,
    "metrics": Metrics,
    "transfers": Transfers,
    "reductions": Reductions,
    "precision": Precision,
    "operations": Operations,
    "gradients": Gradients,
}
BORROWED = ("tensors", "devices")


class Backend:
    """A backend's capabilities. Accessing one that it lacks raises ``UnsupportedError``."""

    def __init__(self, spec: BackendSpec, lender: Callable[[], Backend] | None = None) -> None:
        self._spec = spec
        self._lender = lender
        self._loaded: dict[str, Any] = {}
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

    @cached_property
    def tensors(self) -> Tensors:
        """The ``tensors`` capability: copies to and from the host, cloning and hashing."""
        return cast(Tensors, self._capability("tensors"))

    @cached_property
    def devices(self) -> Devices:
        """The ``devices`` capability: listing devices and moving tensors."""
        return cast(Devices, self._capability("devices"))

    @property
    def collectives(self) -> Collectives:
        """The ``collectives`` capability: process groups."""
        return cast(Collectives, self._capability("collectives"))

    @cached_property
    def modules(self) -> Modules:
        """The ``modules`` capability: running and inspecting models."""
        return cast(Modules, self._capability("modules"))

    @property
    def loaders(self) -> Loaders:
        """The ``loaders`` capability: data loaders."""
        return cast(Loaders, self._capability("loaders"))

    @cached_property
    def caching(self) -> Caching:
        """The ``caching`` capability: what a cache needs to know about modules."""
        return cast(Caching, self._capability("caching"))

    @property
    def runners(self) -> Runners:
        """The ``runners`` capability: loading and running model files."""
        return cast(Runners, self._capability("runners"))

    @property
    def metrics(self) -> Metrics:
        """The ``metrics`` capability: metric objects."""
        return cast(Metrics, self._capability("metrics"))

    @cached_property
    def transfers(self) -> Transfers:
        """The ``transfers`` capability: asynchronous copies and timing events."""
        return cast(Transfers, self._capability("transfers"))

    @cached_property
    def reductions(self) -> Reductions:
        """The ``reductions`` capability: on-device reductions, so that little is copied to the host."""
        return cast(Reductions, self._capability("reductions"))

    @cached_property
    def precision(self) -> Precision:
        """The ``precision`` capability: running modules in float32."""
        return cast(Precision, self._capability("precision"))

    @property
    def operations(self) -> Operations:
        """The ``operations`` capability: a model's intermediate values."""
        return cast(Operations, self._capability("operations"))

    @property
    def gradients(self) -> Gradients:
        """The ``gradients`` capability: backward passes and optimizers."""
        return cast(Gradients, self._capability("gradients"))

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
        if capability not in self._loaded:
            with self._lock:
                if capability not in self._loaded:
                    self._loaded[capability] = self._load(capability)
        return self._loaded[capability]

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
        return self._completed(loaded, capability)

    def _completed(self, loaded: Any, capability: str) -> Any:
        protocol = CAPABILITIES[capability]
        members = {name: member for name, member in vars(protocol).items() if not name.startswith("_")}
        absent = [name for name in members if not hasattr(loaded, name)]
        if missing := [name for name in absent if not is_optional(members[name])]:
            raise BackendError(
                f"The {capability!r} of the {self.name} backend lacks {', '.join(missing)}. "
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
