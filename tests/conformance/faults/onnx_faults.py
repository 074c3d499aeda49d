import dataclasses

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


@runners_of
class ForgetsExternalData(OnnxRunner):
    def __init__(self, source, options):
        super().__init__(source, options)
        self.files = self.files[:1]
