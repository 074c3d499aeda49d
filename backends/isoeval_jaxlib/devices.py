"""JAX's devices, under isoeval's device names."""

from typing import Any

import jax


def _name(device: Any) -> str:
    return "cpu" if device.platform == "cpu" else f"{device.platform.replace('gpu', 'cuda')}:{device.id}"


def _devices() -> dict[str, Any]:
    return {"cpu": jax.devices("cpu")[0]} | {_name(d): d for d in jax.local_devices() if d.platform != "cpu"}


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
