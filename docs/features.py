"""Run the rules on some backends, and rewrite their columns in backends.md: python docs/features.py NAME..."""

import re
import sys
from pathlib import Path

from isoeval_conformance import Report, check_backend
from isoeval_conformance.features import EVIDENCE

PAGE = Path(__file__).with_name("backends.md")
TABLE = re.compile(r"(?<=<!-- results -->\n).*?(?=<!-- end of results -->)", re.DOTALL)
MARKS = {"verified": "yes", "lacks": ""}

Column = dict[str, str]


def column_of(report: Report) -> Column:
    """Return a backend's cells that are not empty, by feature."""
    cells = {name: MARKS.get(feature.status, feature.status) for name, feature in report.features.items()}
    return {name: cell for name, cell in cells.items() if cell}


def columns() -> dict[str, Column]:
    """Return the columns that the page has now."""
    lines = TABLE.findall(PAGE.read_text(encoding="utf-8"))[0].strip().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] or [[]]
    return {name: {row[0]: row[n] for row in rows[2:] if row[n]} for n, name in enumerate(rows[0]) if n}


def main(names: list[str]) -> None:
    found = columns() | {name: column_of(check_backend(name, timeout=120, raise_on_failure=False)) for name in names}
    shown = [feature for feature in EVIDENCE if any(feature in column for column in found.values())]
    rows = [["", *found], ["---"] * (len(found) + 1), *([f, *(c.get(f, "") for c in found.values())] for f in shown)]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    PAGE.write_text(TABLE.sub(lambda _: f"\n{table}\n", PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
