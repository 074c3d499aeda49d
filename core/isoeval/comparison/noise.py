"""Telling a fault from rounding, by running modules again in a higher precision."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from isoeval.base.closeness import NOISE_FACTOR, PRECISIONS, coarsest, is_low, limit_for
from isoeval.base.errors import UnsupportedError, is_system_failure
from isoeval.base.numerics import compressed_to
from isoeval.base.text import counted, first_line
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.live import LiveSides, Samples, worst_samples
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import ROLES, Side
from isoeval.comparison.stored import judge_stored
from isoeval.comparison.verdict import judge
from isoeval.evaluation.rerunning import Rerun, most_noise, run_together, run_with_rounding
from isoeval.evaluation.run import Run
from isoeval.models.compression import are_compressed_alike, compressed_alike, rounded_otherwise, with_rounded_weights
from isoeval.models.deployed import FileCallee
from isoeval.models.intercepting import intercepting
from isoeval.models.live import LiveCallee
from isoeval.models.precision import FULL, in_float32, in_float64, observed_precision, with_rounding
from isoeval.models.routing import Routes

REFERENCE, CANDIDATE = ROLES
# Rounding each layer's output shows about half the cost of a precision, in which layers also round within.
_SIMULATED_FACTOR = 2
# The root mean square of an error that is uniform within half a step.
_ROUNDING_IN_STEPS = 12**-0.5

# How far rounding moves each output, by field.
Noise = dict[str, float]


class _Float32Check(NamedTuple):
    """Two modules in float32 on some samples, the reference's noise on those, and each side's largest."""

    comparison: Comparison
    noise: Noise
    costs: dict[str, float]


def judge_models(live: LiveSides, criteria: Criteria, check_float32: bool) -> tuple[Comparison, Criteria]:
    """Compare two sides of which some are models. Return the result, and the criteria with the measured limits."""
    modules, precisions = live.modules, {role: side.precision for role, side in live.sides.items()}
    are_checked = check_float32 and len(modules) == 2
    if check_float32 and (dtype := _compression_of(live)):
        with suppress(UnsupportedError):  # A backend that cannot measure it has the dtype's default limit.
            return _with_limit_noted(*_judge_compressed(live, criteria, dtype), dtype, "a side")
    if not (are_checked and any(map(is_low, precisions.values()))):
        result = (judge_stored if check_float32 else judge)(live.sides[REFERENCE], live.sides[CANDIDATE], criteria)
        if not _fails_by_degree(result) or REFERENCE not in modules:
            return result, criteria
        precisions.update(_observed_precisions(live) if check_float32 else {})
    precision = coarsest(*precisions.values())
    if are_checked and is_low(precision):
        result, criteria = _judge_with_float32(live, criteria, precisions)
    elif noise := _noise_of_worst(live, result, precisions, criteria):
        wider, criteria = _judge_within(live, dataclasses.replace(criteria, precision=precision), noise, precision)
        result = dataclasses.replace(wider, float32=result.float32)
    if len(modules) == 2 and _fails_by_degree(result):
        result = _judge_on_same_routes(live, result, criteria, precision)
    return _with_limit_noted(result, criteria, precision, "the reference")


def _with_limit_noted(result: Comparison, criteria: Criteria, precision: str, side: str) -> tuple[Comparison, Criteria]:
    used = [
        limit
        for name, limit in criteria.measured.items()
        if name in result.fields and result.fields[name].tolerance == limit
    ]
    widest = max(used, default=0)
    if result.passed and widest > PRECISIONS[precision].tolerance:
        result = _with_note(result, f"the limit is {widest:.1e}, since rounding to {precision} moves {side} so much")
    return result, criteria


def largest_errors(result: Comparison) -> dict[str, float]:
    """Return each field's largest error, whether or not it fails."""
    return {name: max([own.scaled_error, *own.worst_errors]) for name, own in result.fields.items()}


def most_different(live: LiveSides, criteria: Criteria, result: Comparison) -> list[int]:
    """Return the samples that differ most, whether or not they fail."""
    strict = dict.fromkeys(result.fields, PRECISIONS["float64"].rounding)
    return worst_samples(_judge(live, dataclasses.replace(criteria, tolerance=None, measured=strict)))


def _compression_of(live: LiveSides) -> str | None:
    """Return the dtype of files' weights, if that is all the sides have rounded, and its cost can be measured."""
    dtypes = {role: compressed_to(side.run.provenance) for role, side in live.sides.items()}
    if any(is_low(live.sides[role].precision) for role in ROLES if dtypes[role] is None):
        return None
    found = {role: dtype for role, dtype in dtypes.items() if dtype}
    can_measure = REFERENCE in live.modules or found.keys() <= live.jobs.keys()
    return coarsest(*found.values()) if found and can_measure else None


