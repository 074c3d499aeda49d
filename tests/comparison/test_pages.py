"""The HTML reports, in headless Chromium. Set ISOEVAL_SCREENSHOTS to a folder to keep pictures of them."""

import os
import re
import shutil
from collections import OrderedDict

import numpy as np
import pytest

import isoeval
from tests.comparison import ports
from tests.support import nn_of

HOSTILE = "</code><img src=x onerror=alert(1)><script>document·title=1</script>" + "W" * 80


@pytest.fixture(scope="module")
def results():
    original, port = ports.text_models()
    for fault in ("packed projection", "tanh GELU"):
        ports.TEXT_FAULTS[fault][0](port)
    random = np.random.default_rng(0)
    x, labels = random.normal(size=(1797, 10)).astype("float32"), random.integers(10, size=1797)
    noise = (random.normal(size=x.shape) * 10 ** random.normal(-6, 1.2, (1797, 1))).astype("float32")
    runs = [isoeval.evaluate(lambda x: {"logits": x, HOSTILE: x[:, 0]}, (x, labels), metrics="accuracy", batch_size=8)]
    runs += [isoeval.evaluate(lambda x: {"logits": x, HOSTILE: x[:, 0]}, (x + noise, labels), metrics="accuracy")]
    data = {"x": x + 3 * np.eye(10)[labels], "labels": labels, "source": random.choice(["web", "app", HOSTILE], 1797)}
    gated = [isoeval.evaluate(lambda x, k=k: x + k * np.sin(99 * x), data, keep="source") for k in (0, 0.5)]
    odd = [nn_of("torch").Sequential(OrderedDict({HOSTILE: nn_of("torch").Linear(10, 2)})) for _ in range(2)]
    return {
        "compare": isoeval.compare(*runs, check_inputs=False),
        "gate": isoeval.compare(*gated, max_drop={"accuracy": 0.02}, by="source"),
        "locate": isoeval.locate(original, port, ports.TOKENS),
        "hostile": isoeval.locate(*odd, x[:2]),
    }


def test_a_page_escapes_users_text_and_needs_nothing_from_elsewhere(results):
    for name in ("compare", "gate", "hostile"):
        page = results[name].to_html()
        assert ("&lt;script&gt;" in page, re.findall(r"<(?:script|img|link)|url\(|https?:", page)) == (True, [])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = [
        "--headless",
        "--no-first-run",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        *(f"--disable-{q}" for q in quiet),
    ]
    flags += [f"--user-data-dir={tmp_path_factory.mktemp('profile')}", *["--no-sandbox"] * (os.geteuid() == 0)]
    for flag in flags:
        options.add_argument(flag)
    assert shutil.which("chromedriver"), "Install Chromium and its driver."
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def luminance(colour):
    channels = np.array(re.findall(r"\d+", colour)[:3], float) / 255
    return float(
        np.where(channels < 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]
    )


@pytest.mark.browser
@pytest.mark.parametrize(("scheme", "width"), [("light", 900), ("dark", 900), ("light", 340), ("dark", 340)])
@pytest.mark.parametrize("name", ["compare", "gate", "locate", "hostile"])
def test_a_page_is_readable_and_starts_with_the_verdict(browser, results, name, scheme, width, tmp_path):
    (tmp_path / "page.html").write_text(results[name].to_html(), "utf-8")
    browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    )
    screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get((tmp_path / "page.html").as_uri())
    text, overflow, page, colours, bars = browser.execute_script(
        """const root = document.documentElement, all = selector => [...document.querySelectorAll(selector)];
        return [document.body.innerText, root.scrollWidth - root.clientWidth,
            getComputedStyle(document.body).backgroundColor, all("body *").map(e => getComputedStyle(e).color),
            all(".bad .track i").map(e => e.offsetWidth)]"""
    )
    assert (text.split()[0], overflow, HOSTILE[:70] in text) == (
        "FAIL" if name == "gate" else "DIFFERENT",
        0,
        name != "locate",
    )
    assert (luminance(page) > 0.5, max(bars) > 5) == (scheme == "light", True)
    for colour in set(colours):
        darker, lighter = sorted(map(luminance, (page, colour)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, colour
    if folder := os.environ.get("ISOEVAL_SCREENSHOTS"):
        browser.save_screenshot(f"{folder}/{name}-{scheme}-{width}.png")
