import numpy as np
import pytest

from isoeval_paddle.framework import paddle


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A linear layer from 300 to 2 features whose weights are ones, in the present format and in the older one."""
    folder, ones = tmp_path_factory.mktemp("paddle"), paddle.nn.initializer.Constant(1)
    layer = paddle.nn.Linear(300, 2, ones, ones)
    paddle.jit.save(layer, str(folder / "new"), [paddle.static.InputSpec([None, 300], "float32", "x")])
    with paddle.pir_utils.OldIrGuard(), paddle.base.framework._dygraph_guard(None):
        static, executor = paddle.static, paddle.static.Executor(paddle.CPUPlace())
        with static.program_guard(static.Program(), start := static.Program()):
            x = static.data("x", [None, 300], np.float32)
            y = static.nn.fc(x, 2, weight_attr=ones, bias_attr=ones)
            executor.run(start)
            static.save_inference_model(str(folder / "old"), [x], [y], executor)
    return {"json": folder / "new.json", "pdmodel": folder / "old.pdmodel"}
