"""Caching support for Paddle's layers and tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

from isoeval.plugin_api import Caching, HostSamples, sample_positions
from isoeval_paddle.framework import paddle
from isoeval_paddle.tensors import PaddleTensors

_tensors = PaddleTensors()
# A layer's name and its weights' initialisers differ from one process to the next.
_BOOKKEEPING = frozenset(
    {
        "_bias_attr",
        "_built",
        "_customized_attrs",
        "_dropout_state",
        "_flat_weight",
        "_forward_post_hooks",
        "_forward_post_hooks_always_called",
        "_forward_post_hooks_with_kwargs_flag",
        "_forward_pre_hooks",
        "_forward_pre_hooks_with_kwargs_flag",
        "_full_name",
        "_helper",
        "_loaddict_holder",
        "_non_persistable_buffer_names_set",
        "_op_recorder",
        "_original_funcs",
        "_param_attr",
        "_state_dict_hooks",
        "_weight_attr",
    }
)


class PaddleCaching(Caching):
    containers = ("_parameters", "_buffers", "_sub_layers")

    def settings_of(self, module: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
        settings = {name: value for name, value in attributes.items() if name not in _BOOKKEEPING}
        if "_data_format" in settings and isinstance(module, paddle.nn.layer.norm._BatchNormBase):
            # It respells this at its first call.
            settings["_data_format"] = settings["_data_format"].startswith("NC")
        return settings

    def is_training(self, module: Any) -> bool:
        return bool(module.training)

    def hooks_of(self, module: Any) -> Sequence[Collection[Any]]:
        return module._forward_pre_hooks, module._forward_post_hooks

    def is_observed(self, module: Any) -> bool:
        hooks = (*module._forward_pre_hooks.values(), *module._forward_post_hooks.values())
        return any(not type(hook).__module__.startswith("paddle.nn.utils.") for hook in hooks)

    def obstacle(self) -> str | None:
        return None if paddle.in_dynamic_mode() else "it is being traced"

    def needs_gradient(self, tensors: Sequence[Any]) -> bool:
        return paddle.is_grad_enabled() and not all(map(attrgetter("stop_gradient"), tensors))

    def gradient_of(self, tensor: Any) -> Any | None:
        return tensor.grad if tensor.is_leaf and not tensor.stop_gradient else None

    def random_state(self) -> Any:
        devices = dict.fromkeys(("cpu", paddle.get_device()))
        return [state.__getstate__() for device in devices for state in paddle.get_rng_state(device)]

    def watch(self, tensors: Sequence[Any]) -> Callable[[], bool]:
        filled = [tensor for tensor in tensors if 0 not in tensor.shape]
        on_host = HostSamples([_tensors.to_host(tensor) for tensor in filled if tensor.place.is_cpu_place()])
        away = [tensor for tensor in filled if not tensor.place.is_cpu_place()]
        positions = [paddle.to_tensor(sample_positions(t._numel()), place=t.place) for t in away]

        def read() -> tuple[Any, ...]:
            taken = (tensor.detach().flatten()[where] for tensor, where in zip(away, positions, strict=True))
            versions = list(map(paddle.Tensor._inplace_version, tensors))
            return versions, on_host(), [_tensors.to_host(samples).tobytes() for samples in taken]

        is_in_place, before = self.watch_memory(tensors), read()
        return lambda: is_in_place() and read() == before

    def watch_memory(self, tensors: Sequence[Any]) -> Callable[[], bool]:
        filled = [tensor for tensor in tensors if 0 not in tensor.shape]
        # An alias that shares a tensor's very implementation shows any assignment to .data, a view of it too.
        aliases = [tensor.detach() for tensor in filled]
        for tensor, alias in zip(filled, aliases, strict=True):
            tensor._share_underline_tensor_to(alias)

        def places() -> tuple[Any, ...]:
            same = all(map(paddle.Tensor._is_shared_underline_tensor_with, filled, aliases))
            return same, list(map(paddle.Tensor.data_ptr, filled)), list(map(attrgetter("shape"), tensors))

        before = places()
        return lambda: places() == before

    def take_rows(self, tensor: Any, rows: Sequence[int]) -> Any:
        return self.join_rows([tensor[row : row + 1] for row in rows])

    def join_rows(self, tensors: Sequence[Any]) -> Any:
        return paddle.concat(list(tensors))
