"""The interfaces that a backend implements, and everything that it may import from isoeval.

A backend is a light module in the entry-point group ``isoeval`` with the hook ``isoeval_backend``, which
returns a ``BackendSpec``. The spec names one class for each capability that the backend has. With the hooks
``isoeval_open_model``, ``isoeval_open_data`` and ``isoeval_open_url``, a plugin opens a kind of name.
"""

import pluggy

from isoeval.base.errors import (
    BackendError,
    DataError,
    DeviceError,
    IsoevalError,
    ModelError,
    RankError,
    RanksLostError,
    RunError,
    UnsupportedError,
)
from isoeval.base.host import (
    CARRIERS,
    DTYPES,
    Array,
    Update,
    chunks_of,
    dtype_name,
    feed_array,
    host_dtype,
)
from isoeval.base.patching import default_variable, watching_calls
from isoeval.base.processes import is_running
from isoeval.base.sampling import HostSamples, sample_positions
from isoeval.base.signatures import signature_of
from isoeval.base.trees import named_leaves
from isoeval.plugin_api.accelerators import Reductions, Transfers
from isoeval.plugin_api.caching import Caching
from isoeval.plugin_api.collectives import Channel, Collectives, Launch
from isoeval.plugin_api.files import Files
from isoeval.plugin_api.gradients import Gradients
from isoeval.plugin_api.hub import HubTokenizer, chat_text, hub_settings
from isoeval.plugin_api.intercepting import Around, intercept_call, intercept_method, own_class
from isoeval.plugin_api.language import (
    Format,
    Generated,
    LanguageModel,
    Languages,
    Messages,
    OnInput,
    Pretrained,
    Server,
    StoredWeight,
    Tokenizer,
    Tokens,
)
from isoeval.plugin_api.layers import (
    Layer,
    Weight,
    canonical_settings,
    dropout_settings,
    parts_of,
    rearranged,
    with_projections,
)
from isoeval.plugin_api.loaders import LoaderParts, Loaders, StreamParts
from isoeval.plugin_api.metrics import MetricCopy, Metrics
from isoeval.plugin_api.modules import Compiled, Modules
from isoeval.plugin_api.operations import OnOperation, Operation, Operations, Step, Stepper, step_through
from isoeval.plugin_api.precision import Precision
from isoeval.plugin_api.reproducers import Reproducer
from isoeval.plugin_api.runners import Runner, RunnerOptions, Runners, TensorSpec, checked_options
from isoeval.plugin_api.sharding import ModelRanks, OnCollective, Part, Sharding
from isoeval.plugin_api.spec import BackendSpec, Launcher
from isoeval.plugin_api.tensors import Devices, TensorInfo, Tensors
from isoeval.plugin_api.traces import Trace

__all__ = [
    "CARRIERS",
    "DTYPES",
    "PLUGIN_API_VERSION",
    "Around",
    "Array",
    "BackendError",
    "BackendSpec",
    "Caching",
    "Channel",
    "Collectives",
    "Compiled",
    "DataError",
    "DeviceError",
    "Devices",
    "Files",
    "Format",
    "Generated",
    "Gradients",
    "HostSamples",
    "HubTokenizer",
    "IsoevalError",
    "LanguageModel",
    "Languages",
    "Launch",
    "Launcher",
    "Layer",
    "LoaderParts",
    "Loaders",
    "Messages",
    "MetricCopy",
    "Metrics",
    "ModelError",
    "ModelRanks",
    "Modules",
    "OnCollective",
    "OnInput",
    "OnOperation",
    "Operation",
    "Operations",
    "Part",
    "Precision",
    "Pretrained",
    "RankError",
    "RanksLostError",
    "Reductions",
    "Reproducer",
    "RunError",
    "Runner",
    "RunnerOptions",
    "Runners",
    "Server",
    "Sharding",
    "Step",
    "Stepper",
    "StoredWeight",
    "StreamParts",
    "TensorInfo",
    "TensorSpec",
    "Tensors",
    "Tokenizer",
    "Tokens",
    "Trace",
    "Transfers",
    "UnsupportedError",
    "Update",
    "Weight",
    "canonical_settings",
    "chat_text",
    "checked_options",
    "chunks_of",
    "default_variable",
    "dropout_settings",
    "dtype_name",
    "feed_array",
    "hookimpl",
    "host_dtype",
    "hub_settings",
    "intercept_call",
    "intercept_method",
    "is_running",
    "named_leaves",
    "own_class",
    "parts_of",
    "rearranged",
    "sample_positions",
    "signature_of",
    "step_through",
    "watching_calls",
    "with_projections",
]

PLUGIN_API_VERSION = 1

hookimpl = pluggy.HookimplMarker("isoeval")
