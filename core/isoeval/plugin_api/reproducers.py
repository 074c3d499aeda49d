"""What a backend adds to the folder that ``locate(..., extract=)`` writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from isoeval.base.host import Array


@dataclass(frozen=True)
class Reproducer:
    """A part of a model that runs without isoeval, and without the user's code.

    Attributes:
        files: The contents of its files, by name.
        inputs: The arrays that it takes, by name.
        code: Python lines that compute the list of arrays ``outputs``. They may use ``numpy`` as ``np``, the ``Path``
            of the files as ``folder``, and ``inputs``.
    """

    files: Mapping[str, bytes]
    inputs: Mapping[str, Array]
    code: str
