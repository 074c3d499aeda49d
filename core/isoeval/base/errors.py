"""The exceptions that isoeval raises, and its warning class."""

import errno


class IsoevalError(Exception):
    """Base of every error that isoeval raises on purpose."""


class BackendError(IsoevalError):
    """A backend is unknown, broken, or its framework is not installed."""


class UnsupportedError(IsoevalError):
    """A backend lacks a capability, a dtype or a kind of tensor."""


class DeviceError(IsoevalError):
    """A device name is invalid, or the device is not available."""


class DataError(IsoevalError):
    """A tree, a field, an index, a data source or an option cannot be used as given."""


class ModelError(IsoevalError):
    """A model cannot be loaded, its outputs cannot be stored, or its weights cannot be copied."""


class MetricError(IsoevalError):
    """A metric is unknown, or does not fit the outputs and labels."""


class RunError(IsoevalError):
    """A run folder cannot be written or read."""


class RankError(IsoevalError):
    """Another rank failed, exited or timed out, or a process group is needed and there is none."""


class RanksLostError(RankError):
    """Raised by a backend's ``Channel`` when ranks time out or exit. The channel may not know which ranks."""

    def __init__(self, ranks: list[int], timed_out: bool) -> None:
        super().__init__(ranks, timed_out)
        self.ranks = ranks
        self.timed_out = timed_out


class MismatchError(IsoevalError, AssertionError):
    """``assert_same`` found a difference, or a score missed its floor. Test runners show it as a failed assertion."""


class IsoevalWarning(UserWarning):
    """isoeval continued, but did something that the caller should know about."""


def is_system_failure(error: object) -> bool:
    """Return whether an error comes from lack of memory or the file system, rather than from the data or code."""
    if isinstance(error, OSError):  # A wrong offset in a file gives EINVAL, and a wrong name one of the other two.
        return error.errno not in (None, errno.EINVAL, errno.ENOENT, errno.ENAMETOOLONG)
    # torch raises a RuntimeError, of a class of its own only on a GPU.
    is_frameworks = type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and is_frameworks)
