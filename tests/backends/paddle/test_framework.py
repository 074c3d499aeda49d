import warnings

import pytest

from isoeval_paddle import framework
from tests.support import run_python

# A handler that was installed from C shows only through sigaction().
SHOW = """
    import ctypes, logging, os, signal, sys, threading, isoeval
    def state():
        actions = {int(number): ctypes.create_string_buffer(512) for number in signal.Signals}
        for number, action in actions.items():
            ctypes.CDLL(None).sigaction(number, None, action)
        handlers = {number: action.raw[:8] for number, action in actions.items()}
        return handlers, logging.root.handlers[:], logging.root.level, os.environ.get("OMP_NUM_THREADS")
"""


@pytest.mark.parametrize(
    ("threads", "start"), [(None, "load()"), ("3", "t = threading.Thread(target=load); t.start(); t.join()")]
)
def test_loading_paddle_leaves_signals_logging_and_environment_alone(threads, start):
    code = f"""{SHOW}
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update({{"OMP_NUM_THREADS": {threads!r}}} if {threads!r} else {{}})
    seen = []
    signal.signal(signal.SIGTERM, lambda *_: seen.append("handled"))
    before, load = state(), lambda: isoeval.get_backend("paddle").tensors
    {start}
    assert isoeval.fingerprint(sys.modules["paddle"].ones([2]) + 1)
    signal.raise_signal(signal.SIGTERM)
    print(seen, state() == before)
    """
    done = run_python(code)
    assert done.stdout == "['handled'] True\n"
    assert threads or done.stderr == ""  # Paddle warns of a number of threads other than 1.
    assert "ccache" not in done.stderr


def test_only_the_warning_about_ccache_is_hidden(recwarn):
    with framework._settings_kept():
        for text in ("No ccache found.", "Another warning."):
            warnings.warn(text, stacklevel=1)
    assert [str(warning.message) for warning in recwarn] == ["Another warning."]


def test_the_module_exports_paddle():
    assert [getattr(framework, name).__name__ for name in framework.__all__] == ["paddle"]
