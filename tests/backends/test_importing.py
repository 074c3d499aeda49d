from tests.support import run_python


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
