from isoeval_conformance import check_backend
from tests.support import assert_documented

OWN = (
    "PLUGIN",
    "MODULE",
    "LAYER",
    "CALL",
    "CROSS-003",
    "CROSS-004",
    "RUN",
    "OPERATION-005",
    "GRADIENT-001",
    "GRADIENT-002",
    "GRADIENT-004",
)
# The rules for what a framework lacks: gradients on outputs, files, adapters, copies to a device, or shortcuts.
OF_BOTH = ("MODULE-003", "MODULE-015", "MODULE-016", "MODULE-017", "CROSS-004[tiny]")
GAPS = {
    "flax": (*OF_BOTH, "RUN"),
    "keras": (
        *OF_BOTH,
        "MODULE-009",
        "MODULE-013",
        "MODULE-014",
        "LAYER-006",
        "CALL-005",
        "RUN-012",
        "RUN-013",
        "RUN-014",
    ),
}


def test_every_rule_passes_beside_the_other_backends(ported):
    assert_documented(report := check_backend(ported, timeout=120))
    results = report.results
    skipped = [result.id for result in results if result.status != "passed" and result.id.startswith(OWN)]
    assert [id for id in skipped if not id.startswith(GAPS[ported])] == []
