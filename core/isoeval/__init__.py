"""Evaluate a model on any framework, count every sample once, and check that two implementations agree.

What is importable from here, and from ``isoeval.plugin_api``, is public. Everything else is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from isoeval.version import __version__ as __version__

if _TYPE_CHECKING:
    from isoeval.accumulate.noop import NoOpAccumulator as NoOpAccumulator
    from isoeval.accumulate.results import ResultsAccumulator as ResultsAccumulator
    from isoeval.cache.disk import DiskCache as DiskCache
    from isoeval.cache.memoize import memoize as memoize
    from isoeval.cache.memory import MemoryCache as MemoryCache
    from isoeval.cache.modules import CacheHandle as CacheHandle
    from isoeval.cache.modules import cache_module as cache_module
    from isoeval.comparison.compare import compare as compare
    from isoeval.comparison.results import Comparison as Comparison
    from isoeval.comparison.results import FieldComparison as FieldComparison
    from isoeval.errors import BackendError as BackendError
    from isoeval.errors import DataError as DataError
    from isoeval.errors import DeviceError as DeviceError
    from isoeval.errors import IsoevalError as IsoevalError
    from isoeval.errors import IsoevalWarning as IsoevalWarning
    from isoeval.errors import MetricError as MetricError
    from isoeval.errors import MismatchError as MismatchError
    from isoeval.errors import ModelError as ModelError
    from isoeval.errors import RankError as RankError
    from isoeval.errors import RunError as RunError
    from isoeval.errors import UnsupportedError as UnsupportedError
    from isoeval.evaluation.evaluate import evaluate as evaluate
    from isoeval.locating.asserting import assert_same as assert_same
    from isoeval.locating.locate import locate as locate
    from isoeval.locating.results import LayerComparison as LayerComparison
    from isoeval.locating.results import Location as Location
    from isoeval.locating.results import TrainingComparison as TrainingComparison
    from isoeval.locating.training import compare_training as compare_training
    from isoeval.metrics.definitions import Metric as Metric
    from isoeval.models.choosing import Decision as Decision
    from isoeval.models.loading import load_model as load_model
    from isoeval.models.model import Model as Model
    from isoeval.plugin_api import TensorSpec as TensorSpec
    from isoeval.plugins.backend import Backend as Backend
    from isoeval.plugins.registry import BackendInfo as BackendInfo
    from isoeval.plugins.registry import backend_of as backend_of
    from isoeval.plugins.registry import get_backend as get_backend
    from isoeval.plugins.registry import list_backends as list_backends
    from isoeval.protocols import Accumulator as Accumulator
    from isoeval.protocols import Cache as Cache
    from isoeval.protocols import CacheStats as CacheStats
    from isoeval.protocols import Writer as Writer
    from isoeval.ranks.gather import gather as gather
    from isoeval.recording.record import record as record
    from isoeval.runs.folder_writers import NpzWriter as NpzWriter
    from isoeval.runs.folder_writers import ParquetWriter as ParquetWriter
    from isoeval.runs.reader import open_run as open_run
    from isoeval.runs.run import Run as Run
    from isoeval.tensors.closeness import Tolerance as Tolerance
    from isoeval.tensors.columns import Field as Field
    from isoeval.tensors.convert import convert as convert
    from isoeval.tensors.fingerprint import fingerprint as fingerprint
    from isoeval.weights.copying import copy_weights as copy_weights

# Each name is imported when it is first used, so that a command pays only for what it runs.
_MODULES = {
    "metrics.definitions": ("Metric",),
    "accumulate.noop": ("NoOpAccumulator",),
    "accumulate.results": ("ResultsAccumulator",),
    "cache.disk": ("DiskCache",),
    "cache.memoize": ("memoize",),
    "cache.memory": ("MemoryCache",),
    "cache.modules": ("CacheHandle", "cache_module"),
    "comparison.compare": ("compare",),
    "locating.asserting": ("assert_same",),
    "locating.locate": ("locate",),
    "locating.results": ("LayerComparison", "Location", "TrainingComparison"),
    "locating.training": ("compare_training",),
    "comparison.results": ("Comparison", "FieldComparison"),
    "weights.copying": ("copy_weights",),
    "errors": (
        "BackendError",
        "DataError",
        "DeviceError",
        "IsoevalError",
        "IsoevalWarning",
        "MetricError",
        "MismatchError",
        "ModelError",
        "RankError",
        "RunError",
        "UnsupportedError",
    ),
    "evaluation.evaluate": ("evaluate",),
    "models.loading": ("load_model",),
    "models.choosing": ("Decision",),
    "models.model": ("Model",),
    "plugin_api": ("TensorSpec",),
    "plugins.backend": ("Backend",),
    "plugins.registry": ("BackendInfo", "backend_of", "get_backend", "list_backends"),
    "protocols": ("Accumulator", "Cache", "CacheStats", "Writer"),
    "recording.record": ("record",),
    "ranks.gather": ("gather",),
    "runs.reader": ("open_run",),
    "runs.run": ("Run",),
    "runs.folder_writers": ("NpzWriter", "ParquetWriter"),
    "tensors.closeness": ("Tolerance",),
    "tensors.columns": ("Field",),
    "tensors.convert": ("convert",),
    "tensors.fingerprint": ("fingerprint",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

if not _TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'isoeval' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"isoeval.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
