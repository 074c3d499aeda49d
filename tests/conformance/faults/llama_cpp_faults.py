from isoeval_llama_cpp.models import LlamaLanguages


class Faulty(LlamaLanguages):
    def open(self, source, device):
        self.plant(model := super().open(source, device))
        return model


class LosesTheBos(Faulty):
    def plant(self, model):
        encode = model.tokenizer.encode
        model.tokenizer.encode = lambda text: encode(text)[1:]


class ShiftsTheLogits(Faulty):
    def plant(self, model):
        logits = model.logits
        model.logits = lambda tokens: logits([tokens[0], *tokens[:-1]])


class SortsThePrompts(Faulty):
    def plant(self, model):
        greedy = model.greedy
        model.greedy = lambda prompts, steps: greedy(sorted(prompts, key=len), steps)


class KeepsItsOwnNames(Faulty):
    def plant(self, model):
        weights = model.weights
        model.weights = lambda names: weights(())


class IgnoresOtherWeights(Faulty):
    def plant(self, model):
        in_float32 = model.in_float32
        model.in_float32 = lambda weights, on_input: in_float32({}, on_input)
