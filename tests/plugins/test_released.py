"""The torch backend and the JAX example of the first release, unchanged, stand for third parties' plugins."""

import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.frameworks
RELEASED = ROOT / "tests" / "fixtures" / "released-backends"


def test_the_released_torch_backend_still_does_all_that_it_did():
    code = """
        import isoeval, isoeval_torch
        from isoeval_conformance import check_backend
        assert "released-backends" in isoeval_torch.__file__
        rules = ["MODULE", "CALL-001", "CALL-002", "LOADER-001", "LOADER-004", "GUARD-001", "GUARD-006", "RUN-001"]
        print(*(result.id for result in check_backend("torch", rules=rules).results if result.status != "passed"))
    """
    assert run_python(code, path=RELEASED).stdout.split() == ["MODULE-013", "MODULE-014"]  # Its kit is older.


def test_the_released_jax_example_replaces_the_built_in_one_and_serves_flax(tmp_path):
    info = tmp_path / "isoeval_jax-0.1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: isoeval-jax\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text(
        "[isoeval]\njax = isoeval_jax.plugin\n[isoeval.conformance]\njax = isoeval_jax.kit:JaxKit\n"
    )
    (tmp_path / "isoeval_jax").symlink_to(RELEASED / "isoeval_jax")
    code = """
        import isoeval
        from isoeval_conformance import check_backend
        print(type(isoeval.get_backend("flax").tensors).__module__)
        print(check_backend("jax", rules=["TENSOR", "HASH", "DEVICE"]).passed)
        print(*(result.status for result in check_backend("flax", rules=["MODULE-010"]).results))
    """
    assert run_python(code, path=tmp_path).stdout.split() == ["isoeval_jax.tensors", "True", "passed"]
