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

    def state_of(self, value: Any) -> Mapping[str, Any] | None:
        """Return the state of a value to compare when resuming a run, if that is not just its attributes."""
        if isinstance(value, paddle.nn.Layer):
            hooks = [*value._forward_pre_hooks.values(), *value._forward_post_hooks.values()]
            # Weight norm and spectral norm compute a weight anew before each call.
            derived = {hook.name for hook in hooks if type(hook).__module__.startswith("paddle.nn.utils.")}
            state = self.settings_of(value, vars(value))
            return {name: state[name] for name in state if name not in derived} | ({"hooks": hooks} if hooks else {})
        if isinstance(value, paddle.Tensor) and value.is_sparse():
            places = [value.indices()] if value.is_sparse_coo() else [value.crows(), value.cols()]
            return {"shape": list(value.shape), "places": places, "values": value.values()}
        if isinstance(value, paddle.jit.dy2static.program_translator.StaticFunction):  # It keeps programs as it runs.
            return {"function": value.dygraph_function}
        return {} if isinstance(value, (paddle.base.core.Place, paddle.CPUPlace, paddle.CUDAPlace)) else None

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

    def random_state(self) -> Any:
        devices = dict.fromkeys(("cpu", paddle.get_device()))
        return [state.__getstate__() for device in devices for state in paddle.get_rng_state(device)]

    def watch(self, tensors: Sequence[Any]) -> Callable[[], bool]:
        filled = [tensor for tensor in tensors if 0 not in tensor.shape]
        on_host = HostSamples([_tensors.to_host(tensor) for tensor in filled if tensor.place.is_cpu_place()])
        away = [tensor for tensor in filled if not tensor.place.is_cpu_place()]
        positions = [paddle.to_tensor(sample_positions(t._numel()), place=t.place) for t in away]

        # An alias that shares a tensor's very implementation shows any assignment to .data, a view of it too.
        aliases = [tensor.detach() for tensor in filled]
        for tensor, alias in zip(filled, aliases, strict=True):
            tensor._share_underline_tensor_to(alias)

        def places() -> tuple[Any, ...]:
            same = all(map(paddle.Tensor._is_shared_underline_tensor_with, filled, aliases))
            return same, list(map(paddle.Tensor.data_ptr, filled)), list(map(paddle.Tensor._inplace_version, tensors))

        def on_devices() -> list[bytes]:
            taken = (tensor.detach().flatten()[where] for tensor, where in zip(away, positions, strict=True))
            return [_tensors.to_host(samples).tobytes() for samples in taken]

        before = places(), on_host(), on_devices()
        return lambda: places() == before[0] and on_host() == before[1] and on_devices() == before[2]

    def take_rows(self, tensor: Any, rows: Sequence[int]) -> Any:
        return self.join_rows([tensor[row : row + 1] for row in rows])

    def join_rows(self, tensors: Sequence[Any]) -> Any:
        return paddle.concat(list(tensors))
