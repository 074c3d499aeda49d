"""Imports Paddle without undoing what that does to the process."""

import paddle  # noqa: F401

from isoeval_paddle.tensors import PaddleTensors as CarelessImport  # noqa: F401
