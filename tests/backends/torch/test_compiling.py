import io

import numpy as np
import pytest
import torch
from torch import nn

from isoeval import ModelError
from isoeval_torch import compiling

X = torch.arange(6.0).reshape(2, 3)


def test_graphs_and_their_operations_are_counted():
    compiled = compiling.compile_function(lambda x, by: x.sin() * by, {"backend": "eager", "dynamic": False})
    assert compiled.counts() == {"graphs": 0, "operations": 0}
    for rows in (2, 3, 4):
        x = torch.ones(rows)
        assert torch.equal(compiled.function(x, by=2), x.sin() * 2)
    assert compiled.counts() == {"graphs": 3, "operations": 6}


def test_each_function_has_its_own_allowance_of_compilations():
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        for function in (torch.sin, torch.cos):
            compiled = compiling.compile_function(function, {"backend": "eager"})
            assert torch.equal(compiled.function(X), function(X))
            assert compiled.counts()["graphs"] == 1


def test_fullgraph_reaches_the_compiler():
    def breaks(x):
        torch._dynamo.graph_break()
        return x

    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiling.compile_function(breaks, {"backend": "eager", "fullgraph": True}).function(X)


@pytest.mark.parametrize(("options", "message"), [({"backend": "x"}, "no backend 'x'"), ({"y": 1}, "no option 'y'")])
def test_unknown_options_are_refused(options, message):
    with pytest.raises(ModelError, match=message):
        compiling.compile_function(abs, options)


@pytest.mark.parametrize("way", ["wrapper", "in place", "instance", "class"])
def test_a_part_gets_the_compiler_of_the_module_around_it(way):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Block(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    part, beside = nn.Linear(3, 2), nn.Linear(3, 2)
    block = Block(part)
    if way == "wrapper":
        block = torch.compile(block, backend=backend)
    elif way == "in place":
        block.compile(backend=backend)
    else:
        owner = block if way == "instance" else Block
        owner.forward = torch.compile(owner.forward, backend=backend)
    model = nn.ModuleList([beside, block])
    assert compiling.compile_part(model, beside) is None
    assert torch.equal(compiling.compile_part(model, part)(X), part(X))
    assert len(graphs) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_an_export_has_named_weights_no_pickled_inputs_and_compiles_on_request(compiled):
    layer = nn.Linear(3, 2)
    reproducer = compiling.export(layer, lambda x: [layer(x)], {"x": np.ones((2, 3), "float32")}, compiled)
    program = torch.export.load(io.BytesIO(reproducer.files["layer.pt2"]))
    assert (sorted(program.state_dict), program.example_inputs) == (["layer.bias", "layer.weight"], None)
    assert ("torch.compile(" in reproducer.code) is compiled


def test_a_forward_that_was_only_replaced_is_not_taken_for_a_compiled_one():
    self = layer = nn.Linear(3, 2)
    layer.forward = lambda x: nn.Linear.forward(self, x)
    assert compiling.compile_part(layer, layer) is None


def test_a_lazy_module_has_its_compiler_before_its_first_call():
    model = torch.compile(part := nn.LazyLinear(2), backend="eager")
    assert compiling.compile_part(model, part) is not None