def _judge_compressed(live: LiveSides, criteria: Criteria, dtype: str) -> tuple[Comparison, Criteria]:
    """Compare with a file whose weights have 16 bits, within what such rounding does to the reference or the file.

    If the file's rounding can be repeated exactly on a module, the two are also compared with it, at float32's limit.
    """
    module, own = live.modules.get(REFERENCE), dataclasses.replace(criteria, precision=dtype)
    result = _judge(live, criteria)
    reruns = live.reruns(
        {*live.sides[REFERENCE].run.index[: live.few].tolist(), *most_different(live, criteria, result)}
    )
    callees = {role: rerun.job.model.callee for role, rerun in reruns.items()}
    files = {role: file for role, file in callees.items() if isinstance(file, FileCallee) and file.compressed}
    if len(files) == 2 and are_compressed_alike(*files.values()):
        criteria = dataclasses.replace(criteria, precision=FULL, is_checked_in_float32=True)
        return _judge(live, criteria), criteria
    noise = dict.fromkeys(result.fields, 0.0)
    if module is not None:
        noise = _distance(reruns[REFERENCE], with_rounded_weights(module, dtype), module, None, own)
        if files and (alike := compressed_alike(module, files[CANDIDATE].compressed)) is not None:
            runs = reruns[REFERENCE].of(alike).run(), reruns[CANDIDATE].run()
            exact = _judge_in_float32(list(map(live.side, ROLES, runs)), reruns[REFERENCE], module, criteria)
            checked = dataclasses.replace(criteria, is_checked_in_float32=True)
            result, criteria = _judge_within(live, checked, noise, dtype)
            return dataclasses.replace(result, float32=exact), criteria
    result, measured = _judge_within(live, criteria, noise, dtype)
    if not _fails_by_degree(result) or max(largest_errors(result).values()) > _most_for_a_file(dtype):
        return result, measured
    for role, file in files.items():
        names = {field.candidate_name: name for name, field in result.fields.items()} if role == CANDIDATE else {}
        noise = _largest(noise, {names.get(name, name): e for name, e in _file_noise(reruns[role], file, own).items()})
    return _judge_within(live, criteria, noise, dtype)


def _file_noise(rerun: Rerun, file: FileCallee, criteria: Criteria) -> Noise:
    """Return what the rounding of its own constants does to a file, some of which no module has."""
    run, most = rerun.run(), _most_for_a_file(str(criteria.precision)) / NOISE_FACTOR
    errors = _largest(*(_errors_between(run, rerun.of(other).run(), criteria) for other in rounded_otherwise(file)))
    return {name: min(_ROUNDING_IN_STEPS * error, most) for name, error in errors.items()}


def _most_for_a_file(dtype: str) -> float:
    """Return the widest limit that a file may earn by its own sensitivity, which a fault can raise too."""
    return limit_for(PRECISIONS[dtype].tolerance, dtype)


def _judge_with_float32(
    live: LiveSides, criteria: Criteria, precisions: Mapping[str, str]
) -> tuple[Comparison, Criteria]:
    """Compare two modules in float32 on the first samples and the worst, and then as they ran within their noise."""
    precision = coarsest(*precisions.values())
    criteria = dataclasses.replace(criteria, precision=precision, is_checked_in_float32=True)
    try:
        checks = [_check_in_float32(live, live.few, precisions, criteria)]
        # Some samples are far more sensitive to rounding than the first ones, and some faults show only on a few.
        has_more = checks[0].comparison and len(live.sides[REFERENCE].run) > checks[0].comparison.samples
        if has_more and (worst := most_different(live, criteria, checks[0].comparison)):
            checks.append(_check_in_float32(live, worst, precisions, criteria))
    except Exception as cause:  # Whatever the models' own code raises.
        return without_float32(_judge(live, criteria), criteria, cause), criteria
    noise = _largest(*(check.noise for check in checks))
    criteria = dataclasses.replace(criteria, measured={name: limit_for(own, precision) for name, own in noise.items()})
    result = dataclasses.replace(
        _judge(live, criteria),
        precisions=dict(precisions),
        float32=next((check.comparison for check in checks if not check.comparison), checks[0].comparison),
        rounding_errors=_largest(*(check.costs for check in checks)),
    )
    return result, criteria


