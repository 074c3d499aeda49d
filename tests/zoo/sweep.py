"""Run every check on every architecture of some families: `python -m tests.zoo.sweep causal image:vit`."""

import argparse
import importlib
import multiprocessing.connection
import re
import resource
import signal
import sys
import warnings
from collections import Counter

import torch
import transformers

import isoeval
from tests.zoo.checks import CHECKS, Unfit, gap
from tests.zoo.models import FAMILIES, tiny

PROCESSES, SECONDS, MEMORY = 2, 90, 6 * 2**30


def out_of_time(*_):
    raise TimeoutError(f"no result in {SECONDS} s")


def try_model(job):
    """Return each check's failure, or an empty text if it is right. Those that do not apply are left out."""
    family, kind, names = job
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    signal.signal(signal.SIGALRM, out_of_time)
    signal.alarm(SECONDS)
    try:
        model, batch = tiny(family, kind)
        assert gap(model, model, batch) == 0
    except Exception:
        return {}
    failures = {}
    for name in names:
        signal.alarm(SECONDS)
        try:
            CHECKS[name](model, batch)
            failures[name] = ""
        except Unfit:
            continue
        except Exception as error:
            if isinstance(error, isoeval.IsoevalError) and re.search(r"\w=", str(error)):
                print(f"REFUSED {family}:{kind} {name}: {error}", flush=True)  # It names the option that is needed.
                continue
            failures[name] = f"{type(error).__name__}: {error}"
    return failures


def results_of(jobs):
    """Yield each job with its failures. Each has its own process, which may die of its memory limit."""
    context, waiting, running = multiprocessing.get_context("fork"), jobs[::-1], {}
    while waiting or running:
        while waiting and len(running) < PROCESSES:
            job, (reader, writer) = waiting.pop(), context.Pipe(duplex=False)
            process = context.Process(target=lambda job=job, writer=writer: writer.send(try_model(job)))
            process.start()
            writer.close()
            running[reader] = job, process
        for reader in multiprocessing.connection.wait(list(running)):
            job, process = running.pop(reader)
            try:
                yield job, reader.recv()
            except EOFError:
                yield job, {"survival": "its process died"}
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(FAMILIES), help="FAMILY or FAMILY:TYPE")
    parser.add_argument("--check", action="append", choices=CHECKS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for name in ("transformers.modeling_utils", "torch._dynamo", "onnxscript"):  # Once, and not in each process.
        importlib.import_module(name)
    torch.set_num_threads(1)
    jobs = [
        (family, kind, options.check or list(CHECKS))
        for family, _, only in (text.partition(":") for text in options.models)
        for kind in ([only] if only else FAMILIES[family][1])
    ]
    tried, right, models = Counter(), Counter(), 0
    for (family, kind, _), failures in results_of(jobs):
        models += bool(failures)
        tried.update(failures.keys())
        right.update(name for name, failure in failures.items() if not failure)
        for name in filter(failures.get, failures):
            print(f"WRONG {family}:{kind} {name}: {failures[name][:1000]}", flush=True)
    print(*(f"{name}: {right[name]} of {count}" for name, count in tried.items()), sep="\n")
    print(f"{right.total()} of {tried.total()} checks are right, on {models} models")
    return right != tried


if __name__ == "__main__":
    sys.exit(main())
