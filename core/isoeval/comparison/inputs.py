"""Checking whether two runs had the same inputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from isoeval.base.host import Array
from isoeval.data import digests
from isoeval.data.padding import PLAIN_FIELD
from isoeval.evaluation.run import Run, sections_of
from isoeval.store.sections import OWN_SECTION

_STEP = 65536


class InputCheck(NamedTuple):
    """The result of the input check. ``state`` is ``"same"``, ``"different"`` or ``"not checked"``.

    ``in_size_alone`` means that every differing sample has a different size, as it would with different padding.
    """

    state: str
    differing: Array
    in_size_alone: bool = False


def check_inputs_of(reference: Run, candidate: Run, index: Array, any_preprocess: bool) -> InputCheck:
    """Compare the input digests of the given samples.

    With ``any_preprocess``, the runs may have preprocessed samples differently, and only the raw text and arrays count.
    """
    runs, fields = (reference, candidate), [digests.FULL_NAME, f"{OWN_SECTION}/{PLAIN_FIELD}"]
    stages = {run.provenance.get("input_stage") for run in runs}
    if any_preprocess and any(run.provenance.get("schema", {}).get("preprocessed") for run in runs):
        fields, stages = [f"{OWN_SECTION}/{digests.TEXT_FIELD}"], {digests.SAMPLE}
    if not len(index) or any(fields[0] not in sections_of(run).places for run in runs):
        return InputCheck("not checked", index[:0])
    differing, all_same, in_size_alone = [], True, True
    for start in range(0, len(index), _STEP):
        part = index[start : start + _STEP]
        ours, theirs = ([np.asarray(r.read(f, part)) for f in fields if f in sections_of(r).places] for r in runs)
        same = np.any([(a == b).all(axis=1) & (a[:, 1] != digests.UNKNOWN) for a in ours for b in theirs], axis=0)
        known = (ours[0][:, 1] != digests.UNKNOWN) & (theirs[0][:, 1] != digests.UNKNOWN)
        has_one_size = ours[0][:, 1] == theirs[0][:, 1]
        # A mismatch proves nothing where one side hashed its samples before a collate function and the
        # other after it; or where samples of different sizes may differ only in their padding, or as text
        # does from its tokens.
        if digests.RAW in stages and len(stages) > 1:
            known[:] = False
        elif stages != {digests.SAMPLE}:
            known &= has_one_size
        differing.append(part[known & ~same])
        all_same &= bool(same.all())
        # Where both have left out their padding, it explains nothing.
        in_size_alone &= not (known & ~same & (has_one_size | (len(ours) == len(theirs) == 2))).any()
    found = np.concatenate(differing)
    return InputCheck("different" if len(found) else "same" if all_same else "not checked", found, in_size_alone)
