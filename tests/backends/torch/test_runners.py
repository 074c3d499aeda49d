import io
import json
import logging
import sys
import warnings
import zipfile
from typing import NamedTuple

import pytest
import torch
from torch import nn

from isoeval import ModelError, UnsupportedError
from isoeval.plugin_api import RunnerOptions, TensorSpec
from isoeval_torch.runners import TorchRunners

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
X = torch.arange(6.0).reshape(3, 2)


def load(data, **options):
    return TorchRunners().load((data,), RunnerOptions(**options))


def saved(save, model):
    save(model, file := io.BytesIO())
    return file.getvalue()


def script_of(module):
    return saved(torch.jit.save, torch.jit.script(module))


class Scaled(nn.Module):
    def forward(self, x, factor):
        return {"scaled": x * factor, "factor": factor}


@pytest.fixture(scope="module")
def program():
    shapes = [{0: torch.export.Dim("n")}, None]
    return saved(torch.export.save, torch.export.export(Scaled(), (X, 3), dynamic_shapes=shapes))


@pytest.fixture(scope="module")
def script():
    return script_of(nn.Sequential(nn.Conv1d(3, 2, 1), nn.BatchNorm1d(2)))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_state_dict_is_not_unpickled(zipped, tmp_path):
    torch.save({}, path := tmp_path / "weights.pt", _use_new_zipfile_serialization=zipped)
    for source, shown in ((path, "weights.pt' is neither"), ((path.read_bytes(),), "The model is neither")):
        with pytest.raises(ModelError, match=shown):
            TorchRunners().load(source, RunnerOptions())


def test_a_model_is_one_bytes_object(script):
    with pytest.raises(ModelError, match="one bytes object"):
        TorchRunners().load((script, script), RunnerOptions())


def test_a_program_states_its_tensors_and_keeps_its_fixed_arguments(program):
    runner = load(program)
    ((axis, bounds),) = runner.bounds.items()
    assert runner.inputs == [TensorSpec("x", "float32", (axis, 2))]
    assert runner.outputs == [TensorSpec("scaled", "float32", (axis, 2)), TensorSpec("factor")]
    assert (bounds[0], len(bounds) > 2**40, runner.files) == (1, True, [])
    assert (runner.framework, runner.resizes, runner.ordered) == ("torch", False, True)
    found = runner.run({"x": X[:1]}, None)
    assert (found["scaled"].tolist(), found["factor"]) == ([[0, 3]], 3)


@pytest.mark.parametrize("options", [{"optimization": 1}, {"save_optimized": "x.pt2"}])
def test_a_program_is_not_optimised(program, options):
    with pytest.raises(ModelError, match="as it is"):
        load(program, **options)


def test_a_program_is_compiled_and_a_script_is_not(program, script):
    compiled = load(program).compile({"backend": "eager"})
    assert torch.equal(compiled.function({"x": X}, None)["scaled"], 3 * X)
    assert compiled.counts()["graphs"] == 1
    with pytest.raises(UnsupportedError, match="TorchScript"):
        load(script).compile({})


@pytest.mark.parametrize("kind", ["script", "program"])
def test_weights_go_to_the_device_and_results_stay_there_on_request(kind):
    layer = nn.Linear(2, 2)
    data = script_of(layer) if kind == "script" else saved(torch.export.save, torch.export.export(layer, (X,)))
    runner = load(data, device="meta", keep_on_device=True)
    assert runner.module.weight.is_meta
    assert runner.run({"input": X.to("meta")}, None)["output"].is_meta
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta"):
        load(data, device="meta").run({"input": X.to("meta")}, None)


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Named(nn.Module):
    def forward(self, x: torch.Tensor, gap: int = 1):
        return Pair(x, x + gap)


class Unnamed(nn.Module):
    def forward(self, x):
        return x, x


class Listed(nn.Module):
    def forward(self, x):
        return [x, x]


def test_a_script_states_its_outputs_only_where_it_knows_them():
    named, unnamed, listed = (load(script_of(make())) for make in (Named, Unnamed, Listed))
    assert named.inputs == [TensorSpec("x"), TensorSpec("gap", optional=True)]
    assert (named.outputs, listed.outputs) == ([], [])
    assert [spec.name for spec in unnamed.outputs] == list(unnamed.run({"x": X}, None))


@pytest.mark.parametrize("level", [None, 0, 1, 2, 3])
def test_each_level_of_optimisation_does_more(script, level, monkeypatch):
    last_step, seen = torch.jit.optimize_for_inference, []
    monkeypatch.setattr(torch.jit, "optimize_for_inference", lambda own: seen.append("inference") or last_step(own))
    runner = load(script, optimization=level)
    seen += [] if list(runner.module.parameters()) else ["frozen"]
    runner.module = lambda input: seen.append(torch._C._get_graph_executor_optimize()) or input
    runner.run({"input": X}, None)
    assert seen == {0: [False], 2: ["frozen", True], 3: ["inference", "frozen", True]}.get(level, [True])


def test_a_profile_has_the_runs_of_its_runner_and_closing_frees_the_model(program, tmp_path):
    runner = load(program, profile=tmp_path / "profile.json")
    twin = runner.clone()
    for own in (runner, twin):
        own.run({"x": X}, None)
    runner.close()
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert [event.get("name") for event in events].count("aten::mul") == 1
    assert (hasattr(runner, "module"), hasattr(twin, "module")) == (False, True)


def test_loading_warns_of_nothing(script):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load(script, optimization=3)
    assert caught == []


def test_the_module_of_an_outputs_class_is_imported_or_asked_for(tmp_path, monkeypatch):
    (tmp_path / "own_outputs.py").write_text(
        "import dataclasses, torch\n"
        "@dataclasses.dataclass\n"
        "class Output:\n    logits: torch.Tensor\n"
        "torch.export.register_dataclass(Output, serialized_type_name='own_outputs.Output')\n"
        "class Net(torch.nn.Module):\n    def forward(self, x): return Output(x + 1)\n"
    )

    def forget():
        torch.utils._pytree.treespec_loads.cache_clear()
        torch.utils._pytree._deregister_pytree_node(sys.modules.pop("own_outputs").Output)

    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        data = saved(torch.export.save, _without_inputs(torch.export.export(__import__("own_outputs").Net(), (X,))))
        forget()
        assert [spec.name for spec in load(data).outputs] == ["logits"]
        forget()
    with pytest.raises(ModelError, match="module 'own_outputs'"):
        load(data)


def _without_inputs(program):
    program.example_inputs = None
    return program


def test_a_damaged_program_raises_the_cause_that_torch_only_logs(program):
    logger, records = logging.getLogger("torch.export"), []
    with zipfile.ZipFile(io.BytesIO(program)) as good, zipfile.ZipFile(file := io.BytesIO(), "w") as bad:
        for name in good.namelist():
            bad.writestr(name, b"{" if name.endswith("models/model.json") else good.read(name))
    handler = logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)
    try:
        with pytest.raises(json.JSONDecodeError):
            load(file.getvalue())
    finally:
        logger.removeHandler(handler)
    assert ([record for record in records if record.exc_info], logger.filters) == ([], [])
