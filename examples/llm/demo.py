"""Check a port of a language model in three ways: its logits, its greedy text, and its cache."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import isoeval

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "To boil an egg, first fill a pot with"]
STEPS = 12

Tensor = torch.Tensor


def load(attention: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation=attention)


def greedy(net: torch.nn.Module, cached: bool, drift: int = 0) -> isoeval.Model:
    """Return a decoder that gives its tokens and each step's logits. `drift` is the fault: a wrong cache position."""

    def decode(input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        cache, scores = DynamicCache() if cached else None, []
        for step in range(STEPS):
            positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
            new = slice(-1, None) if cached and step else slice(None)
            logits = net(
                input_ids[:, new],
                attention_mask,
                position_ids=positions[:, new] + (drift if step else 0),
                cache=cache,
                use_cache=cached,
            ).logits[:, -1]
            scores.append(logits)
            input_ids = torch.cat([input_ids, logits.argmax(-1, keepdim=True)], 1)
            attention_mask = torch.nn.functional.pad(attention_mask, (0, 1), value=1)
        return {"tokens": input_ids[:, -STEPS:], "scores": torch.stack(scores, 1)}

    return isoeval.load_model(decode, backend="torch")


if __name__ == "__main__":
    data = dict(AutoTokenizer.from_pretrained(NAME, padding_side="left")(PROMPTS, padding=True, return_tensors="pt"))
    original, port = load("sdpa"), load("eager")

    print("1. The logits, at the real positions")
    print(isoeval.compare(original, port, data=data, outputs="logits"))

    print("\n2. The greedy text")
    print(isoeval.compare(greedy(original, True), greedy(port, True), data=data, outputs="tokens"))

    print("\n3. The port without its cache, and with it")
    uncached = isoeval.evaluate(greedy(port, False), data)
    print(isoeval.compare(uncached, greedy(port, True), data=data))

    print("\n4. The same, with a cache position that is off by one")
    print(isoeval.compare(uncached, greedy(port, True, drift=-1), data=data))
