"""Plant each fault in OpenVINO, LiteRT and MLX, and rewrite their section of docs/faults.md."""

import os

os.environ.update(KERAS_BACKEND="jax", OPENVINO_TELEMETRY_OPTOUT="1")

import isoeval
from tests.engines import litert_files, openvino_files
from tests.mlx import faults as mlx_ports
from tests.support import ROOT

PAGE, HEADING = ROOT / "docs" / "faults.md", "## OpenVINO, LiteRT and MLX\n"
METHOD = """
The faults are planted in the files that each engine's converter wrote, and in a port to MLX. On OpenVINO,
ResNet-18 is `timm/resnet18.a1_in1k`, and each file is saved both in float32 and with the default compression. The other
models have seeded weights.
"""


def named(layer, *sides):
    """Return the layer and the node that ``locate`` names, if it names that layer alone for each pair of sides."""
    results = [isoeval.locate(*own).findings for own in sides]
    if any([finding.layer for finding in findings] != [layer] for findings in results):
        return "missed"
    node = results[0][0].candidate_operation
    return f"`{layer}`" + ("" if node is None else f", `{node.name}`")


def main():
    rows = [
        (engine, model, fault, named(layer, build(), *([build(compress=True)] if engine == "OpenVINO" else [])))
        for engine, cases in (("OpenVINO", openvino_files), ("LiteRT", litert_files), ("MLX", mlx_ports))
        for model, fault, build, layer in cases.CASES
    ]
    found = sum(row[-1] != "missed" for row in rows)
    count = f"**{found} of {len(rows)} faults** are named at their layer, with no other finding."
    table = "".join(f"| {' | '.join(row)} |\n" for row in [("engine", "model", "fault", "named"), ["---"] * 4, *rows])
    PAGE.write_text(f"{PAGE.read_text().partition(HEADING)[0].rstrip()}\n\n{HEADING}{METHOD}\n{count}\n\n{table}")


if __name__ == "__main__":
    main()
