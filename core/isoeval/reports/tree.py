"""The layers that ``locate`` compared, as the tree of the reference's modules."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from isoeval.locating.results import LayerComparison, Location

# Deeper layers are listed by the rest of their paths.
_DEEPEST = 20


@dataclass
class Branch:
    """A module in the tree. It is initially expanded if it contains a finding."""

    title: str
    layer: LayerComparison | None = None
    branches: list[Branch] = field(default_factory=list)
    is_open: bool = False


def tree_of(result: Location) -> list[Branch]:
    """Return the model's root branch or, for a ranked result, one branch per operation."""
    if result.ranked:
        return [Branch(f"{own.layer} {own.operation.name if own.operation else ''}", own) for own in result.layers]
    root = Branch("(the model)", is_open=True)
    known: dict[tuple[str, ...], Branch] = {(): root}
    for layer in result.layers:
        if layer.error is None and layer.passed:
            continue
        parts = tuple(layer.layer.split(".", _DEEPEST)) if layer.layer else ()
        for depth in range(1, len(parts) + 1):
            outer = known[parts[: depth - 1]]
            outer.is_open |= not layer.passed
            if parts[:depth] not in known:
                known[parts[:depth]] = Branch(parts[depth - 1])
                outer.branches.append(known[parts[:depth]])
        branch = known[parts]
        if branch.layer is None:
            branch.layer = layer
            branch.title += f" = {layer.candidate_layer}" * (layer.candidate_layer not in ("", layer.layer))
    return [root] if root.layer or root.branches else []