def without_float32(result: Comparison, criteria: Criteria, cause: Exception) -> Comparison:
    """Fail a result whose float32 check could not be made, unless its outputs are too close to need one."""
    if max(largest_errors(result).values(), default=0) <= PRECISIONS[FULL].tolerance:
        return result
    fix = "Give a smaller batch_size=, or" if is_system_failure(cause) else "To go without that check,"
    problem = (
        f"the two could not be run in float32, so a fault may hide in {criteria.precision}'s rounding: "
        f"{first_line(cause).rstrip('.')}. {fix} pass check_float32=False or --no-check-float32"
    )
    return dataclasses.replace(result, problems=(*result.problems, problem))


def _check_in_float32(
    live: LiveSides, samples: Samples, precisions: Mapping[str, str], criteria: Criteria
) -> _Float32Check:
    reruns, modules, strict = live.reruns(samples), live.modules, criteria.in_float32()
    widened = dict(zip(ROLES, in_float32([modules[role] for role in ROLES]), strict=True))
    exact = {role: reruns[role].of(widened[role]).run() for role in ROLES}
    sides = [live.side(role, exact[role]) for role in ROLES]
    comparison = _judge_in_float32(sides, reruns[REFERENCE], modules[REFERENCE], criteria)
    for role in ROLES if comparison else ():
        compiled = _compiled_in_float32(reruns[role], modules[role], strict) if is_low(precisions[role]) else None
        comparison = comparison if compiled is None or compiled else compiled
    own = {
        role: _distance(reruns[role], modules[role], widened[role], exact[role], criteria)
        for role in ROLES
        if is_low(precisions[role])
    }
    simulated = _simulated_noise(reruns[REFERENCE], [modules[role] for role in ROLES], precisions, criteria)
    costs = {role: max(errors.values(), default=0.0) for role, errors in own.items()}
    return _Float32Check(comparison, _largest(own.get(REFERENCE, {}), simulated), costs)


def _judge_in_float32(sides: Sequence[Side], rerun: Rerun, reference: LiveCallee, criteria: Criteria) -> Comparison:
    """Compare two runs in float32. If they are a little too far apart, the reference's noise may raise the limit."""
    strict = criteria.in_float32()
    if not _fails_by_degree(comparison := judge(sides[0], sides[1], strict)):
        return comparison
    noise = _float32_noise(rerun, in_float32([reference])[0], reference, criteria)
    limits = {name: limit_for(error, FULL) for name, error in noise.items()}
    return judge(sides[0], sides[1], dataclasses.replace(strict, measured=limits))


def _compiled_in_float32(rerun: Rerun, module: LiveCallee, criteria: Criteria) -> Comparison | None:
    """Compare a module's compiled code with its eager code, which is what ``in_float32`` runs. None if it has none."""
    is_loaded_so = rerun.job.model.mode != "eager"
    if not (is_loaded_so or module.is_compiled()):
        return None
    with suppress(UnsupportedError), module.backend.precision.float32_weights(module.module):
        step = next(iter(rerun.steps))
        if is_low(observed_precision(module, step.args, step.kwargs)):  # Its own code rounds, as with an autocast.
            return None
        with intercepting(module, (), None):
            eager = rerun.of(module).run()
        compiled = rerun.of(module.with_function(module.compile_part(module.module)) if is_loaded_so else module).run()
        return judge(Side("eager", eager), Side("compiled", compiled), dataclasses.replace(criteria, fields=None))
    return None


def _noise_of_worst(live: LiveSides, result: Comparison, precisions: Mapping[str, str], criteria: Criteria) -> Noise:
    """Return the reference's noise on the samples that fail worst, or none if it cannot be measured."""
    module, precision = live.modules[REFERENCE], coarsest(*precisions.values())
    criteria = dataclasses.replace(criteria, precision=precision)
    # No measurement can excuse more than the widest limit.
    if max(largest_errors(result).values()) > limit_for(math.inf, precision):
        return {}
    rerun = live.reruns(worst_samples(result))[REFERENCE]
    if not is_low(precision):
        return _float32_noise(rerun, module, module, criteria)
    with suppress(Exception):  # Whatever the model's own code raises. The comparison then fails as it did.
        own = _distance(rerun, module, in_float32([module])[0], None, criteria) if is_low(precisions[REFERENCE]) else {}
        return _largest(own, _simulated_noise(rerun, [module], precisions, criteria))
    return {}


def _float32_noise(rerun: Rerun, single: LiveCallee, module: LiveCallee, criteria: Criteria) -> Noise:
    """Return the distance of ``single`` from its module in float64, where float32's own limit does not cover it."""
    with suppress(Exception):  # The backend or the model may lack float64. The comparison then fails as it did.
        errors = _distance(rerun, single, in_float64(module), None, dataclasses.replace(criteria, precision=FULL))
        return {name: error for name, error in errors.items() if limit_for(error, FULL) > PRECISIONS[FULL].tolerance}
    return {}


