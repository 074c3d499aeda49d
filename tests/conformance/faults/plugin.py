"""A built-in backend with one capability replaced by a faulty class. FAULT is backend:capability:class."""

import dataclasses
import os
from importlib import import_module

from isoeval.plugin_api import hookimpl

BACKEND, CAPABILITY, CLASS = os.environ["FAULT"].split(":")

if CLASS == "EagerImport":
    import_module(BACKEND)


@hookimpl
def isoeval_backend():
    spec = import_module(f"isoeval_{BACKEND}.plugin").isoeval_backend()
    module = "careless_import" if CLASS == "CarelessImport" else f"{BACKEND}_faults"
    faulty = {CAPABILITY: f"tests.conformance.faults.{module}:{CLASS}"} if CAPABILITY else {}
    return dataclasses.replace(spec, capabilities={**spec.capabilities, **faulty})
