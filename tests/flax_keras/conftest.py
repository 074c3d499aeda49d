"""Keras chooses its engine once in a process, so `make test-flax-keras` runs these tests once for each."""

import os

import pytest

ENGINE = os.environ.setdefault("KERAS_BACKEND", "jax")


@pytest.fixture(params=["flax", "keras"] if ENGINE == "jax" else ["keras"])
def ported(request):
    return request.param
