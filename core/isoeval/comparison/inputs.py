"""Whether two runs saw the same inputs."""

from __future__ import annotations

import numpy as np

from isoeval.data import digests
from isoeval.host import Array
from isoeval.runs.run import Run, sections_of
from isoeval.runs.sections import OWN_SECTION

_STEP = 65536


def check_inputs_of(reference: Run, candidate: Run, index: Array, any_preprocess: bool) -> tuple[str, Array]:
    """Return ``"same"``, ``"different"`` or ``"not checked"``, and the samples whose inputs differ.

    With ``any_preprocess``, the two may have preprocessed their samples otherwise, and only the text before counts.
    """
    runs, field = (reference, candidate), digests.FULL_NAME
    stages = {run.provenance.get("input_stage") for run in runs}
    if any_preprocess and any(run.provenance.get("schema", {}).get("preprocessed") for run in runs):
        field, stages = f"{OWN_SECTION}/{digests.TEXT_FIELD}", {digests.SAMPLE}
    if not len(index) or any(field not in sections_of(run).places for run in runs):
        return "not checked", index[:0]
    differing, all_same = [], True
    for start in range(0, len(index), _STEP):
        part = index[start : start + _STEP]
        one, other = (np.asarray(run.read(field, part)) for run in runs)
        known = (one[:, 1] != digests.UNKNOWN) & (other[:, 1] != digests.UNKNOWN)
        same = known & (one == other).all(axis=1)
        # A mismatch proves nothing where one side hashed its samples before a collate function and the
        # other after it; or where samples of different sizes may differ only in their padding, or as text
        # does from its tokens.
        if digests.RAW in stages and len(stages) > 1:
            known[:] = False
        elif stages != {digests.SAMPLE}:
            known &= one[:, 1] == other[:, 1]
        differing.append(part[known & ~same])
        all_same &= bool(same.all())
    found = np.concatenate(differing)
    return "different" if len(found) else "same" if all_same else "not checked", found
