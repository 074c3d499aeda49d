"""Finding a weight among the rows of another model's, where one model fuses or stacks what the other keeps apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array, as_numbers
from isoeval.plugin_api import Layer, Weight


def parts_within(layers: Sequence[Layer], others: Sequence[Layer]) -> Iterator[tuple[Layer, str, Layer, Weight]]:
    """Yield each weight whose rows all stand in one weight of ``others``, with that layer and that part of its weight.

    Rows are known by their values, so their order and orientation do not matter. A bias follows its layer's rows.
    """
    with suppress(UnsupportedError):
        places = dict(_rows_of(others))
        for layer in layers:
            for role, weight in layer.weights.items():
                if len(weight.shape) > 1 and (found := _find(weight, places)):
                    other, own, index = found
                    yield layer, role, other, _part(other.weights[own], index)
                    if all(one.kind == "linear" and "bias" in one.weights for one in (layer, other)):
                        yield layer, "bias", other, _part(other.weights["bias"], index[:, 0] // weight.shape[1])


def _rows_of(layers: Sequence[Layer]) -> Iterator[tuple[int, tuple[Layer, str, range]]]:
    """Yield the hash of each row and column of the weights, with its place in the flat weight."""
    for layer in layers:
        for role, weight in layer.weights.items():
            if len(weight.shape) > 1 and weight.read().size:
                height, width = weight.shape[-2:]
                for number, matrix in enumerate(_floats(weight).reshape(-1, height, width)):
                    start = number * matrix.size
                    for place, row in enumerate(matrix):
                        yield (
                            hash(row.tobytes()),
                            (layer, role, range(start + place * width, start + (place + 1) * width)),
                        )
                    for place, column in enumerate(matrix.T):
                        yield hash(column.tobytes()), (layer, role, range(start + place, start + matrix.size, width))


def _find(weight: Weight, places: Mapping[int, tuple[Layer, str, range]]) -> tuple[Layer, str, Array] | None:
    """Return the weight that holds all rows, or all columns, of another, and the flat index of each of its values."""
    for axis in (-1, -2):
        values = np.swapaxes(_floats(weight), axis, -1)
        found = [places.get(hash(row.tobytes())) for row in values.reshape(-1, values.shape[-1])]
        known = [own for own in found if own is not None]
        is_whole = len({own[2] for own in known}) == len(found) and len({(id(own[0]), own[1]) for own in known}) == 1
        if is_whole:
            index = np.array([np.arange(own[2].start, own[2].stop, own[2].step) for own in known])
            return known[0][0], known[0][1], np.swapaxes(index.reshape(values.shape), axis, -1)
    return None


def _part(whole: Weight, index: Array) -> Weight:
    def write(array: Array) -> None:
        values = np.array(whole.read(), order="C")
        values.flat[index] = array
        whole.write(values)

    return dataclasses.replace(
        whole,
        shape=index.shape,
        read=lambda: whole.read().take(index),
        write=write,
        arrange=lambda array: whole.arrange(array).take(index),
    )


def _floats(weight: Weight) -> Array:
    return np.asarray(as_numbers(weight.read()), np.float32)
