"""A framework-independent description of a model's layers and weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from isoeval.base.host import Array


@dataclass(frozen=True)
class Weight:
    """A parameter or saved buffer of a layer.

    Attributes:
        name: The framework's own name for it within its layer.
        tensor: The framework's tensor, as it is now.
        shape: Its shape in the canonical layout.
        read: Returns its values in the canonical layout; perhaps a view of the tensor.
        write: Sets its values from an array of its dtype in the canonical layout.
        part: Its position in the tensor, if the tensor packs several weights. Else None.
        transposed: Whether it is known to be the ``[in, out]`` matrix of a layer of the kind ``other``.
        variable: The object that holds the tensor, if ``write`` replaces the tensor. Else None.
        arrange: Converts an array in the tensor's layout, such as its gradient, to the canonical layout.
            By default the two layouts are the same.
        is_sharded: Whether each rank holds a part. ``read`` then gives the whole, and every rank must call it.
    """

    name: str
    tensor: Any
    shape: tuple[int, ...]
    read: Callable[[], Array]
    write: Callable[[Array], None]
    part: int | None = None
    transposed: bool = False
    variable: Any = None
    arrange: Callable[[Array], Array] = np.asarray
    is_sharded: bool = False

    @property
    def holder(self) -> Any:
        """The object that tied weights share and that ``write`` preserves: the variable, or else the tensor."""
        return self.tensor if self.variable is None else self.variable


@dataclass(frozen=True)
class Layer:
    """A module within a model, with its own weights (not those of its submodules).

    Attributes:
        path: Its dotted path; empty for the model.
        kind: ``linear``, ``conv``, ``conv_transpose``, ``embedding``, ``batch_norm``, ``instance_norm``,
            ``layer_norm``, ``group_norm``, ``prelu``, ``bilinear``, ``recurrent``, ``attention``, or ``other``.
        weights: By canonical role: ``weight``, ``bias``, ``running_mean``, ``running_var``, or else the
            framework's own name. The canonical layout of a linear weight is ``[out, in]``.
        module: The framework's object, or None for a projection that is packed in an attention layer.
        operation: Its class's name as torch would spell it, in lower case, such as ``maxpool2d``.
        settings: What its result depends on, by the names that ``canonical_settings`` lists.
        alias: The path that it has in other frameworks' layers of the same design, if that differs.
        quantised: Whether it holds weights in a packed form, which ``weights`` lacks.
        training: Settings used only in training, by the names in docs/layers.md.
        compute_dtype: The dtype that it is set to compute in, whatever its weights are. Else None.
    """

    path: str
    kind: str
    weights: Mapping[str, Weight]
    module: Any = None
    operation: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    alias: str | None = None
    quantised: bool = False
    training: Mapping[str, float] = field(default_factory=dict)
    compute_dtype: str | None = None


def canonical_settings(**settings: Any) -> dict[str, Any]:
    """Return a layer's settings in canonical form, without those that are None or cannot affect the result.

    The names are ``epsilon``, ``kernel_size``, ``stride``, ``padding``, ``padding_mode``, ``output_padding``,
    ``dilation``, ``groups``, ``ceil_mode``, ``count_include_pad``, ``output_size``, ``approximation``,
    ``negative_slope``, ``alpha``, ``heads``, ``norm_first``, ``interpolation``, ``align_corners``, ``activation``,
    ``max_norm`` (0 for none), ``batch_statistics`` and the others in docs/layers.md. The padding ``"same"`` becomes a
    number where that is equivalent.
    """
    found = {name: _plain(value) for name, value in settings.items() if value is not None}
    if "activation" in found:  # A function or a recurrent layer's mode. Others have no name in common.
        activation = found.pop("activation")
        name = str(getattr(activation, "__name__", activation)).lower().rpartition("_")[2]
        found.update(
            {"activation": name} if name in ("relu", "gelu", "tanh") and "leaky" not in str(activation) else {}
        )
    if "kernel_size" in found:
        found.setdefault("stride", found["kernel_size"])
    if isinstance(found.get("padding"), str):
        found["padding"] = _named_padding(found["padding"].lower(), found)
    for name in ("count_include_pad", "padding_mode") if not found.get("padding") else ():
        found.pop(name, None)
    return {name.replace("_", " "): value for name, value in found.items()}


def parts_of(weight: Weight, count: int) -> list[Weight]:
    """Split a weight into ``count`` equal parts along its first axis."""
    rows = weight.shape[0] // count

    def part(number: int) -> Weight:
        span = slice(number * rows, (number + 1) * rows)

        def write(array: Array) -> None:
            whole = np.array(weight.read())
            whole[span] = array
            weight.write(whole)

        shape = (rows, *weight.shape[1:])
        return dataclasses.replace(
            weight,
            shape=shape,
            read=lambda: weight.read()[span],
            write=write,
            part=number,
            arrange=lambda array: weight.arrange(array)[span],
        )

    return [part(number) for number in range(count)]


def rearranged(weight: Weight, axes: Sequence[int], shape: Sequence[int] | None = None) -> Weight:
    """Return a weight transposed by ``axes``, as in ``numpy.transpose``, and then reshaped to ``shape``."""
    turned = tuple(weight.shape[axis] for axis in axes)
    final = turned if shape is None else tuple(shape)
    return dataclasses.replace(
        weight,
        shape=final,
        read=lambda: weight.read().transpose(axes).reshape(final),
        write=lambda array: weight.write(array.reshape(turned).transpose(np.argsort(axes))),
        arrange=lambda array: weight.arrange(array).transpose(axes).reshape(final),
    )


def dropout_settings(rate: float, shared_axes: Collection[int] = ()) -> dict[str, float]:
    """Return ``Layer.training`` for a dropout layer whose mask is the same along some axes of its input."""
    return {
        "dropout": rate,
        "axes that share a mask": len(shared_axes) if rate else 0,
        "samples share a mask": bool(rate) and 0 in shared_axes,
    }


def with_projections(attention: Layer) -> list[Layer]:
    """Return an attention layer, followed by any packed ``q_proj``, ``k_proj`` and ``v_proj`` as linear layers."""
    weights = dict(attention.weights)
    projections: list[dict[str, Weight]] = [{}, {}, {}]
    for role in ("weight", "bias"):
        packed = weights.pop(f"in_proj_{role}", None)
        apart = [weights.pop(f"{letter}_proj_{role}", None) for letter in "qkv"]
        for projection, weight in zip(projections, parts_of(packed, 3) if packed else apart, strict=True):
            projection.update({role: dataclasses.replace(weight, name=role)} if weight else {})
    prefix = f"{attention.path}." if attention.path else ""
    inner = [
        Layer(f"{prefix}{letter}_proj", "linear", own, None, "linear")
        for letter, own in zip("qkv", projections, strict=True)
        if own
    ]
    return [dataclasses.replace(attention, weights=weights), *inner]


def _named_padding(name: str, settings: Mapping[str, Any]) -> Any:
    """Convert "valid" or "same" to a number, unless it depends on the input (stride) or is asymmetric (even kernel)."""
    if name == "valid":
        return 0
    if name == "same" and settings.get("stride") == 1 and "kernel_size" in settings:
        total = (np.atleast_1d(settings["kernel_size"]) - 1) * settings.get("dilation", 1)
        return name if (total % 2).any() else _plain((total // 2).tolist())
    return name


def _plain(value: Any) -> Any:
    """Return a size that is the same along every axis as one number."""
    if not isinstance(value, (list, tuple)):
        return value
    items = tuple(map(_plain, value))
    return items[0] if len(set(items)) == 1 else items
