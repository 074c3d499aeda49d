import numpy as np
import pytest


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A model with two inputs and two outputs, `x * scale` and the sum of that, for batches of 3, by kind of file."""
    import paddle
    import torch

    def forward(self, x, scale):
        return self.fc(x) * scale, (self.fc(x) * scale).sum(1)

    folder = tmp_path_factory.mktemp("files") / "my 模型"
    folder.mkdir()
    nets = {
        kit: type("Net", (base,), {"forward": forward})()
        for kit, base in ((torch, torch.nn.Module), (paddle, paddle.nn.Layer))
    }
    for kit, net in nets.items():
        net.fc = kit.nn.Linear(4, 4)
        net.eval()
    nets[paddle].fc.set_state_dict({"weight": np.eye(4, dtype="float32"), "bias": np.zeros(4, "float32")})
    nets[torch].fc.load_state_dict({"weight": torch.eye(4), "bias": torch.zeros(4)})
    example = torch.ones(3, 4), torch.ones(3, 1)
    torch.export.save(torch.export.export(nets[torch], example), folder / "m.pt2")
    torch.jit.trace(nets[torch], example).save(folder / "script.pt")
    names = {"input_names": ["x", "scale"], "output_names": ["output_0", "output_1"]}
    torch.onnx.export(nets[torch], example, folder / "m.onnx", dynamo=False, **names)
    specs = [paddle.static.InputSpec([3, 4], "float32", "x"), paddle.static.InputSpec([3, 1], "float32", "scale")]
    paddle.jit.save(nets[paddle], str(folder / "paddle" / "m"), specs)
    return {
        "pt2": folder / "m.pt2",
        "script": folder / "script.pt",
        "onnx": folder / "m.onnx",
        "paddle": folder / "paddle",
    }
