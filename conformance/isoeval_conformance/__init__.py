"""The specification of an isoeval backend, cache, accumulator and writer, in executable form."""

from isoeval_conformance.features import Feature
from isoeval_conformance.kit import (
    CachingKit,
    CollectivesKit,
    Kit,
    LanguageKit,
    LoadersKit,
    MetricsKit,
    ModulesKit,
    RunnersKit,
)
from isoeval_conformance.report import ConformanceError, Report
from isoeval_conformance.results import Result
from isoeval_conformance.suites import (
    check_accumulator,
    check_backend,
    check_cache,
    check_writer,
    parametrize_with_rules,
)

__all__ = [
    "CachingKit",
    "CollectivesKit",
    "ConformanceError",
    "Feature",
    "Kit",
    "LanguageKit",
    "LoadersKit",
    "MetricsKit",
    "ModulesKit",
    "Report",
    "Result",
    "RunnersKit",
    "check_accumulator",
    "check_backend",
    "check_cache",
    "check_writer",
    "parametrize_with_rules",
]
