import copy
import dataclasses

from isoeval.plugin_api import intercept_method
from isoeval_tiny.modules import TinyModules


class TakesFunctionsForModules(TinyModules):
    def is_module(self, value):
        return callable(value)


class MisreportsStride(TinyModules):
    def layers(self, module):
        return [dataclasses.replace(one, settings={**one.settings, "stride": 2}) for one in super().layers(module)]


class InterceptsTheWholeClass(TinyModules):
    def intercept(self, module, around):
        cls, forward = type(module), type(module).forward
        cls.forward = lambda self, x: around(forward.__get__(self), (x,), {})
        return lambda: setattr(cls, "forward", forward)


class InterceptsOnce(TinyModules):
    def intercept(self, module, around):
        vars(module).pop("forward", None)
        return intercept_method(module, "forward", around)


class ReplicatesWeights(TinyModules):
    def replicate(self, module):
        return copy.deepcopy(module)


class IsItsOwnReplica(TinyModules):
    def replicate(self, module):
        return module
