"""ResNet-18 and a small BERT ported to MLX, and faults that are planted in those ports one at a time."""

from functools import cache, partial

import mlx.core as mx
import numpy as np
import torch
from mlx import nn

import isoeval
from examples.resnet18.models import torch_resnet


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm(after)
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm(after))

    def __call__(self, x):
        residual = self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x)))))
        return nn.relu(residual + (self.downsample(x) if "downsample" in self else x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm(64)
        self.relu, self.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        for stage, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
            self[f"layer{stage}"] = nn.Sequential(Block(before, after), Block(after, after))
        self.fc = nn.Linear(512, 1000)

    def __call__(self, image):
        x = self.maxpool(self.relu(self.bn1(self.conv1(image.transpose(0, 2, 3, 1)))))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((1, 2)))


WORDS, WIDTH, HEADS, INNER, POSITIONS, EPSILON = 100, 32, 4, 64, 16, 1e-12


def holding(**layers):
    module = nn.Module()
    dict.update(module, layers)
    return module


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(WORDS, WIDTH)
        self.position_embeddings = nn.Embedding(POSITIONS, WIDTH)
        self.token_type_embeddings = nn.Embedding(2, WIDTH)
        self.LayerNorm, self.dropout = nn.LayerNorm(WIDTH, EPSILON), nn.Dropout(0.1)

    def __call__(self, ids):
        x = self.word_embeddings(ids) + self.token_type_embeddings(mx.zeros_like(ids))
        return self.dropout(self.LayerNorm(x + self.position_embeddings(mx.arange(ids.shape[1])[None])))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.scale = (WIDTH // HEADS) ** -0.5

    def __call__(self, x, mask):
        heads = (mx.unflatten(own(x), -1, (HEADS, -1)).swapaxes(1, 2) for own in (self.query, self.key, self.value))
        mixed = mx.fast.scaled_dot_product_attention(*heads, scale=self.scale, mask=mask)
        return mixed.swapaxes(1, 2).flatten(2)


class Output(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.dense, self.LayerNorm = nn.Linear(before, WIDTH), nn.LayerNorm(WIDTH, EPSILON)

    def __call__(self, x, residual):
        return self.LayerNorm(self.dense(x) + residual)


class BertLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = holding(self=SelfAttention(), output=Output(WIDTH))
        self.intermediate = holding(dense=nn.Linear(WIDTH, INNER), intermediate_act_fn=nn.GELU())
        self.output = Output(INNER)

    def __call__(self, x, mask):
        x = self.attention.output(self.attention.self(x, mask), x)
        return self.output(self.intermediate.intermediate_act_fn(self.intermediate.dense(x)), x)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.encoder = holding(layer=[BertLayer(), BertLayer()])
        self.pooler = holding(dense=nn.Linear(WIDTH, WIDTH))

    def __call__(self, input_ids, attention_mask):
        x = self.embeddings(input_ids)
        for layer in self.encoder.layer:
            x = layer(x, attention_mask[:, None, None] > 0)
        return {"last_hidden_state": x, "pooler_output": mx.tanh(self.pooler.dense(x[:, 0]))}


@cache
def _original_resnet():
    torch.manual_seed(0)
    original = torch_resnet()
    for layer in original.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.25, 0.75)
    return original.eval()


@cache
def _original_bert():
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        intermediate_size=INNER,
        max_position_embeddings=POSITIONS,
        initializer_range=0.2,
    )
    return BertModel(config).eval()


def ported(original, port):
    # Random values take longer to draw than the rest of a test, and stay lazy until they are replaced here.
    port.apply(mx.zeros_like)
    isoeval.copy_weights(original, port)
    return port


def resnet():
    """Return ResNet-18 with seeded weights, its right port, and small images."""
    images = np.random.default_rng(0).standard_normal((2, 3, 32, 32), "float32")
    return _original_resnet(), ported(_original_resnet(), ResNet()), {"image": images}


def bert():
    """Return a BERT of transformers with seeded weights, its right port, and padded sentences."""
    ids, mask = np.random.default_rng(0).integers(1, WORDS, (4, 12)), np.arange(12) < np.array([[12], [9], [5], [7]])
    data = {"input_ids": ids * mask, "attention_mask": mask.astype("int64")}
    return _original_bert(), ported(_original_bert(), Bert()), data


def _reshaped_kernel(port):
    conv = port.layer2.layers[1].conv1
    conv.weight = conv.weight.transpose(0, 3, 1, 2).reshape(conv.weight.shape)


def _mirrored_kernel(port):
    port.conv1.weight = port.conv1.weight.swapaxes(1, 2)


def _batch_norm_epsilon(port):
    port.layer1.layers[0].bn2.eps = 1e-2


def _average_pool(port):
    port.maxpool = nn.AvgPool2d(3, 2, 1)


def _lost_running_mean(port):
    port.layer3.layers[0].downsample.layers[1].running_mean = mx.zeros(256)


def _layer_norm_epsilon(port):
    port.embeddings.LayerNorm.eps = 1e-3


def _fast_gelu(port):
    port.encoder.layer[1].intermediate.intermediate_act_fn = nn.GELU("fast")


def _transposed_matrix(port):
    key = port.encoder.layer[0].attention.self.key
    key.weight = key.weight.T


def _attention_scale(port):
    port.encoder.layer[1].attention.self.scale = WIDTH**-0.5


def _planted(build, plant):
    reference, candidate, data = build()
    plant(candidate)
    return reference, candidate, data


MODELS = {"ResNet-18": resnet, "BERT": bert}
CASES = [
    (model, fault, partial(_planted, MODELS[model], plant), layer)
    for model, fault, plant, layer in [
        ("ResNet-18", "a kernel reshaped to channels last", _reshaped_kernel, "layer2.1.conv1"),
        ("ResNet-18", "a kernel's height and width swapped", _mirrored_kernel, "conv1"),
        ("ResNet-18", "batch norm's epsilon", _batch_norm_epsilon, "layer1.0.bn2"),
        ("ResNet-18", "average for max pooling", _average_pool, "maxpool"),
        ("ResNet-18", "a running mean not loaded", _lost_running_mean, "layer3.0.downsample.1"),
        ("BERT", "layer norm's epsilon", _layer_norm_epsilon, "embeddings.LayerNorm"),
        ("BERT", "the fast GELU", _fast_gelu, "encoder.layer.1.intermediate.intermediate_act_fn"),
        ("BERT", "a square matrix transposed", _transposed_matrix, "encoder.layer.0.attention.self.key"),
        ("BERT", "attention scaled by the width", _attention_scale, "encoder.layer.1.attention.self"),
    ]
]
