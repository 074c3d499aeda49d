"""Llama in Paddle, with transformers' names. Its rotary tables are tiled over the batch."""

import paddle
from paddle import nn
from paddle.nn import functional


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias_attr=False)


class Norm(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.weight = self.create_parameter([config.hidden_size])
        self.variance_epsilon = config.rms_norm_eps

    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon) * self.weight


def rotated(x, cos, sin):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos + paddle.concat([-second, first], -1) * sin


class Attention(nn.Layer):
    def __init__(self, config):
        super().__init__()
        width, self.size = config.hidden_size, config.head_dim
        self.repeats = config.num_attention_heads // config.num_key_value_heads
        self.q_proj, self.k_proj = linear(width, width), linear(width, width // self.repeats)
        self.v_proj, self.o_proj = linear(width, width // self.repeats), linear(width, width)

    def forward(self, x, cos, sin, seen):
        q, k, v = (
            layer(x).reshape([*x.shape[:2], -1, self.size]).transpose([0, 2, 1, 3])
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        k, v = k.repeat_interleave(self.repeats, 1), v.repeat_interleave(self.repeats, 1)
        scores = paddle.matmul(q, k, transpose_y=True) * self.size**-0.5
        scores = scores + (1 - seen.astype("float32")) * -1e9
        weights = functional.softmax(scores, axis=-1)
        return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).reshape(x.shape))


class Mlp(nn.Layer):
    def __init__(self, config):
        super().__init__()
        sizes = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj, self.down_proj = linear(*sizes), linear(*sizes), linear(*sizes[::-1])

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.self_attn, self.mlp = Attention(config), Mlp(config)
        self.input_layernorm, self.post_attention_layernorm = Norm(config), Norm(config)

    def forward(self, x, *context):
        x = x + self.self_attn(self.input_layernorm(x), *context)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.LayerList([Block(config) for _ in range(config.num_hidden_layers)])
        self.norm = Norm(config)
        self.rates = config.rope_parameters["rope_theta"] ** -(paddle.arange(0.0, config.head_dim, 2) / config.head_dim)

    def forward(self, input_ids, attention_mask):
        steps = paddle.arange(input_ids.shape[1])
        angles = (steps.astype("float32")[:, None] * self.rates).tile([len(input_ids), 1, 1, 2])
        seen = (steps[:, None] >= steps) & attention_mask.astype("bool")[:, None, None]
        x = self.embed_tokens(input_ids)
        for block in self.layers:
            x = block(x, angles.cos(), angles.sin(), seen)
        return self.norm(x)


class Llama(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.model, self.lm_head = Decoder(config), linear(config.hidden_size, config.vocab_size)

    def forward(self, input_ids, attention_mask):
        return {"logits": self.lm_head(self.model(input_ids, attention_mask))}
