"""The conformance kit for JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from isoeval.plugin_api import Array


class JaxKit:
    mutable = False

    def tensor(self, array: Array) -> Any:
        with jax.enable_x64(True):
            return jax.device_put(array, jax.devices("cpu")[0])

    def values(self, tensor: Any) -> Array:
        return np.array(jax.device_get(tensor))

    # JAX has no views: a slice is a new array, and making it on the host saves compiling each one.
    def view(self, tensor: Any, index: tuple[Any, ...]) -> Any:
        return self.tensor(np.array(self.values(tensor)[index]))

    def transpose(self, tensor: Any) -> Any:
        return self.tensor(self.values(tensor).T.copy())

    def address(self, tensor: Any) -> int:
        return int(tensor.unsafe_buffer_pointer())

    def state(self, tensor: Any) -> Any:
        return tensor.is_deleted(), tensor.sharding

    def oddities(self) -> dict[str, tuple[Any, Array]]:
        return {"a weakly typed array": (jnp.asarray(1.5), np.array(1.5, jnp.asarray(1.5).dtype))}

    def unreadables(self) -> dict[str, Any]:
        deleted = jnp.ones(2)
        deleted.delete()
        return {"a sparse array": BCOO.fromdense(jnp.eye(2)), "a key": jax.random.key(0), "a deleted array": deleted}
