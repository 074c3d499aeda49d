"""What Polygraphy and torch.onnx.verification say of an edited ONNX file."""

import gc
import logging

import onnx
import torch
from onnxscript import ir
from polygraphy.backend.onnx import modify_outputs
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, CompareFunc
from polygraphy.constants import MARK_ALL
from polygraphy.logger import G_LOGGER
from torch.onnx import verification

from tests.faults import models

TOLERANCE = 1e-4


def changed_output(architecture, path):
    """Return the output of the node that was edited."""
    before = {node.SerializeToString() for node in models.proto_of(architecture).graph.node}
    return next((node.output[0] for node in onnx.load(path).graph.node if node.SerializeToString() not in before), None)


def verdict(flagged, architecture, path):
    order = [name for node in onnx.load(path).graph.node for name in node.output if name in flagged]
    if not order:
        return "none"
    if (changed := changed_output(architecture, path)) is None:
        return f"{len(order)} values"
    is_first = order[0] == changed
    return f"{len(order)} values, the first {'at' if is_first else 'not at'} the node"


def polygraphy(architecture, path):
    """It has no torch side, so it gets the right export, whose names are the same."""
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    files = models.proto_of(architecture).SerializeToString(), path.read_bytes()
    marked = (modify_outputs(onnx.load_from_string(file), outputs=MARK_ALL).SerializeToString() for file in files)
    results = Comparator.run([OnnxrtRunner(SessionFromOnnx(file)) for file in marked], [models.data_of(architecture)])
    (ours,), (theirs,) = results.values()
    passed = CompareFunc.simple(atol=TOLERANCE, rtol=TOLERANCE)(ours, theirs)
    return verdict({name for name, result in passed.items() if not result}, architecture, path)


def torch_verification(architecture, path):
    """It gives each value's largest errors and no verdict. Those beyond the tolerance in both senses count here."""
    right = models.exported(architecture)
    program = torch.onnx.ONNXProgram(ir.load(path), right.exported_program)
    inputs = {name: torch.from_numpy(array) for name, array in models.data_of(architecture).items()}
    logging.disable(logging.WARNING)
    gc.freeze()  # It collects all garbage several times for each node.
    try:
        infos = verification.verify_onnx_program(program, (), inputs, compare_intermediates=True)
    except RuntimeError:  # As when a value has another shape.
        return "raises an error"
    finally:
        gc.unfreeze()
        logging.disable(logging.NOTSET)
    return verdict(
        {info.name for info in infos if min(info.max_abs_diff, info.max_rel_diff) > TOLERANCE}, architecture, path
    )
