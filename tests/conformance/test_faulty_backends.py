import pytest

from isoeval_conformance import check_backend

FAULTS = {
    "torch::EagerImport": ["PLUGIN-001"],
    "paddle:tensors:CarelessImport": ["PLUGIN-002"],
    "numpy:devices:Missing": ["PLUGIN-003"],
    "numpy:tensors:IgnoresDtype": ["HASH-003", "HASH-004", "CROSS-001[torch]"],
    "numpy:tensors:IgnoresShape": ["HASH-003"],
    "numpy:tensors:HashesAsFloat64": ["HASH-001"],
    "numpy:tensors:HashesInMemoryOrder": ["HASH-002"],
    "numpy:tensors:HashesTheStartOnly": ["HASH-005"],
    "numpy:tensors:RemembersHashes": ["HASH-006"],
    "numpy:tensors:CloneAliases": ["TENSOR-010"],
    "numpy:tensors:CountsTheWholeBuffer": ["TENSOR-003"],
    "numpy:tensors:ScalarsBecomeVectors": ["TENSOR-001[float32]"],
    "numpy:tensors:TakesAnUndeclaredDtype": ["TENSOR-001[complex64]"],
    "numpy:tensors:TakesListsForTensors": ["TENSOR-002"],
    "numpy:tensors:ClonesOnlyFloat32": ["TENSOR-010"],
    "numpy:tensors:HashesMinusZeroAsZero": ["HASH-001"],
    "numpy:collectives:NumbersRanksBackwards": ["RANK-001"],
    "numpy:collectives:SwapsRanks": ["RANK-002", "RANK-003"],
    "numpy:collectives:DropsAnEmptyRank": ["RANK-002", "RANK-004"],
    "numpy:collectives:GivesUpAtOnce": ["RANK-005"],
    "numpy:devices:SpellsGpu": ["DEVICE-001"],
    "numpy:devices:IgnoresTheDevice": ["DEVICE-004"],
    "torch:tensors:DropsTheNegativeBit": ["TENSOR-005"],
    "torch:tensors:SharesReadOnlyMemory": ["TENSOR-007", "TENSOR-008"],
    "torch:modules:NeverEvaluates": ["MODULE-002", "MODULE-010"],
    "torch:modules:KeepsGradients": ["MODULE-003"],
    "torch:modules:RestoresOneModeForAll": ["MODULE-004"],
    "torch:modules:TrustsVersionCounters": ["MODULE-007"],
    "torch:modules:OverlooksAutocast": ["MODULE-008", "GUARD-005"],
    "torch:modules:MovesTheOriginal": ["MODULE-009"],
    "torch:caching:WatchesVersionCounters": ["GUARD-002"],
    "torch:caching:OverlooksHooks": ["GUARD-004"],
    "torch:caching:OverlooksGradients": ["GUARD-004"],
    "torch:caching:OverlooksTracers": ["GUARD-009"],
    "torch:caching:TakesRowsSorted": ["GUARD-007"],
    "torch:loaders:KeepsTheShard": ["LOADER-001"],
    "torch:loaders:IgnoresSubsets": ["LOADER-002"],
    "torch:transfers:UploadsLater": ["TRANSFER-002"],
    "torch:transfers:NeverCasts": ["TRANSFER-003"],
    "torch:transfers:CountsMilliseconds": ["TRANSFER-004"],
    "torch:reductions:RanksNaN": ["REDUCE-001"],
    "torch:reductions:RoundsLikelihoods": ["REDUCE-002"],
    "torch:reductions:HashesInFloat32": ["REDUCE-003"],
    "torch:reductions:DropsNaN": ["REDUCE-004"],
    "torch:precision:TruncatesCasts": ["PRECISION-001"],
    "torch:precision:OnlyCalls": ["PRECISION-002", "PRECISION-003"],
    "onnx:runners:ReusesItsOutputs": ["RUN-003"],
    "onnx:runners:IgnoresOptions": ["RUN-009", "RUN-010"],
    "onnx:runners:IsItsOwnClone": ["RUN-008"],
    "onnx:runners:ForgetsExternalData": ["RUN-006"],
    "paddle:tensors:CallsNumpy": ["TENSOR-001[bfloat16]", "TENSOR-006", "TENSOR-012"],
    "paddle:tensors:Uint16AsBfloat16": ["TENSOR-001[uint16]", "CROSS-002[numpy]"],
    "paddle:tensors:MisreadsOffsetViews": ["TENSOR-004"],
    "paddle:tensors:MakesTheCallersContiguous": ["TENSOR-011"],
    "paddle:modules:KeepsItsOwnLinearLayout": ["MODULE-005", "MODULE-006", "CROSS-003[torch]"],
    "paddle:modules:LeavesTheTracerInEvaluation": ["MODULE-004"],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_by_its_rule(fault, plant):
    # PLUGIN-003 is the control: the faulty backend loads, so the others fail for the fault's own sake.
    results = check_backend(plant(fault), rules=[*FAULTS[fault], "PLUGIN-003"], nproc=3, raise_on_failure=False).results
    assert sorted(result.id for result in results if result.status == "failed") == sorted(FAULTS[fault])


@pytest.mark.parametrize(
    ("fault", "rule", "value"),
    [
        ("numpy:tensors:CrashesInClone", "TENSOR-009", "crashed the interpreter, with signal SIGSEGV"),
        ("numpy:tensors:HangsInClone", "TENSOR-009", "it hung"),
        ("paddle:tensors:FromDlpack", "TENSOR-014", "it hung"),
    ],
)
def test_a_crash_or_hang_fails_its_rule_and_the_next_still_runs(fault, rule, value, plant):
    timeout = 6 if fault.startswith("numpy") else 15
    first, second = check_backend(
        plant(fault), rules=[rule, "HASH-001"], timeout=timeout, raise_on_failure=False
    ).results
    assert (first.status, second.status) == ("failed", "passed")
    assert value in first.value
    assert first.input.startswith(("bool (2, 3)", "float32 (8, 4)"))
