"""Plant faults in each file of a backend, and count those that the rules of the file's capability catch."""

import argparse
import hashlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from tests.mutation.mutants import mutants_of

BACKENDS = Path(__file__).parents[2] / "backends"
RULES = {
    ("tensors",): ("TENSOR", "HASH"),
    ("devices",): ("DEVICE",),
    ("framework", "plugin"): (
        *("PLUGIN", "TENSOR", "RUN-005"),
        *(f"{kind}-001" for kind in ("DEVICE", "MODULE", "LOADER", "GUARD", "METRIC", "TRANSFER", "REDUCE")),
        *("PRECISION-001", "RUN-001", "RANK-001"),
    ),
    ("layers",): ("LAYER", "MODULE-00", "MODULE-012", "RANK-009"),
    ("modules",): ("MODULE", "LAYER", "CALL", "RANK-009"),
    ("caching", "state"): ("GUARD",),
    ("loaders", "samplers"): ("LOADER",),
    ("metrics",): ("METRIC",),
    ("operations",): ("OPERATION-001", "OPERATION-002", "OPERATION-003", "OPERATION-005"),
    ("gradients",): ("GRADIENT",),
    ("precision",): ("PRECISION",),
    ("reductions",): ("REDUCE",),
    ("transfers",): ("TRANSFER",),
    ("runners", "programs"): ("RUN",),
    ("collectives", "channel", "stores"): tuple(f"RANK-00{number}" for number in "1257834"),
}
SECONDS = 100  # For one rule, after which it has hung.
PROCESSES = multiprocessing.get_context("forkserver")


def rules_for(path):
    return next(prefixes for stems, prefixes in RULES.items() if path.stem in stems)


def run_rules(backend, folder, prefixes):
    """Exit with 1 at the first rule that does not pass, with the backend that is in the folder."""
    os.setsid()
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    sys.path.insert(0, folder)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    from isoeval_conformance.isolation import Isolated
    from isoeval_conformance.ranks import run_on_ranks
    from isoeval_conformance.rule import run_rule
    from isoeval_conformance.rules import all_rules
    from isoeval_conformance.subject import Subject

    subject = Subject(backend, run_on_ranks=run_on_ranks)
    for rule in (rule for prefix in prefixes for rule in all_rules() if rule.id.startswith(prefix)):
        signal.alarm(SECONDS)
        run = Isolated(backend, "cpu", 2, SECONDS).run if rule.fresh else partial(run_rule, subject=subject)
        # A rule with cases is unsupported for the dtypes that the framework lacks.
        allowed = ("passed", "unsupported") if rule.each else ("passed",)
        if any(run(rule, each).status not in allowed for each in (rule.each(backend) if rule.each else [None])):
            sys.exit(1)


def is_caught(backend, path, source):
    """Say whether a rule fails, crashes or hangs when a file of the backend has this source."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copied = Path(shutil.copytree(path.parent, Path(folder, path.parent.name)))
        (copied / path.name).write_text(source, encoding="utf-8")
        process = PROCESSES.Process(target=run_rules, args=(backend, folder, rules_for(path)))
        process.start()
        process.join()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its loader workers.
        return process.exitcode != 0


def sample_of(path, count, seed):
    """Return a file's mutants by name, in an order that does not shift when other lines change."""
    named = {f"{path.name}: {mutant.change}": mutant for mutant in mutants_of(path.read_text(encoding="utf-8"))}
    names = sorted(named, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
    return [(path, name, named[name]) for name in names[:count]]


def harmless_in(backend):
    """Return the names of the mutants that change nothing on a CPU. A line with # gives the reason for those below."""
    lines = Path(__file__).with_name(f"harmless-{backend}.txt").read_text(encoding="utf-8").splitlines()
    return {line for line in lines if not line.startswith("#")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["torch", "paddle"])
    parser.add_argument("--per-file", type=int, default=5)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", type=Path, help="an earlier output, whose missed mutants are tried again")
    options = parser.parse_args()
    backend, harmless = options.backend, harmless_in(options.backend)
    PROCESSES.set_forkserver_preload([backend, "isoeval"])
    paths = sorted((BACKENDS / f"isoeval_{backend}").glob("[a-z]*.py"))
    mutants = [mutant for path in paths for mutant in sample_of(path, options.per_file, options.seed)]
    if options.only:
        missed = [line for line in options.only.read_text().splitlines() if line.startswith("missed")]
        mutants = [mutant for mutant in mutants if any(line.endswith(mutant[1]) for line in missed)]
    counts = dict.fromkeys(("caught", "missed", "harmless"), 0)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        controls = list({rules_for(path): path for path, _, _ in mutants}.values())
        for path, fails in zip(
            controls, pool.map(lambda p: is_caught(backend, p, p.read_text("utf-8")), controls), strict=True
        ):
            if fails:
                sys.exit(f"The rules for {path.name} fail without any fault.")
        results = pool.map(lambda item: is_caught(backend, item[0], item[2].source), mutants)
        for (_, name, mutant), caught in zip(mutants, results, strict=True):
            outcome = "caught" if caught else "harmless" if name in harmless else "missed"
            counts[outcome] += 1
            print(f"{outcome:8} {mutant.line:3} {name}", flush=True)
    print(f"{backend}: {counts}; {counts['caught'] / (counts['caught'] + counts['missed']):.0%} are caught")


if __name__ == "__main__":
    main()
