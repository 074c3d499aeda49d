"""JAX's devices, under isoeval's device names."""

from typing import Any

import jax


def _name(device: Any) -> str:
    return "cpu" if device.platform == "cpu" else f"{device.platform.replace('gpu', 'cuda')}:{device.id}"


def host() -> Any:
    """Return the CPU, or the default device where ``JAX_PLATFORMS`` leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def _devices() -> dict[str, Any]:
    return {"cpu": host()} | {_name(d): d for d in jax.local_devices() if d.platform != "cpu"}


class JaxDevices:
    def available(self) -> list[str]:
        return list(_devices())

    def device_of(self, tensor: Any) -> str:
        return _name(next(iter(tensor.devices())))

    def move(self, tensor: Any, device: str) -> Any:
        with jax.enable_x64(True):
            return jax.device_put(tensor, _devices()[device])

    def synchronize(self, device: str) -> None:
        for array in _devices()[device].client.live_arrays():
            array.block_until_ready()

    def numeric_state(self) -> dict[str, Any]:
        precision = jax.config.jax_default_matmul_precision
        return {"matmul_precision": precision, "tf32": [precision not in ("highest", "float32")]}  # On a GPU.
