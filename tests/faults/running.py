"""What ``locate`` says of a case."""

import re

import isoeval
from tests.faults import models


def located(case):
    architecture = case.architecture
    own, edit = case.edit if isinstance(case.edit, tuple) else (None, case.edit)
    reference = models.original(architecture) if own is None else models.in_torch(architecture, own)
    build = models.in_onnx if case.side == "ONNX" else models.in_paddle if "Paddle" in case.side else models.in_torch
    candidate = build(architecture, edit)
    if case.side == "two recordings":
        candidate = models.recorded(candidate, architecture)
    if "recording" in case.side:
        return isoeval.locate(models.recorded(reference, architecture), candidate)
    return isoeval.locate(reference, candidate, models.data_of(architecture))


def is_named(case, found):
    """Say whether the fault is named at its layer, in the right words, and nothing else is."""
    at_its_layer = all(re.fullmatch(case.layers, finding.layer) for finding in found.findings)
    return bool(found.findings) and at_its_layer and case.words in str(found)
