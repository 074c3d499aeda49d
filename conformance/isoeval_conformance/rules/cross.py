"""Rules for each pair of this backend and another that is installed."""

from __future__ import annotations

import xxhash

import isoeval
from isoeval.plugins.registry import registered_specs
from isoeval_conformance import nested
from isoeval_conformance.expectations import NotApplicable, expect_bits, expect_close, expect_equal, expect_refusal
from isoeval_conformance.inputs import model_weights
from isoeval_conformance.rule import rule
from isoeval_conformance.rules.hashing import expected_encoding
from isoeval_conformance.rules.modules import NEEDS, expect_outputs, new_model
from isoeval_conformance.subject import Subject


def _others(backend: str, capability: str = "tensors") -> list[str]:
    available = {info.name for info in isoeval.list_backends() if info.available} - {backend}
    return [spec.name for spec in registered_specs() if spec.name in available and capability in spec.capabilities]


@rule("CROSS-001", "tensors", each=_others, call="isoeval.fingerprint(x)")
def fingerprints_are_equal(subject: Subject, other: str) -> None:
    """Equal values have the same fingerprint in both backends."""
    theirs = isoeval.get_backend(other).tensors
    for tensor, array in subject.all_tensors():
        if array.dtype.name in theirs.dtypes:
            expected = xxhash.xxh3_128_hexdigest(expected_encoding(array))
            found = {subject.name: isoeval.fingerprint(tensor), other: isoeval.fingerprint(theirs.from_host(array))}
            expect_equal(found, dict.fromkeys(found, expected))


@rule("CROSS-002", "tensors", each=_others, call="isoeval.convert(x, other)")
def converts_there_and_back(subject: Subject, other: str) -> None:
    """A tensor converts to the other backend and back bit for bit, or is refused if the other lacks its dtype."""
    theirs = isoeval.get_backend(other).tensors
    for cases in (subject.all_tensors(), subject.random_views()):
        for tensor, array in cases:
            if array.dtype.name not in theirs.dtypes:
                expect_refusal(isoeval.UnsupportedError, isoeval.convert, tensor, other)
                continue
            there = isoeval.convert(tensor, other)
            expect_equal(isoeval.backend_of(there).name, other)
            expect_bits(theirs.to_host(there), array)
            subject.expect_tensor(isoeval.convert(there, subject.name), array)


@rule(
    "CROSS-003",
    *NEEDS,
    each=lambda backend: _others(backend, "modules"),
    call="isoeval.copy_weights(source, target), then target(x)",
)
def weights_cross_both_ways(subject: Subject, other: str) -> None:
    """copy_weights carries the kit's model to the other backend and back."""
    partner = _partner(other)
    blank = {name: array * 0 + 1 for name, array in model_weights().items()}
    there, back = new_model(partner, blank), new_model(subject, blank)
    isoeval.copy_weights(new_model(subject), there)
    subject.given(f"the kit's model, copied to {other}")
    expect_outputs(partner, there, model_weights())
    subject.given(f"the kit's model, copied back from {other}")
    isoeval.copy_weights(there, back)
    expect_outputs(subject, back, model_weights())


@rule("CROSS-004", *NEEDS, each=lambda backend: _others(backend, "modules"), call="isoeval.copy_weights(), locate()")
def nested_models_cross(subject: Subject, other: str) -> None:
    """copy_weights carries the nested model to the other backend, and locate then finds nothing."""
    partner = _partner(other)
    subject.given(f"the kit's nested model, and that of {other}")
    blank = {name: array * 0 + 1 for name, array in nested.weights().items()}
    source, target = subject.kit.nested_model(nested.weights()), partner.kit.nested_model(blank)
    isoeval.copy_weights(source, target)
    expect_close(partner.kit.values(partner.run(target, *nested.inputs())), nested.outputs(nested.weights()))
    found = isoeval.locate(source, target, dict(zip(("image", "tokens"), nested.inputs(), strict=True)))
    expect_equal({finding.layer: finding.causes for finding in found.findings}, {})


def _partner(name: str) -> Subject:
    partner = Subject(name)
    try:
        _ = partner.kit
    except isoeval.BackendError as error:
        raise NotApplicable(str(error)) from None
    return partner
