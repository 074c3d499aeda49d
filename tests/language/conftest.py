import functools

import pytest

from tests.language.files import converted, save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return the folder of a family's tiny model."""
    return functools.cache(lambda family="llama": save_tiny(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def conversion(tiny):
    return functools.cache(lambda family="llama": converted(tiny(family)))
