"""Rewrite the parts of the docs that come from the code: python docs/generate.py"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from isoeval.plugin_api import DTYPES
from isoeval.plugins.backend import CAPABILITIES, Backend
from isoeval.plugins.registry import registered_specs
from isoeval_conformance.rules import all_rules

DOCS = Path(__file__).parent
BACKENDS = (
    "numpy",
    "torch",
    "paddle",
    "onnx",
    "megengine",
    "jax",
    "flax",
    "keras",
    "transformers",
    "llama_cpp",
    "openai",
)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))


def rules_table() -> str:
    rows = ((f"`{rule.id}`", rule.statement, ", ".join(rule.needs)) for rule in all_rules())
    return table(("id", "statement", "needs"), rows)


def support_table() -> str:
    specs = [spec for name in BACKENDS for spec in registered_specs() if spec.name == name]
    rows = [(name, *("yes" * (name in spec.capabilities) for spec in specs)) for name in CAPABILITIES]
    known = [Backend(spec).tensors.dtypes if "tensors" in spec.capabilities else () for spec in specs]
    dtypes: dict[tuple[str, ...], list[str]] = {}
    for dtype in DTYPES:
        dtypes.setdefault(tuple("yes" * (dtype in own) for own in known), []).append(dtype)
    rows += [(", ".join(names), *marks) for marks, names in dtypes.items()]
    return table(("capability or dtype", *BACKENDS), rows)


def pages() -> dict[Path, str]:
    """Return each page as it should be."""
    parts = {DOCS / "rules.md": rules_table(), DOCS / "backends.md": support_table()}
    return {page: filled(page.read_text(encoding="utf-8"), part) for page, part in parts.items()}


def filled(page: str, part: str) -> str:
    return re.sub(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", lambda _: f"\n{part}\n", page, flags=re.DOTALL)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
