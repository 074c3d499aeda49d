"""Rewrite the parts of the docs that come from the code: python docs/generate.py"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from isoeval import get_backend
from isoeval.plugin_api import DTYPES
from isoeval_conformance.rules import all_rules

DOCS = Path(__file__).parent
WITH_TENSORS = ("numpy", "torch", "paddle", "jax", "mlx")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))


def rules_table() -> str:
    rows = ((f"`{rule.id}`", rule.statement, ", ".join(rule.needs)) for rule in all_rules())
    return table(("id", "statement", "needs"), rows)


def dtypes_table() -> str:
    known = [get_backend(name).tensors.dtypes for name in WITH_TENSORS]
    dtypes: dict[tuple[str, ...], list[str]] = {}
    for dtype in DTYPES:
        dtypes.setdefault(tuple("yes" * (dtype in own) for own in known), []).append(dtype)
    return table(("dtype", *WITH_TENSORS), [(", ".join(names), *marks) for marks, names in dtypes.items()])


def pages() -> dict[Path, str]:
    """Return each page as it should be."""
    parts = {DOCS / "rules.md": rules_table(), DOCS / "backends.md": dtypes_table()}
    return {page: filled(page.read_text(encoding="utf-8"), part) for page, part in parts.items()}


def filled(page: str, part: str) -> str:
    return re.sub(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", lambda _: f"\n{part}\n", page, flags=re.DOTALL)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
