import dataclasses

from isoeval_onnx.operations import OnnxOperations
from isoeval_onnx.runners import OnnxRunner


def runners_of(runner):
    return type("Runners", (), {"load": lambda self, source, options: runner(source, options)})


@runners_of
class ReusesItsOutputs(OnnxRunner):
    kept = None

    def run(self, inputs, outputs):
        result = super().run(inputs, outputs)
        self.kept = self.kept or result
        self.kept["y"][...] = result["y"]
        return self.kept


@runners_of
class IgnoresOptions(OnnxRunner):
    def __init__(self, source, options):
        super().__init__(source, dataclasses.replace(options, engine={}, profile=None))


@runners_of
class IsItsOwnClone(OnnxRunner):
    def clone(self):
        return self

    def close(self):
        del self._session


@runners_of
class ForgetsExternalData(OnnxRunner):
    def __init__(self, source, options):
        super().__init__(source, options)
        self.files = self.files[:1]


@runners_of
class SwapsInputs(OnnxRunner):
    def run(self, inputs, outputs):
        return super().run(dict(zip(inputs, reversed(inputs.values()), strict=True)), outputs)


@runners_of
class ReturnsRowsBackwards(OnnxRunner):
    def run(self, inputs, outputs):
        return {name: value[::-1] for name, value in super().run(inputs, outputs).items()}


@runners_of
class MisstatesShapes(OnnxRunner):
    def __init__(self, source, options):
        super().__init__(source, options)
        self.outputs = [dataclasses.replace(spec, shape=spec.shape[::-1]) for spec in self.outputs]


@runners_of
class TakesOnlyPaths(OnnxRunner):
    def __init__(self, source, options):
        super().__init__(source.resolve(), options)


@runners_of
class CastsAnyInput(OnnxRunner):
    def __init__(self, source, options):
        super().__init__(source, options)
        self.inputs = [dataclasses.replace(spec, dtype=None) for spec in self.inputs]

    def run(self, inputs, outputs):
        return super().run({name: value.astype("float32") for name, value in inputs.items()}, outputs)


class ReportsCopies(OnnxOperations):
    def stepper(self, source, device):
        run = super().stepper(source, device)
        return lambda inputs, note: run(inputs, lambda step, read, made: note(step, [x.copy() for x in read], made))


class CutsOutOneNode(OnnxOperations):
    def subgraph(self, source, inputs, first, last):
        return super().subgraph(source, inputs, first, first)
