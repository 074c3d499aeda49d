import pytest

from tests.support import run_python


@pytest.mark.parametrize("start", ["load()", "t = threading.Thread(target=load); t.start(); t.join()"])
def test_loading_paddle_leaves_signals_logging_and_environment_alone(start):
    code = f"""
        import logging, os, signal, sys, threading, isoeval
        os.environ.pop("OMP_NUM_THREADS", None)
        seen = []
        signal.signal(signal.SIGTERM, lambda *_: seen.append("handled"))
        load = lambda: isoeval.get_backend("paddle").tensors
        {start}
        assert isoeval.fingerprint(sys.modules["paddle"].ones([2]) + 1)
        signal.raise_signal(signal.SIGTERM)
        print(seen, logging.root.handlers, logging.root.level, os.environ.get("OMP_NUM_THREADS"))
    """
    done = run_python(code)
    assert (done.stdout, done.stderr) == ("['handled'] [] 30 None\n", "")


def test_paddles_stand_in_for_torch_is_not_taken_for_torch():
    code = """
        import paddle, isoeval
        paddle.enable_compat()
        import torch
        print(isoeval.backend_of(torch.ones([1])).name)
        isoeval.get_backend("torch").tensors
    """
    done = run_python(code, check=False)
    assert done.stdout == "paddle\n"
    assert "BackendError" in done.stderr
    assert "enable_compat" in done.stderr
