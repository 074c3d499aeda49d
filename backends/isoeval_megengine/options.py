"""Applying the options of ``load_model`` to a Lite network. Most must be set before it loads, and some after."""

from __future__ import annotations

import functools
import operator
from typing import Any

from isoeval.plugin_api import ModelError, RunnerOptions, checked_options
from isoeval_megengine.framework import lite

_FLAGS = [name for name, _ in lite.LiteOptions._fields_ if name != "graph_opt_level"]
# Lite would leave the outputs unwritten, give them the last call's shape, or wait for memory that it is not given.
_UNUSABLE = ("fake_next_exec", "force_output_dynamic_alloc", "force_output_use_user_specified_memory")
_TYPES: dict[str, Any] = {
    **dict.fromkeys((name for name in _FLAGS if name not in _UNUSABLE), int),
    "inplace": bool,
    "stream": int,
    "algo_policy": (str, list, tuple),
    "shared_batch_size": int,
    "binary_equal_between_batch": bool,
    "workspace_limit": int,
    "layout_transform": bool,
    "share_runtime_memory": bool,
    "shape_only": (list, tuple),
    "decryption": str,
    "decryption_key": bytes,
    "tensorrt": bool,
}


def checked(options: RunnerOptions) -> dict[str, Any]:
    """Return the Lite-specific options, after checking that each can take effect."""
    own, on_cpu = checked_options(options.engine, _TYPES, "MegEngine Lite"), options.device == "cpu"
    for name, value in own.items():
        if not isinstance(value, _TYPES[name]):
            wanted = _TYPES[name] if isinstance(_TYPES[name], type) else list
            raise ModelError(f"MegEngine Lite's option {name!r} takes a {wanted.__name__}, not {value!r}.")
    needs = {
        "'tensorrt' needs device='cuda'": own.get("tensorrt") and on_cpu,
        "'inplace' and threads= need device='cpu'": (own.get("inplace") or options.threads) and not on_cpu,
        "'decryption_key' needs 'decryption'": "decryption_key" in own and "decryption" not in own,
        "'shared_batch_size' and 'binary_equal_between_batch' need 'algo_policy'": (
            {"shared_batch_size", "binary_equal_between_batch"} & own.keys() and "algo_policy" not in own
        ),
        "save_optimized= needs options={'layout_transform': True}, the only optimisation that Lite saves": (
            options.save_optimized and not own.get("layout_transform")
        ),
    }
    if unmet := [need for need, applies in needs.items() if applies]:
        raise ModelError(f"For MegEngine Lite, {unmet[0]}.")
    return own


def new_network(options: RunnerOptions, own: dict[str, Any], on_device: list[str]) -> Any:
    """Return a network that is ready to load. ``on_device`` names the outputs to keep on the device."""
    flags = lite.LiteOptions()
    for name in own.keys() & set(_FLAGS):
        setattr(flags, name, int(own[name]))
    if options.optimization is not None:
        flags.graph_opt_level = options.optimization
    kind, _, number = options.device.partition(":")
    config = lite.LiteConfig(lite.LiteDeviceType.LITE_CPU if kind == "cpu" else lite.LiteDeviceType.LITE_CUDA, flags)
    config.device_id = int(number or 0)
    if "decryption" in own:
        config.bare_model_cryption_name = own["decryption"]
    if "decryption_key" in own:
        lite.LiteGlobal.update_decryption_key(own["decryption"], own["decryption_key"])
    io, shape_only = lite.LiteNetworkIO(), own.get("shape_only", ())
    for name in shape_only:
        io.add_output(name, io_type=lite.LiteIOType.LITE_IO_SHAPE)
    for name in [name for name in on_device if name not in shape_only]:
        io.add_output(name, is_host=False)
    network = lite.LiteNetwork(config, io)
    if own.get("inplace"):
        network.enable_cpu_inplace_mode()
    if (options.threads or 1) > 1:
        network.threads_number = options.threads
    if "stream" in own:
        network.stream_id = own["stream"]
    if own.get("tensorrt"):
        network.use_tensorrt()
    if own.get("layout_transform"):
        network.enable_global_layout_transform()
    return network


def tune(network: Any, own: dict[str, Any]) -> None:
    """Apply the options that need a loaded network."""
    if "workspace_limit" in own:
        network.set_network_algo_workspace_limit(own["workspace_limit"])
    if "algo_policy" in own:
        names = own["algo_policy"].split("|") if isinstance(own["algo_policy"], str) else own["algo_policy"]
        known = {member.name.removeprefix("LITE_ALGO_").lower(): int(member) for member in lite.LiteAlgoSelectStrategy}
        checked_options(dict.fromkeys(names), known, "MegEngine Lite's 'algo_policy'")
        policy = functools.reduce(operator.or_, (known[name] for name in names), 0)
        network.set_network_algo_policy(
            policy, own.get("shared_batch_size", 0), own.get("binary_equal_between_batch", False)
        )
