import pytest


@pytest.fixture(autouse=True)
def no_compiler():
    """On Linux, each of MLX's compiled activations would cost a run of the C++ compiler."""
    import mlx.core as mx

    mx.disable_compile()
    yield
    mx.enable_compile()
