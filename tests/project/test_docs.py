import doctest
import re
import runpy

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def name_of(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if ">>> " in page.read_text()], ids=name_of)
def test_the_samples_run_and_print_what_they_show(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.testfile(str(page), module_relative=False, encoding="utf-8").failed == 0


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_generated_tables_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert page.read_text() == text, "Run: python docs/generate.py"


def test_the_code_in_write_a_backend_is_the_examples():
    example = "".join(
        path.read_text() for path in (ROOT / "examples" / "tiny_backend").rglob("*.[pt][yo]*") if path.suffix != ".pyc"
    )
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", (ROOT / "docs" / "write-a-backend.md").read_text(), re.DOTALL)
    assert blocks
    assert [block for block in blocks if block not in example] == []
