"""MegEngine Lite's own options. These run in the environment of `make test-megengine`."""

import importlib.util
import json
import logging

import numpy as np
import pytest

import isoeval
from isoeval import ModelError, load_model
from isoeval_conformance import check_backend
from isoeval_conformance.inputs import model_inputs, model_outputs, model_weights
from isoeval_conformance.kit import find_kit
from tests.support import assert_documented, cli

pytestmark = pytest.mark.megengine

X = model_inputs(7)
EXPECTED = model_outputs(model_weights(), X)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return find_kit("megengine").load()().model_files(model_weights(), tmp_path_factory.mktemp("mge"))["a .mge file"]


def test_this_environment_has_numpy_1_and_no_other_framework():
    assert (np.__version__[:4], [importlib.util.find_spec(name) for name in ("torch", "paddle")]) == (
        "1.26",
        [None] * 2,
    )


def test_the_backend_conforms():
    assert_documented(report := check_backend("megengine"))
    results = report.results
    others = {r.id: r.status for r in results if r.id.startswith(("RUN", "PLUGIN")) and r.status != "passed"}
    assert others == {f"RUN-0{number}": "unsupported" for number in (11, 12, 13, 14)}  # Its kit has no optional member.


@pytest.mark.parametrize(
    "options",
    [
        {"inplace": True},
        {"stream": 1},
        {"weight_preprocess": True, "var_sanity_check_first_run": False, "force_dynamic_alloc": True},
        {"algo_policy": "profile|reproducible", "shared_batch_size": 5, "workspace_limit": 2**20},
        {"layout_transform": True},
        {"share_runtime_memory": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_keeps_the_result_also_in_a_clone_and_on_a_new_batch_size(path, options):
    with load_model(path, options=options) as model:
        for result in (model(X), model.clone()(X), model.submit(X).result()):
            np.testing.assert_allclose(result, EXPECTED, atol=1e-4)


def test_options_reach_the_engine(path):
    network = load_model(path, threads=2, optimization=1, options={"inplace": True})._callee._runner._network
    assert (network.threads_number, network.is_cpu_inplace_mode(), network.config.options.graph_opt_level) == (
        2,
        True,
        1,
    )
    assert load_model(path, options={"stream": 3})._callee._runner._network.stream_id == 3


def test_an_output_as_its_shape_or_as_the_engines_tensor(path):
    assert load_model(path, options={"shape_only": ["y"]})(X).tolist() == [7, 8]
    np.testing.assert_allclose(load_model(path, keep_on_device=True)(X).to_numpy(), EXPECTED, atol=1e-4)


def test_the_profile_and_the_transformed_model(path, tmp_path):
    files = {"profile": tmp_path / "profile.json", "save_optimized": tmp_path / "fast.mge"}
    with load_model(path, options={"layout_transform": True}, **files) as model:
        model(X)
    assert "profiler" in json.loads(files["profile"].read_text())
    np.testing.assert_allclose(load_model(files["save_optimized"])(X), EXPECTED, atol=1e-4)


def test_a_model_with_a_decryption_method_of_its_own(path):
    import ctypes

    import megenginelite as lite

    @lite.LiteDecryptionFunc
    def decrypt(source, length, key, key_length, target):
        if target:
            ctypes.memmove(target, bytes(byte ^ key[0] for byte in ctypes.string_at(source, length)), length)
        return length

    lite.LiteGlobal.register_decryption_and_key("xor", decrypt, [1])
    secret = bytes(byte ^ 42 for byte in path.read_bytes())
    model = load_model(secret, backend="megengine", options={"decryption": "xor", "decryption_key": b"*"})
    np.testing.assert_allclose(model(X), EXPECTED, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"options": {"tensorrt": True}}, "needs device='cuda'"),
        ({"options": {"in_place": True}}, "no option 'in_place'.*'inplace'"),
        ({"options": {"stream": "first"}}, "takes a int"),
        ({"options": {"algo_policy": "quick"}}, "no option 'quick'"),
        ({"options": {"shape_only": ["z"]}}, "'z'"),
        ({"options": {"decryption": "unheard of"}}, "could not load"),
        ({"save_optimized": "unwritten.mge"}, "layout_transform"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(path, options, message):
    handlers = list(logging.root.handlers)
    with pytest.raises(ModelError, match=message):
        load_model(path, **options)
    assert logging.root.handlers == handlers


def test_the_command_line_shows_and_runs_it_on_two_ranks(path, tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert "input   x  float32 [5, 2, 3, 3]" in cli("show", path).stdout
    done = cli("run", path, "--data", "x.npy", "--out", "out", "--nproc", 2, "--batch-size", 3, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    isoeval.assert_same(EXPECTED.astype("float32"), tmp_path / "out")


def test_several_inputs_go_only_by_name(tmp_path):
    import megengine

    traced = megengine.jit.trace(lambda z, a: z - a, symbolic=True, capture_as_const=True)
    traced(megengine.Tensor(X), megengine.Tensor(X))
    traced.dump(str(tmp_path / "m.mge"), arg_names=["z", "a"], optimize_for_inference=False)
    np.testing.assert_array_equal(load_model(tmp_path / "m.mge")(z=X * 2, a=X), X)
    with pytest.raises(isoeval.DataError, match="cannot go by position"):
        load_model(tmp_path / "m.mge")(X * 2, X)


def test_the_option_that_gives_stale_shapes_is_refused(path):
    with pytest.raises(ModelError, match="has no option"):
        load_model(path, options={"force_output_dynamic_alloc": True})
