"""A small transformer and a strided CNN, each written as users of four frameworks would."""

import keras
import numpy as np
import paddle
import torch
from flax import nnx

TOKENS = {"tokens": np.random.default_rng(0).integers(30, size=(8, 6))}
IMAGES = {"image": np.random.default_rng(0).normal(size=(8, 3, 8, 8)).astype("float32")}


def torch_like_transformer(nn, base, attention, attend):
    class Transformer(base):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.attn = nn.Embedding(30, 8), nn.LayerNorm(8), attention
            self.drop, self.mix, self.head = nn.Dropout(0.5), nn.Linear(8, 8), nn.Linear(8, 5)

        def forward(self, tokens):
            x = self.embed(tokens)
            x = x + self.drop(attend(self.attn, self.norm(x)))
            return self.head(x + nn.functional.relu(self.mix(x)))

    return Transformer()


class FlaxTransformer(nnx.Module):
    def __init__(self, epsilon=1e-5):
        rngs = nnx.Rngs(0)
        self.embed, self.norm = nnx.Embed(30, 8, rngs=rngs), nnx.LayerNorm(8, epsilon=epsilon, rngs=rngs)
        self.attn, self.drop = nnx.MultiHeadAttention(2, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.mix, self.head = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 5, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        x = x + self.drop(self.attn(self.norm(x)))
        return self.head(x + nnx.relu(self.mix(x)))


class KerasTransformer(keras.Model):
    def __init__(self, epsilon=1e-5):
        super().__init__()
        layers = keras.layers
        self.embed, self.norm = layers.Embedding(30, 8), layers.LayerNormalization(epsilon=epsilon)
        self.attn, self.drop = layers.MultiHeadAttention(2, 4), layers.Dropout(0.5)
        self.mix, self.head = layers.Dense(8, activation="relu"), layers.Dense(5)

    def call(self, tokens):
        x = self.embed(tokens)
        h = self.norm(x)
        x = x + self.drop(self.attn(h, h))
        return self.head(x + self.mix(x))


def transformer(framework, **options):
    if framework == "torch":
        attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)
        return torch_like_transformer(torch.nn, torch.nn.Module, attention, lambda attn, x: attn(x, x, x)[0])
    if framework == "paddle":
        attention = paddle.nn.MultiHeadAttention(8, 2)
        return torch_like_transformer(paddle.nn, paddle.nn.Layer, attention, lambda attn, x: attn(x))
    if framework == "flax":
        return FlaxTransformer(**options)
    model = KerasTransformer(**options)
    model(TOKENS["tokens"])
    return model


class FlaxCnn(nnx.Module):
    def __init__(self, padding):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(3, 6, (3, 3), 2, padding=padding, rngs=rngs)
        self.norm, self.mix = nnx.BatchNorm(6, rngs=rngs), nnx.Conv(6, 6, (1, 1), rngs=rngs)

    def __call__(self, image):
        return self.mix(nnx.relu(self.norm(self.conv(image.transpose(0, 2, 3, 1))))).mean((1, 2))


def cnn(framework, same=False):
    """With `same`, the strided convolution has the padding that only looks like torch's 1."""
    if framework == "flax":
        return FlaxCnn("SAME" if same else 1)
    if framework == "keras":
        layers, image = keras.layers, keras.Input((3, 8, 8), name="image")
        x = layers.Permute((2, 3, 1))(image)
        x = layers.Conv2D(6, 3, 2, "same" if same else "valid", name="conv")(x if same else layers.ZeroPadding2D(1)(x))
        x = layers.ReLU()(layers.BatchNormalization(epsilon=1e-5, name="norm")(x))
        return keras.Model(image, layers.GlobalAveragePooling2D()(layers.Conv2D(6, 1, name="mix")(x)))
    nn, base = (torch.nn, torch.nn.Module) if framework == "torch" else (paddle.nn, paddle.nn.Layer)
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if framework == "torch" else (nn.Conv2D, nn.BatchNorm2D)

    class Cnn(base):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.mix = conv(3, 6, 3, 2, 1), norm(6), conv(6, 6, 1)

        def forward(self, image):
            return self.mix(nn.functional.relu(self.norm(self.conv(image)))).mean((2, 3))

    return Cnn()
