"""A real llama-server, and a gateway before it that delays and refuses requests."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import isoeval
from isoeval import ModelError, compare_lm, evaluate
from isoeval.language.texts import SAMPLE
from isoeval_openai.kit import llama_server
from tests.language.files import SMOL, converted, write
from tests.support import cli, contents

pytestmark = pytest.mark.llama
TEXT = SAMPLE.read_text("utf-8")[:500]
PROMPTS = {"text": ["The capital of France is", "One, two, three,", "Water boils at"]}
KEY = "made-up-key-4711"


@pytest.fixture(scope="module")
def smol():
    return converted(SMOL)


@pytest.fixture(scope="module")
def url(smol, tmp_path_factory):
    with llama_server(write(tmp_path_factory.mktemp("served") / "a.gguf", smol, "F16"), "--api-key", KEY) as url:
        yield url


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@contextmanager
def gateway(url, on_post):
    """Pass requests on, unless ``on_post(body)`` returns the status and headers of a refusal."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body, key = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.headers["Authorization"]
            if refusal := body and on_post(json.loads(body)):
                found = httpx.Response(refusal[0], headers=refusal[1], text=f"No, {key}")
            else:
                found = httpx.request(self.command, url + self.path, content=body, headers={"Authorization": key})
            self.send_response(found.status_code)
            self.send_header("Retry-After", found.headers.get("Retry-After", ""))
            self.end_headers()
            self.wfile.write(found.content)

        do_GET = do_POST = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # A client that has timed out is gone.
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_right_server_passes_and_says_what_was_not_seen(url):
    result = compare_lm(f"hf:{SMOL}", f"{url}/v1", [TEXT, "我们去看看那个高山😀" * 9])
    assert result.causes == ()
    assert result.kl < 1e-3
    assert result.top1_agreement > 0.9
    assert result.cost.top_k == 20
    assert "lower bound" in result.notes[0]
    assert KEY not in str(result) + result.to_html()


@pytest.mark.parametrize(
    ("fault", "place"),
    [("wrong chat template", "chat template"), ("wrong BOS flag", "BOS or EOS flag"), ("RoPE base halved", "KL")],
)
def test_a_faulty_server_fails(smol, fault, place, tmp_path):
    with llama_server(write(tmp_path / "a.gguf", smol, "F16", fault)) as url:
        assert compare_lm(f"hf:{SMOL}", url, TEXT).findings[0].place == place


def test_a_server_generates_what_its_model_does(url):
    for options in ({"max_new_tokens": 3}, {"max_new_tokens": 3, "chat": True}):
        model = isoeval.load_model(f"hf:{SMOL}", options={"dtype": "float32"}, generate=options)
        expected = evaluate(model, PROMPTS).read("outputs/text")
        assert list(evaluate(url, PROMPTS, generate=options).read("outputs/text")) == list(expected)


def test_a_run_resumes_after_the_server_has_failed_and_never_holds_the_key(url, tmp_path):
    options = {"generate": {"max_tokens": 2}, "batch_size": 1, "out": tmp_path, "resume": True}
    failing = [PROMPTS["text"][2]]
    with gateway(url, lambda body: body["prompt"] in failing and (500, {})) as front:
        with pytest.raises(ModelError, match=r"500: No, Bearer \*\*\*"):
            evaluate(front, PROMPTS, **options)
        assert len(isoeval.open_run(tmp_path)) == 2
        failing.clear()
        assert evaluate(front, PROMPTS, **options).read("outputs/text")[0] == " Paris."
    assert not any(KEY.encode() in data for data in contents(tmp_path).values())


def test_requests_run_side_by_side_and_keep_their_order(url):
    all_three = threading.Barrier(3, timeout=60)
    with gateway(url, lambda body: all_three.wait() < 0) as front:
        found = isoeval.load_model(front, generate={"max_tokens": 2})(PROMPTS["text"])
    assert found == isoeval.load_model(url, generate={"max_tokens": 2}, options={"concurrency": 1})(PROMPTS["text"])


def test_a_retry_waits_as_long_as_the_server_asks(url):
    has_waited, early = threading.Event(), []

    def busy(body):
        if has_waited.is_set():
            return None
        early.append(body)
        threading.Timer(1, has_waited.set).start()
        return 429, {"Retry-After": "3"}

    with gateway(url, busy) as front:
        assert isoeval.load_model(front, generate={"max_tokens": 2})(PROMPTS["text"][:1]) == {"text": [" Paris."]}
    assert len(early) == 1
    refusal = 503, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}
    with gateway(url, lambda body: refusal) as front, pytest.raises(ModelError, match="It asks to wait"):
        evaluate(front, PROMPTS)


def test_a_request_that_hangs_times_out(url):
    released = threading.Event()
    with gateway(url, lambda body: released.wait(120) and (500, {})) as front:
        model = isoeval.load_model(front, options={"timeout": 5, "retries": 0})
        with pytest.raises(ModelError, match="ReadTimeout"):
            model(["One"])
        released.set()


def test_a_wrong_key_or_url_is_explained_and_no_secret_is_shown(url, monkeypatch):
    with pytest.raises(ModelError, match="Name one"):
        evaluate(f"{url}#other", PROMPTS)
    with pytest.raises(ModelError, match="Neither server"):
        compare_lm(url, url)
    done = cli("--debug", "compare-lm", url.replace("//", "//me:secret@"), url)
    assert done.returncode == 2
    assert "OPENAI_API_KEY" in done.stderr
    assert "secret" not in done.stderr
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(ModelError, match="Put its key into OPENAI_API_KEY"):
        evaluate(url, PROMPTS)
