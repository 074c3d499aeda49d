"""Ways to keep a number. Each returns a function that reads it and one that changes it in place."""

import array
import collections
import contextvars
import dataclasses
import decimal
import functools
import os
import pathlib
import queue
import threading
import types

import numpy as np

GLOBAL = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object = 0


def item_of(container, key):
    return (lambda: container[key]), functools.partial(container.__setitem__, key)


def attribute_of(holder, name="value"):
    setattr(holder, name, 0)
    return (lambda: getattr(holder, name)), functools.partial(setattr, holder, name)


def a_global():
    return (lambda: GLOBAL), functools.partial(globals().__setitem__, "GLOBAL")


def a_closure(convert=lambda value: value):
    held = convert(0)

    def write(value):
        nonlocal held
        held = convert(value)

    return (lambda: held), write


def a_default():
    def read(value=0):
        return value

    return read, lambda value: setattr(read, "__defaults__", (value,))


def a_partial():
    read = functools.partial(dict, value=0)
    return read, lambda value: read.keywords.update(value=value)


def a_set():
    members = {0}
    return (lambda: sorted(members)), lambda value: (members.clear(), members.add(value))


def a_key():
    table = {0: None}
    return (lambda: list(table)), lambda value: (table.clear(), table.update({value: None}))


def an_order():
    table = collections.OrderedDict(a=None, b=None)
    return (lambda: list(table)), lambda value: table.move_to_end("a", bool(value))


def a_factory():
    table = collections.defaultdict(int)
    return (lambda: table.default_factory()), lambda value: setattr(table, "default_factory", type(value))


def a_class_of_an_object():
    classes = [type("Kind", (), {"value": value}) for value in range(3)]
    holder = classes[0]()
    return (lambda: holder.value), lambda value: setattr(holder, "__class__", classes[int(value)])


def a_module():
    settings = types.ModuleType("settings")
    return (lambda: getattr(settings, "value", None)), functools.partial(setattr, settings, "value")


def a_context_variable():
    variable = contextvars.ContextVar("value", default=0)
    return (lambda: variable.get()), variable.set


def an_event():
    event = threading.Event()
    return (lambda: event.is_set()), lambda value: event.set() if value else event.clear()


def a_queue():
    waiting = queue.Queue()
    return (lambda: waiting.qsize()), waiting.put


def the_environment():
    return (lambda: os.environ.get("ISOEVAL_TEST_VALUE")), lambda value: os.environ.update(
        ISOEVAL_TEST_VALUE=str(value)
    )


def whole_numbers(container):
    read, write = item_of(container, 1)
    return read, lambda value: write(int(value))


HOLDERS = {
    **{make.__name__: make for make in (a_global, a_closure, a_default, a_partial, a_set, a_key, an_order, a_factory)},
    **{make.__name__: make for make in (a_class_of_an_object, a_module, a_context_variable, an_event, a_queue)},
    "the environment": the_environment,
    "a list": lambda: item_of([0, 0], 1),
    "a long list": lambda: item_of([0] * 12_000, 11_000),
    "a dict": lambda: item_of({"a": 0}, "a"),
    "a deque": lambda: item_of(collections.deque([0, 0], 2), 1),
    "a chain of maps": lambda: item_of(collections.ChainMap({}, {"a": 0}), "a"),
    "a user list": lambda: item_of(collections.UserList([0]), 0),
    "an array": lambda: item_of(np.zeros(5000), 1234),
    "an array of objects": lambda: item_of(np.array([0, "a"], object), 0),
    "an array of strings": lambda: item_of(np.array(["0000", "a"]), 0),
    "a typed array": lambda: whole_numbers(array.array("i", [0, 0])),
    "a bytearray": lambda: whole_numbers(bytearray(2)),
    "a namespace": lambda: attribute_of(types.SimpleNamespace()),
    "slots": lambda: attribute_of(Slotted()),
    "a class": lambda: attribute_of(type("Settings", (), {})),
    "a function's attribute": lambda: attribute_of(lambda: None),
    "a list's attribute": lambda: attribute_of(type("Listed", (list,), {})()),
    "a thread-local": lambda: attribute_of(threading.local()),
    "a path": lambda: a_closure(lambda value: pathlib.Path(str(value))),
    "a decimal": lambda: a_closure(decimal.Decimal),
    "a dtype": lambda: a_closure(lambda value: np.dtype(type(value))),
    "a slice": lambda: a_closure(slice),
}
# Several are equal, and yet give other results.
VALUES = [0, 1, 1.0, True, 2]
