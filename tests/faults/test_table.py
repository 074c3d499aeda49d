"""Plants each fault, and writes docs/faults.md anew, as build/faults.md."""

import pytest

from tests.faults import models
from tests.faults.cases import FAULTS, RIGHT
from tests.faults.running import is_named, located
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")
PAGE, MARK = ROOT / "docs" / "faults.md", "<!-- The rest is written by the test. -->\n"


def title(case):
    return f"{case.side}, {case.architecture}, {case.fault}"


@pytest.mark.slow
@pytest.mark.parametrize("case", FAULTS, ids=title)
def test_a_fault_is_named_at_its_layer_in_15_lines(case):
    found = located(case)
    assert is_named(case, found), found
    assert len(str(found).splitlines()) <= 15


@pytest.mark.slow
@pytest.mark.parametrize("case", RIGHT, ids=title)
def test_a_right_port_has_no_finding(case):
    assert located(case).findings == ()


def row(*cells):
    return f"| {' | '.join(cells)} |"


def place(case, found):
    if not is_named(case, found):
        return "missed"
    first, others = found.findings[0], len(found.findings) - 1
    name = "" if first.candidate_operation is None else f", `{first.candidate_operation.name}`"
    more = f", and {others} more like it" if others else ""
    return f"`{first.layer or '(the model)'}`{name}{more}"


def beside_peers(case, found):
    from tests.faults import peers

    path = models.in_onnx(case.architecture, case.edit)
    said = [peer(case.architecture, path) for peer in (peers.polygraphy, peers.torch_verification)]
    path.unlink()
    return row(case.architecture, case.fault, "none" if found else f"{len(found.findings)} finding", *said)


@pytest.mark.faults
def test_the_table():
    faults, right = ([(case, located(case)) for case in cases] for cases in (FAULTS, RIGHT))
    named, passed = sum(is_named(*result) for result in faults), sum(bool(found) for _, found in right)
    lines = [
        f"**{named} of {len(faults)} faults** are named at their operation or layer, with no other finding. "
        f"{passed} of {len(right)} right ports have none.\n",
        "| sides | model | fault | named |\n|---|---|---|---|",
        *(row(case.side, case.architecture, case.fault, place(case, found)) for case, found in faults),
        "\n## Beside other tools\n",
        "| ONNX file | fault | isoeval | Polygraphy | `torch.onnx.verification` |\n|---|---|---|---|---|",
        *(beside_peers(case, found) for case, found in (*faults, *right) if case.side == "ONNX"),
    ]
    table = ROOT / "build" / "faults.md"
    table.parent.mkdir(exist_ok=True)
    before, after = PAGE.read_text().partition(MARK)[0], "".join(PAGE.read_text().partition("\n## OpenVINO")[1:])
    table.write_text(before + MARK + "\n" + "\n".join(lines) + "\n" + after)
    assert (named, passed) == (len(FAULTS), len(RIGHT))
