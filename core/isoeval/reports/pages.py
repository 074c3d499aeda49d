"""Reports as self-contained HTML pages, with no script. Every value passes through the template's escaping."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isoeval.base.closeness import Tolerance
from isoeval.base.errors import UnsupportedError
from isoeval.base.text import counted, metric_text, printable
from isoeval.reports.comparison import (
    INPUTS,
    causes_of,
    field_lines,
    origin_text,
    precision_rows,
    shape_rows,
    verdict_of,
)
from isoeval.reports.gates import broken_rows, gate_bars, gate_lines, slice_rows
from isoeval.reports.location import groups_of, measure_of, operations_of, place_of
from isoeval.reports.tree import tree_of

if TYPE_CHECKING:
    from isoeval.comparison.results import Comparison, FieldComparison
    from isoeval.locating.results import Location

# The errors that the bars of layers span.
_LOWEST, _HIGHEST = -9, 1
_RANKED_SHOWN = 3


def templates() -> Any:
    """Return the pages' templates."""
    try:
        import jinja2
    except ImportError:
        raise UnsupportedError('An HTML report needs Jinja. Install it with: pip install "isoeval[report]"') from None
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_shown, trim_blocks=True)
    environment.globals.update(counted=counted, metric_text=metric_text, origin_text=origin_text)
    environment.globals.update(
        verdict_of=verdict_of, gate_lines=gate_lines, causes_of=causes_of, precision_rows=precision_rows
    )
    environment.globals.update(
        gate_bars=gate_bars, slice_rows=slice_rows, broken_rows=broken_rows, shape_rows=shape_rows
    )
    return environment


def _shown(value: Any) -> Any:
    """Macro output is markup, whose values have already passed through this function."""
    return value if hasattr(value, "__html__") else printable(value)


def comparison_page(result: Comparison) -> str:
    """Return the HTML report of ``compare``."""
    fields = sorted(result.fields.values(), key=lambda field: field.passed)
    sections = [(field, list(field_lines(field)), _bars(field)) for field in fields]
    return str(templates().get_template("compare.html").render(result=result, inputs=INPUTS, fields=sections))


def location_page(result: Location) -> str:
    """Return the HTML report of ``locate``."""
    helpers = {"measure_of": measure_of, "operations_of": operations_of, "place_of": place_of, "share": _share}
    groups = groups_of(result)[: _RANKED_SHOWN if result.ranked else None]
    page = templates().get_template("locate.html")
    return str(page.render(result=result, groups=groups, tree=tree_of(result), **helpers))


def _bars(field: FieldComparison) -> list[dict[str, Any]]:
    """Return a row for each error bin. Bar lengths are logarithmic, so that a single sample is visible."""
    limit = 1.0 if isinstance(field.tolerance, Tolerance) else field.tolerance
    most = max((count for _, count in field.histogram), default=0)
    return [
        {
            "label": "equal" if not upper else "NaN, shape or text" if upper == math.inf else f"up to {upper:.2g}",
            "count": count,
            "share": 100 * math.log1p(count) / math.log1p(most),
            "fails": upper > limit,
            "is_limit": upper == limit,
        }
        for upper, count in field.histogram
    ]


def _share(error: float | None) -> float:
    if not error:
        return 0.0
    return 100.0 if error == math.inf else 100 * min(max((math.log10(error) - _LOWEST) / (_HIGHEST - _LOWEST), 0.01), 1)
