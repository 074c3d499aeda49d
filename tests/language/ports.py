"""Copies and a Paddle port of a Llama, which decode with a cache, and faults in their decoding."""

import paddle
import transformers
from paddle.nn import functional

import isoeval
from tests.faults import paddle_llama


def load(source, dtype="float32"):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)


def with_wrong_cache_position(model):
    """Make each token that is decoded alone sit one place too far."""

    def shifted(module, args, kwargs):
        positions = kwargs.pop("position_ids") if "position_ids" in kwargs else args[1]
        return (args[0], positions + (positions.shape[1] == 1)), kwargs

    model.model.rotary_emb.register_forward_pre_hook(shifted, with_kwargs=True)
    return model


class CachedLlama(paddle_llama.Llama):
    fault = None

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None):
        new, past = input_ids.shape[1], past_key_values[0][0].shape[2] if past_key_values else 0
        steps = paddle.arange(past + new)
        positions = steps[None, past:] if position_ids is None else position_ids
        if self.fault == "cache position" and past:
            positions = positions + 1
        angles = (positions.astype("float32")[:, None, :, None] * self.model.rates).tile([1, 1, 1, 2])
        seen = steps[past:, None] >= steps
        if attention_mask is not None and self.fault != "mask":
            seen = seen & attention_mask.astype("bool")[:, None, None]
        x, cache = self.model.embed_tokens(input_ids), []
        for number, block in enumerate(self.model.layers):
            own, given = block.self_attn, block.input_layernorm(x)
            q, k, v = (
                layer(given).reshape([*x.shape[:2], -1, own.size]).transpose([0, 2, 1, 3])
                for layer in (own.q_proj, own.k_proj, own.v_proj)
            )
            q, k = (paddle_llama.rotated(part, angles.cos(), angles.sin()) for part in (q, k))
            if past:
                k, v = (paddle.concat(pair, 2) for pair in zip(past_key_values[number], (k, v), strict=True))
            cache.append((k, v))
            scores = paddle.matmul(q, k.repeat_interleave(own.repeats, 1), transpose_y=True) * own.size**-0.5
            weights = functional.softmax(scores + (1 - seen.astype("float32")) * -1e9)
            x = x + own.o_proj((weights @ v.repeat_interleave(own.repeats, 1)).transpose([0, 2, 1, 3]).reshape(x.shape))
            x = x + block.mlp(block.post_attention_layernorm(x))
        return self.lm_head(self.model.norm(x)), cache


def paddle_port(original, fault=None):
    port = CachedLlama(original.config)
    port.fault = fault
    isoeval.copy_weights(original, port)
    return port