def _simulated_noise(
    rerun: Rerun, modules: list[LiveCallee], precisions: Mapping[str, str], criteria: Criteria
) -> Noise:
    """Return what rounding to the coarser precision does to the first module, and to its weights if they are finer."""
    precision = str(criteria.precision)
    is_coarsest = precisions[REFERENCE] == precision
    start = in_float32(modules)[0] if is_coarsest else modules[0]
    errors = _distance(rerun, with_rounding(modules, precision), start, None, criteria)
    return errors if is_coarsest else {name: _SIMULATED_FACTOR * error for name, error in errors.items()}


def _distance(rerun: Rerun, coarse: LiveCallee, fine: LiveCallee, known: Run | None, criteria: Criteria) -> Noise:
    """Return the error of each floating-point output between two forms of one model."""
    one, other = run_with_rounding(rerun, coarse, fine, known, str(criteria.precision))
    most = most_noise(coarse, str(criteria.precision))
    return {name: min(error, most) for name, error in _errors_between(one, other, criteria).items()}


def _errors_between(one: Run, other: Run, criteria: Criteria) -> Noise:
    own = criteria.against_itself(criteria.precision, is_checked_in_float32=True)
    result = judge(Side("", one), Side("", other), own)
    return {name: e for name, e in largest_errors(result).items() if result.fields[name].tolerance and math.isfinite(e)}


def _judge_on_same_routes(live: LiveSides, result: Comparison, criteria: Criteria, precision: str) -> Comparison:
    """Compare all samples again, with the candidate taking the reference's routes at near ties, if there are any."""
    modules, routes = live.modules, Routes(precision)
    leader = routes.leader(modules[REFERENCE])
    with suppress(Exception):  # Whatever a model makes of being watched. The comparison then fails as it did.
        live.reruns(1)[REFERENCE].of(leader).run()
        if not routes.exist:
            return result
        reruns, unled = live.reruns(None), Routes(precision).follower(modules[CANDIDATE])
        followers = [reruns[CANDIDATE].of(own) for own in (routes.follower(modules[CANDIDATE]), unled)]
        runs = run_together([reruns[REFERENCE].of(leader), *followers])
        ours, theirs, watched = (live.side(role, run) for role, run in zip((*ROLES, CANDIDATE), runs, strict=True))
        # Being watched must not have repaired the candidate, as it would by turning a faulty compiler off.
        itself = criteria.against_itself(precision, is_checked_in_float32=True)
        limits = {own.candidate_name: own.tolerance for own in result.fields.values()}
        if routes.flips and judge(live.sides[CANDIDATE], watched, dataclasses.replace(itself, tolerance=limits)):
            note = (
                f"{counted(routes.flips, 'routing decision')} flipped on a near tie, "
                "so the candidate was compared on the reference's routes"
            )
            return _with_note(dataclasses.replace(result, fields=judge(ours, theirs, criteria).fields), note)
    return result


def _observed_precisions(live: LiveSides) -> dict[str, str]:
    """Return the precisions that the modules' layers give, which shows an autocast in a model's own code."""
    with suppress(Exception):  # Whatever a model makes of being watched.
        steps = {role: next(iter(rerun.steps)) for role, rerun in live.reruns(2).items()}
        return {
            role: coarsest(live.sides[role].precision, observed_precision(module, steps[role].args, steps[role].kwargs))
            for role, module in live.modules.items()
        }
    return {}


def _fails_by_degree(result: Comparison) -> bool:
    """Return whether a comparison fails only for floats that are too far apart, as rounding could make them."""
    failing = [own for own in result.fields.values() if not own.passed]
    are_near = all(own.tolerance and not own.problems and math.isfinite(own.worst_errors[0]) for own in failing)
    return bool(failing) and are_near and not result.problems and (result.float32 is None or result.float32.passed)


def _judge(live: LiveSides, criteria: Criteria) -> Comparison:
    return judge(live.sides[REFERENCE], live.sides[CANDIDATE], criteria)


def _judge_within(live: LiveSides, criteria: Criteria, noise: Noise, precision: str) -> tuple[Comparison, Criteria]:
    """Compare within the limits for some measured noise. Return the criteria with those limits too."""
    measured = dataclasses.replace(criteria, measured={name: limit_for(e, precision) for name, e in noise.items()})
    return _judge(live, measured), measured


def _largest(*errors: Mapping[str, float]) -> dict[str, float]:
    return {name: max(own.get(name, 0.0) for own in errors) for each in errors for name in each}


def _with_note(result: Comparison, note: str) -> Comparison:
    return dataclasses.replace(result, notes=(*result.notes, note))
