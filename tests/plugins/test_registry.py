import numpy as np
import pytest

import isoeval
from tests.support import add_plugin, classifier, run_python

PLUGIN = """
from isoeval.plugin_api import BackendSpec, hookimpl

@hookimpl
def isoeval_backend():
    capabilities = {{"tensors": "isoeval_numpy.tensors:NumpyTensors"}}
    return BackendSpec(**{{"api_version": 1, "capabilities": capabilities, **{}}})
"""

REASONS = """
import isoeval
for info in isoeval.list_backends():
    print(info.name, info.available, info.reason)
"""


def plugin(**spec):
    return PLUGIN.format(spec)


@pytest.mark.parametrize("fault", ["raise ValueError('boom')", "import sys; sys.exit('boom')"])
def test_a_plugin_that_fails_on_import_harms_no_other(tmp_path, fault):
    add_plugin(tmp_path, "first", plugin(name="first"))
    add_plugin(tmp_path, "middle", fault)
    add_plugin(tmp_path, "third", plugin(name="third"))
    code = """
        import isoeval, numpy as np
        infos = {info.name: info for info in isoeval.list_backends()}
        assert not infos["middle"].available and "boom" in infos["middle"].reason
        for name in ("first", "third"):
            assert infos[name].available and isoeval.get_backend(name).tensors.describe(np.zeros(2)).shape == (2,)
        try:
            isoeval.get_backend("middle")
        except isoeval.BackendError as error:
            print(repr(error.__cause__))
    """
    assert "('boom')" in run_python(code, path=tmp_path).stdout


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (plugin(name="odd", api_version=99), "plugin API version 99, and this isoeval has version 1"),
        (plugin(name="other"), "calls its backend 'other'"),
        (plugin(name="odd", requires=("absent_framework",), install="pip install it"), "with: pip install it"),
        (plugin(name="odd", requires="torch"), "tuple of top-level module names"),
        (plugin(name="odd", capabilities={"tensor": "a:b"}), "unknown capabilities 'tensor'"),
        (plugin(name="odd").replace("isoeval_backend()", "isoeval_backend(extra)"), "extra"),
        (plugin(name="odd").replace("isoeval_backend()", "isoeval_bakend()"), "isoeval_bakend"),
        (plugin(name="odd", capabilities={"modules": "a:B"}), "'modules', which cannot work without 'tensors'"),
        (plugin(name="odd", capabilities={"devices": "a.B"}), "where 'module:Class' belongs"),
        (plugin(name="odd", tensors_from="numpy"), "both 'tensors' and tensors_from"),
        (plugin(name="odd", capabilities={}, tensors_from="absent"), "there is no such backend"),
        (plugin(name="odd", capabilities={}, tensors_from="onnx"), "which has no 'tensors' of its own"),
        (plugin(name="odd", capabilities={}, tensors_from="odd"), "which has no 'tensors', 'devices' of its own"),
        ("", "has no isoeval_backend hook"),
        ("import isoeval; isoeval.list_backends()", "while it was being loaded"),
    ],
    ids=range(15),
)
def test_a_faulty_plugin_is_listed_with_its_reason(tmp_path, source, reason):
    add_plugin(tmp_path, "odd", source)
    listing = run_python(REASONS, path=tmp_path).stdout
    assert "odd False" in listing
    assert reason in listing
    assert "numpy True None" in listing


def test_a_duplicate_name_names_both_distributions(tmp_path):
    add_plugin(tmp_path, "twin", plugin(name="twin"), "one")
    add_plugin(tmp_path, "twin", plugin(name="twin"), "two")
    error = run_python("import isoeval; isoeval.get_backend('twin')", path=tmp_path, check=False).stderr
    assert all(part in error for part in ("BackendError", "more than once", "(from one)", "(from two)"))


def test_a_capability_with_a_method_missing_is_refused(tmp_path):
    add_plugin(tmp_path, "thin", plugin(name="thin", capabilities={"devices": "builtins:object"}))
    error = run_python("import isoeval; isoeval.get_backend('thin').devices", path=tmp_path, check=False).stderr
    assert "lacks available" in error


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(isoeval.BackendError, match=r"'pytorch'.*'numpy', 'onnx', .*'paddle'"):
        isoeval.get_backend("pytorch")


def test_a_missing_framework_gives_the_install_command():
    code = "import sys; sys.modules['torch'] = None; import isoeval; isoeval.get_backend('torch')"
    assert 'pip install "isoeval[torch]"' in run_python(code, check=False).stderr


def test_a_missing_capability_names_backend_and_capability():
    with pytest.raises(isoeval.UnsupportedError, match="numpy backend has no 'modules'"):
        _ = isoeval.get_backend("numpy").modules


@pytest.mark.frameworks
def test_listing_help_and_numpy_work_import_no_framework():
    code = """
        import contextlib, sys, numpy as np, isoeval
        from isoeval.cli.app import app
        isoeval.list_backends(), isoeval.get_backend("torch"), isoeval.fingerprint({"x": np.ones(2)})
        for arguments in (["--help"], ["run", "--help"], ["backends"]):
            with contextlib.suppress(SystemExit):
                app(arguments)
        print("imported:", sorted({"torch", "paddle", "onnxruntime", "ml_dtypes"} & set(sys.modules)))
    """
    assert "imported: []" in run_python(code).stdout


@pytest.mark.frameworks
def test_threads_that_ask_at_once_get_one_backend():
    code = """
        import threading, isoeval
        from concurrent.futures import ThreadPoolExecutor
        barrier = threading.Barrier(8)
        def ask(_):
            barrier.wait()
            return isoeval.get_backend("torch").tensors
        print(len({id(tensors) for tensors in ThreadPoolExecutor(8).map(ask, range(8))}))
    """
    assert run_python(code).stdout == "1\n"


def test_backend_of_knows_tensors_modules_and_models(framework):
    net = classifier(framework)
    things = (net, next(iter(net.parameters())), isoeval.load_model(net), isoeval.convert(np.ones(1), framework))
    assert {isoeval.backend_of(thing).name for thing in things} == {framework}
    with pytest.raises(isoeval.BackendError, match="list"):
        isoeval.backend_of([1])


@pytest.mark.parametrize(
    "fault", [{"api_version": 2}, {"capabilities": {"modules": "isoeval_torch.modules:TorchModules"}}]
)
def test_the_models_of_a_refused_backend_do_not_run_as_plain_functions(tmp_path, fault):
    add_plugin(tmp_path, "refused", plugin(name="refused", owns=("__main__", "numpy"), **fault))
    code = """
        import isoeval, numpy as np
        class Module:
            def __call__(self, x):
                return x
        assert len(isoeval.evaluate(lambda x: x, np.ones((2, 2)))) == 2
        try:
            isoeval.evaluate(Module(), np.ones((2, 2)))
        except isoeval.BackendError as error:
            print(error)
    """
    assert "The refused backend is not available" in run_python(code, path=tmp_path).stdout
