"""Plant faults in each file of a backend, and count those that the rules catch, and then the backend's own tests."""

import argparse
import hashlib
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tests.mutation.checks import ROOT, control, first_to_fail, planted, rule_ids, rules_reaching
from tests.mutation.forking import preload
from tests.mutation.mutants import mutants_of

FOR_TESTS = {"torch": ("lightning", "accelerate.data_loader", "transformers.pytorch_utils"), "paddle": ()}


def sample_of(path, count, seed):
    """Return some of a file's mutants, each with the file's name."""
    mutants = list(mutants_of(path.read_text(encoding="utf-8")))
    mutants.sort(key=lambda mutant: hashlib.sha256(f"{seed} {path.name}: {mutant.name}".encode()).digest())
    return [(path.name, mutant) for mutant in mutants[:count]]


def harmless_in(backend):
    """Return the names of the mutants that change nothing on a CPU. A line with # gives the reason for those below."""
    lines = Path(__file__).with_name(f"harmless-{backend}.txt").read_text(encoding="utf-8").splitlines()
    return {line for line in lines if line and not line.startswith("#")}


def catcher_of(backend, trial):
    """Return the stage that catches a mutant, and its check that does, or None twice."""
    file, mutant, stages = trial
    with planted(backend, file, mutant.source) as folder:
        for stage, checks in stages.items():
            if name := first_to_fail(backend, folder, checks):
                return stage, Path(name).name
    return None, None


def summary_of(backend, counts):
    effective = counts["rules"] + counts["tests"] + counts["missed"]
    rules, tests = (counts[stage] / max(effective, 1) for stage in ("rules", "tests"))
    return (
        f"{backend}: {counts.total()} planted, {counts['harmless']} without effect, {counts['missed']} missed. "
        f"Of {effective} with an effect, the rules catch {counts['rules']} ({rules:.1%}) "
        f"and the backend's tests {counts['tests']} more ({tests:.1%}): {rules + tests:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["torch", "paddle"])
    parser.add_argument("--per-file", type=int, default=10)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--files", nargs="+", help="only these files of the backend, such as layers.py")
    parser.add_argument("--only", type=Path, help="an earlier output, whose missed mutants are tried again")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()
    backend, harmless = options.backend, harmless_in(options.backend)
    paths = sorted((ROOT / "backends" / f"isoeval_{backend}").glob("[a-z]*.py"))
    paths = [path for path in paths if path.name in (options.files or [path.name])]
    drawn = [pair for path in paths for pair in sample_of(path, options.per_file, options.seed)]
    if options.only:
        missed = [line for line in options.only.read_text().splitlines() if line.startswith("missed")]
        drawn = [(file, own) for file, own in drawn if any(line.endswith(f"{file}: {own.name}") for line in missed)]
    test_files = {file: ROOT / "tests" / "backends" / backend / f"test_{file}" for file, _ in drawn}
    test_files = {file: str(path) for file, path in test_files.items() if path.exists()}
    preload(backend, ("pytest", "hypothesis", *FOR_TESTS[backend]))
    counts = Counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        rules = [rule for rule in pool.map(partial(control, backend), rule_ids()) if rule]
        tests = dict(zip(test_files, pool.map(partial(control, backend), test_files.values()), strict=True))
        print(f"Without a fault, {len(rules)} rules and {len(tests)} test files pass.", flush=True)
        trials = [
            (
                file,
                own,
                {"rules": rules_reaching(rules, file, own.lines), "tests": [tests[file]] if file in tests else []},
            )
            for file, own in drawn
        ]
        for (file, mutant), (stage, check) in zip(drawn, pool.map(partial(catcher_of, backend), trials), strict=True):
            outcome = stage or ("harmless" if f"{file}: {mutant.name}" in harmless else "missed")
            counts[outcome] += 1
            print(f"{outcome:8} {check or '':20} {mutant.line:3} {file}: {mutant.name}", flush=True)
    print(summary_of(backend, counts))


if __name__ == "__main__":
    main()
