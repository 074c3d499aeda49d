"""The public names, signatures and flags, as text. Running this module writes surface.txt."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer

from isoeval.cli.app import app
from isoeval_conformance.cli import app as conformance_app

PINNED = Path(__file__).with_name("surface.txt")
# Only isoeval makes these, so their constructors are private.
RETURNED = {"Backend", "CacheHandle", "Model", "Run", "BackendInfo", "Decision", "Report", "Result", "ConformanceError"}
RETURNED |= {"Comparison", "FieldComparison", "Location", "LayerComparison"}
SPECIAL = {"__bool__", "__call__", "__enter__", "__len__"}


def signature_of(function):
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(found.replace(parameters=bare, return_annotation=found.empty)))


def described(name, value):
    if inspect.isfunction(value):
        yield f"{name}{signature_of(value)}"
    elif inspect.isclass(value) and value.__module__.startswith("isoeval"):
        own = [base for base in value.__mro__ if base.__module__.startswith("isoeval")]
        members = {key: item for base in reversed(own) for key, item in vars(base).items()}
        start = members.get("__init__")
        made = inspect.isfunction(start) and not (getattr(value, "_is_protocol", False) or value.__name__ in RETURNED)
        yield f"class {name}{signature_of(start) if made else ''}"
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        fields += re.findall(r"^ {8}(\w+): ", (value.__doc__ or "").partition("Attributes:")[2], re.MULTILINE)
        for key in sorted(key for key in {*members, *fields} if not key.startswith("_") or key in SPECIAL):
            yield f"{name}.{key}{signature_of(members[key]) if inspect.isfunction(members.get(key)) else ''}"
    else:
        yield name


def surface():
    for package in ("isoeval", "isoeval.plugin_api", "isoeval_conformance"):
        module = importlib.import_module(package)
        for name in sorted(module.__all__):
            yield from described(f"{package}.{name}", getattr(module, name))
    root = typer.main.get_command(app)
    commands = {"isoeval": root, **{f"isoeval {name}": command for name, command in sorted(root.commands.items())}}
    for name, command in {**commands, "isoeval-conformance": typer.main.get_command(conformance_app)}.items():
        yield from (f"$ {name} {'/'.join(p.opts + p.secondary_opts)}" for p in command.params)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
