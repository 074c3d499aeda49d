from tests.project.surface import PINNED, surface


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines(), "After an addition, run: python -m tests.project.surface"
