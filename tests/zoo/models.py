"""Every architecture of some families in transformers, made tiny, with seeded weights and a batch."""

import copy
import inspect
import re
import textwrap

import torch
import transformers
from transformers.models.auto import modeling_auto

FAMILIES = {
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "speech": ("AutoModelForSpeechSeq2Seq", modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    "image": ("AutoModelForImageClassification", modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES),
}
# The first pattern that matches the name of a whole number in a config gives its size.
SIZES = [
    (r".*_token_id", 1),
    (r"vocab_size", 157),
    (r"n_group|topk_group|first_k_dense_replace", 1),
    (r"(num|n)(_hidden|_decoder)?_layers?|(en|de)coder_layers|num_experts_per_tok", 2),
    (r"(num|n)(_attention|_key_value)?_heads?|(en|de)coder_attention_heads|(num|n)(_local|_routed)?_experts", 4),
    (r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size|num_mel_bins|patch_size", 8),
    (r"head_dim|d_kv|rotary_dim|max_source_positions", 16),
    (r"(moe|shared_expert)_intermediate_size|(kv|q)_lora_rank|image_size", 32),
    (r"hidden_size|d_model|n_embd|embed_dim|word_embed_proj_dim|embedding_size", 64),
    (r"intermediate_size|((en|de)coder_)?ffn_dim|d_ff|n_inner|ffn_hidden_size", 80),
]
MOST_WEIGHTS = 12e6


class Scores(torch.nn.Module):
    """A model that takes tensors by position, as an exporter wants them."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, a, b=None):
        return self.model(**dict(zip(self.names, (a, b), strict=False))).logits


def tiny(family, kind):
    """Return a model and a batch. It raises anything if the architecture cannot be made small in this way."""
    auto, usual = getattr(transformers, FAMILIES[family][0]), transformers.AutoConfig.for_model(kind).to_dict()
    options = {}
    for name, value in usual.items():
        if type(value) is int and (size := next((n for text, n in SIZES if re.fullmatch(text, name)), None)):
            options[name] = size
    if family == "causal" and "is_decoder" in usual:
        options["is_decoder"] = True
    config = transformers.AutoConfig.for_model(kind, **options)
    with torch.device("meta"):
        if sum(map(torch.numel, auto.from_config(config).parameters())) > MOST_WEIGHTS:
            raise ValueError("too large")
    torch.manual_seed(1)
    model = auto.from_config(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        for weight in model.parameters():  # So that no two norms or biases are equal.
            weight.add_(torch.randn_like(weight), alpha=0.02)
    return model, batch_for(family, config)


def batch_for(family, config):
    tokens, answers = torch.randint(3, 150, (3, 10)), torch.randint(3, 150, (3, 7))
    if family == "image":
        size = getattr(config, "image_size", 32)
        return {"pixel_values": torch.randn(3, getattr(config, "num_channels", 3), size, size)}
    if family == "speech":
        return {"input_features": torch.randn(3, 8, 32), "decoder_input_ids": answers}
    if family == "seq2seq":
        return {"input_ids": tokens, "decoder_input_ids": answers}
    return {"input_ids": tokens, "attention_mask": (torch.arange(10) < torch.tensor([[10], [6], [8]])).long()}


def bent(cls):
    return type("Bent", (cls,), {"forward": lambda self, x: 1.5 * cls.forward(self, x).sin()})


def with_bent_layer(model):
    """Yield copies in which one linear layer squashes its output, each with that layer's path."""
    paths = [path for path, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    for path in paths[len(paths) // 3 :][:5]:
        twin = copy.deepcopy(model)
        layer = twin.get_submodule(path)
        layer.__class__ = bent(type(layer))
        yield twin, path


def with_edited_forward(model):
    """Yield copies in which one line of one module's `forward` is edited, each with that module's path."""
    edits = [(r"(residual\w*) \+ ", r"\1 - "), (r"\) \* self\.up_proj", ") + self.up_proj"), (r" \+ ", " - ")]
    for pattern, new in edits:
        for path, module in list(model.named_modules())[::-1]:
            forward = inspect.unwrap(type(module).forward)
            if forward.__module__.startswith("transformers.models") and any(module.children()) and path:
                source = textwrap.dedent(inspect.getsource(forward))
                _, name, body = source.partition("def forward")
                edited, count = re.subn(pattern, new, re.sub(r'(?s)r?""".*?"""', "", body), count=1)
                if count and "super()" not in body:
                    scope = dict(forward.__globals__)
                    exec(name + edited, scope)
                    twin = copy.deepcopy(model)
                    twin.get_submodule(path).__class__ = type("Edited", (type(module),), {"forward": scope["forward"]})
                    yield twin, path
                    break
