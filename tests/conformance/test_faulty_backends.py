import pytest

from isoeval_conformance import check_backend
from isoeval_conformance.rules import all_rules
from tests.conformance.test_protocol_suites import FAULTS as PROTOCOL_FAULTS

FAULTS = {
    "numpy:collectives:NumbersRanksBackwards": ["RANK-001"],
    "numpy:collectives:SwapsRanks": ["RANK-002", "RANK-003"],
    "numpy:collectives:DropsAnEmptyRank": ["RANK-002", "RANK-004"],
    "numpy:collectives:GivesUpAtOnce": ["RANK-005"],
    "numpy:collectives:WaitsHalfAMinute": ["RANK-006"],
    "numpy:devices:Missing": ["PLUGIN-003"],
    "numpy:devices:SpellsGpu": ["DEVICE-001"],
    "numpy:devices:IgnoresTheDevice": ["DEVICE-004"],
    "numpy:devices:MovesOnlyValues": ["DEVICE-002"],
    "numpy:devices:CannotSynchroniseTheCpu": ["DEVICE-003"],
    "numpy:tensors:IgnoresDtype": ["HASH-003", "HASH-004", "CROSS-001[torch]"],
    "numpy:tensors:IgnoresShape": ["HASH-003"],
    "numpy:tensors:HashesAsFloat64": ["HASH-001"],
    "numpy:tensors:HashesInMemoryOrder": ["HASH-002"],
    "numpy:tensors:HashesTheStartOnly": ["HASH-005"],
    "numpy:tensors:RemembersHashes": ["HASH-006"],
    "numpy:tensors:CloneAliases": ["TENSOR-010"],
    "numpy:tensors:DescribesTheWholeBuffer": ["TENSOR-003"],
    "numpy:tensors:ScalarsBecomeVectors": ["TENSOR-001[float32]"],
    "numpy:tensors:TakesAnUndeclaredDtype": ["TENSOR-001[complex64]"],
    "numpy:tensors:TakesListsForTensors": ["TENSOR-002"],
    "numpy:tensors:ClonesOnlyFloat32": ["TENSOR-010"],
    "numpy:tensors:HashesMinusZeroAsZero": ["HASH-001"],
    "numpy:tensors:LendsFreedMemory": ["TENSOR-013"],
    "numpy:tensors:ForgetsOffsets": ["TENSOR-014"],
    "numpy:tensors:CountsStridesInBytes": ["TENSOR-016"],
    "tiny:modules:TakesFunctionsForModules": ["MODULE-001"],
    "tiny:modules:MisreportsStride": ["MODULE-012"],
    "tiny:modules:InterceptsTheWholeClass": ["CALL-001"],
    "tiny:modules:InterceptsOnce": ["CALL-002"],
    "tiny:modules:ReplicatesWeights": ["CALL-003"],
    "tiny:modules:IsItsOwnReplica": ["CALL-003"],
    "torch::EagerImport": ["PLUGIN-001"],
    "torch:caching:WatchesVersionCounters": ["GUARD-002", "GUARD-003"],
    "torch:caching:OverlooksHooks": ["GUARD-004"],
    "torch:caching:OverlooksGradients": ["GUARD-004"],
    "torch:caching:OverlooksTracers": ["GUARD-009"],
    "torch:caching:TakesRowsSorted": ["GUARD-007"],
    "torch:caching:NeverTraining": ["GUARD-004"],
    "torch:caching:AlwaysObserved": ["GUARD-001"],
    "torch:caching:OverlooksAttributes": ["GUARD-012"],
    "torch:caching:OverlooksVersions": ["GUARD-013"],
    "torch:caching:OverlooksPreHooks": ["GUARD-010"],
    "torch:caching:OverlooksTheGradientOfInputs": ["GUARD-011"],
    "torch:caching:OverlooksPackedState": ["GUARD-014"],
    "torch:caching:OverlooksDraws": ["GUARD-008"],
    "torch:collectives:LocalRankIs0": ["RANK-001"],
    "torch:collectives:SubgroupIsTheWorld": ["RANK-007"],
    "torch:collectives:OverlooksDeadPeers": ["RANK-008"],
    "torch:gradients:IgnoresSeeds": ["GRADIENT-001"],
    "torch:gradients:GivesNoneForZeros": ["GRADIENT-002"],
    "torch:gradients:TrainsTheOriginal": ["GRADIENT-003"],
    "torch:operations:HidesInputs": ["OPERATION-001"],
    "torch:operations:IgnoresReplacements": ["OPERATION-002"],
    "torch:operations:WatchesAfterAnError": ["OPERATION-003"],
    "torch:operations:ReportsNothing": ["OPERATION-005"],
    "onnx:operations:ReportsCopies": ["OPERATION-004"],
    "torch:loaders:KeepsTheShard": ["LOADER-001"],
    "torch:loaders:IgnoresSubsets": ["LOADER-002"],
    "torch:loaders:IgnoresCollate": ["LOADER-005"],
    "torch:loaders:IgnoresBatchSamplers": ["LOADER-005"],
    "torch:loaders:IgnoresWorkerInit": ["LOADER-005"],
    "torch:loaders:DrawsFromTheGlobalGenerator": ["LOADER-006"],
    "torch:loaders:NeverStacks": ["LOADER-007"],
    "torch:loaders:ReordersWithWorkers": ["LOADER-003"],
    "torch:loaders:KnowsNoStreams": ["LOADER-004"],
    "torch:metrics:KeepsAMetricsState": ["METRIC-001"],
    "torch:metrics:TakesTwoArguments": ["METRIC-002"],
    "torch:modules:NeverEvaluates": ["MODULE-002", "MODULE-010"],
    "torch:modules:KeepsGradients": ["MODULE-003"],
    "torch:modules:RestoresOneModeForAll": ["MODULE-004"],
    "torch:modules:TrustsVersionCounters": ["MODULE-007"],
    "torch:modules:OverlooksAutocast": ["MODULE-008", "GUARD-005"],
    "torch:modules:MovesTheOriginal": ["MODULE-009"],
    "torch:modules:BypassesTrain": ["MODULE-013"],
    "torch:modules:UsesInferenceMode": ["MODULE-014"],
    "torch:modules:KeepsTheParallelWrapper": ["RANK-009"],
    "torch:modules:LeavesTheFastPathOff": ["CALL-004"],
    "torch:modules:TakesShortcuts": ["CALL-005"],
    "torch:modules:CompilesACopy": ["MODULE-011"],
    "torch:modules:PatchesWithAClosure": ["GUARD-006"],
    "torch:modules:LosesPrefixes": ["LAYER-001", "LAYER-002", "LAYER-003"],
    "torch:modules:MistakesEmbeddings": ["LAYER-001", "LAYER-004"],
    "torch:modules:MistakesLayerNorms": ["LAYER-001", "LAYER-004"],
    "torch:modules:ReportsStride1": ["LAYER-001"],
    "torch:modules:LeavesAttentionPacked": ["LAYER-001", "CROSS-004[paddle]"],
    "torch:precision:TruncatesCasts": ["PRECISION-001"],
    "torch:precision:OnlyCalls": ["PRECISION-002", "PRECISION-003", "PRECISION-004", "PRECISION-005"],
    "torch:reductions:RanksNaN": ["REDUCE-001"],
    "torch:reductions:RoundsLikelihoods": ["REDUCE-002"],
    "torch:reductions:HashesInFloat32": ["REDUCE-003"],
    "torch:reductions:DropsNaN": ["REDUCE-004"],
    "torch:reductions:JoinsValues": ["REDUCE-005"],
    "torch:reductions:SwapsTheSides": ["REDUCE-006", "REDUCE-007"],
    "torch:precision:LeavesCudnnOff": ["PRECISION-008"],
    "torch:runners:OutputsKeepGradients": ["RUN-011"],
    "torch:runners:IgnoresThreads": ["RUN-012"],
    "torch:sharding:TakesGathersForSums": ["SHARD-001"],
    "torch:sharding:TakesFsdpForTensorParallelism": ["SHARD-002"],
    "torch:sharding:ForgetsPlainParts": ["SHARD-003"],
    "torch:sharding:NamesNoGatheringLayers": ["SHARD-004"],
    "torch:modules:ReportsEveryCall": ["MODULE-015"],
    "torch:modules:ExportsTheFirstResult": ["MODULE-016"],
    "torch:modules:CompilesAnyPart": ["MODULE-017"],
    "torch:modules:InvertsMomentum": ["LAYER-005"],
    "torch:modules:ReadsFloat32": ["LAYER-006"],
    "onnx:operations:CutsOutOneNode": ["OPERATION-006"],
    "torch:operations:HidesEmbeddings": ["OPERATION-007"],
    "torch:operations:ReplacesTheFirstResult": ["OPERATION-008"],
    "torch:gradients:TransposesGradients": ["GRADIENT-004"],
    "torch:gradients:TrainsOnStoredStatistics": ["GRADIENT-005"],
    "torch:precision:KeepsFloat32Copies": ["PRECISION-006"],
    "torch:precision:ReadsPackedIntegers": ["PRECISION-007"],
    "torch:caching:WatchesOnlyAddresses": ["GUARD-015"],
    "torch:caching:FindsNoGradients": ["GUARD-016"],
    "torch:caching:CopiesHooks": ["GUARD-017"],
    "torch:runners:StatesFloat32": ["RUN-013"],
    "torch:runners:StatesAnotherConstant": ["RUN-013"],
    "torch:runners:ForgetsBounds": ["RUN-014"],
    "torch:loaders:LoadsInOrder": ["LOADER-008"],
    "torch:tensors:DropsTheNegativeBit": ["TENSOR-005"],
    "torch:tensors:SharesReadOnlyMemory": ["TENSOR-007", "TENSOR-008"],
    "torch:tensors:MisreadsBigEndian": ["TENSOR-007"],
    "torch:tensors:CloneKeepsTheGradient": ["TENSOR-009"],
    "torch:tensors:MakesFloat64": ["TENSOR-015"],
    "torch:transfers:UploadsLater": ["TRANSFER-002"],
    "torch:transfers:NeverCasts": ["TRANSFER-003"],
    "torch:transfers:CountsMilliseconds": ["TRANSFER-004"],
    "torch:transfers:UploadsInMemoryOrder": ["TRANSFER-001"],
    "onnx:runners:ReusesItsOutputs": ["RUN-003"],
    "onnx:runners:IgnoresOptions": ["RUN-009", "RUN-010"],
    "onnx:runners:IsItsOwnClone": ["RUN-008"],
    "onnx:runners:ForgetsExternalData": ["RUN-006"],
    "onnx:runners:SwapsInputs": ["RUN-011"],
    "onnx:runners:ReturnsRowsBackwards": ["RUN-001", "RUN-004"],
    "onnx:runners:MisstatesShapes": ["RUN-002"],
    "onnx:runners:TakesOnlyPaths": ["RUN-005"],
    "onnx:runners:CastsAnyInput": ["RUN-007"],
    "paddle:modules:KeepsItsOwnLinearLayout": ["MODULE-005", "MODULE-006", "CROSS-003[torch]"],
    "paddle:modules:LeavesTheTracerInEvaluation": ["MODULE-004"],
    "paddle:tensors:CarelessImport": ["PLUGIN-002"],
    "paddle:tensors:CallsNumpy": ["TENSOR-001[bfloat16]", "TENSOR-006", "TENSOR-012"],
    "paddle:tensors:Uint16AsBfloat16": ["TENSOR-001[uint16]", "CROSS-002[numpy]"],
    "paddle:tensors:MisreadsOffsetViews": ["TENSOR-004"],
    "paddle:tensors:MakesTheCallersContiguous": ["TENSOR-011"],
    "llama_cpp:language:LosesTheBos": ["LANGUAGE-001"],
    "llama_cpp:language:ShiftsTheLogits": ["LANGUAGE-002"],
    "llama_cpp:language:SortsThePrompts": ["LANGUAGE-003"],
    "llama_cpp:language:KeepsItsOwnNames": ["LANGUAGE-004"],
    "llama_cpp:language:IgnoresOtherWeights": ["LANGUAGE-005"],
    "openai:language:AnswersBackwards": ["LANGUAGE-006"],
}


@pytest.mark.parametrize(
    "fault", [pytest.param(own, marks=pytest.mark.llama if ":language:" in own else pytest.mark.slow) for own in FAULTS]
)
def test_a_fault_is_caught_by_its_rule(fault, plant, failures_in_fork):
    # PLUGIN-003 is the control: the faulty backend loads, so the others fail for the fault's own sake.
    rules, nproc = [*FAULTS[fault], "PLUGIN-003"], 3 if fault.startswith("numpy") else 2
    backend = plant(fault)
    if backend == "torch" and not any(id.startswith(("PLUGIN", "RANK", "SHARD", "CROSS")) for id in FAULTS[fault]):
        failed = failures_in_fork(rules)
    else:
        results = check_backend(backend, rules=rules, nproc=nproc, raise_on_failure=False).results
        failed = [result.id for result in results if result.status == "failed"]
    assert sorted(failed) == sorted(FAULTS[fault])


def test_every_rule_has_a_fault_that_fails_it():
    failed = {id.partition("[")[0] for ids in FAULTS.values() for id in ids} | {id for _, _, id in PROTOCOL_FAULTS}
    assert [rule.id for rule in all_rules() if rule.id not in failed] == []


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
