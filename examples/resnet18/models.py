"""The pretrained timm/resnet18.a1_in1k in PyTorch, its port to Paddle, and photos to run them on."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import nn

import isoeval


class Block(nn.Module):
    """Two 3×3 convolutions, and a shortcut round them."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.downsample = None
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (residual + (x if self.downsample is None else self.downsample(x))).relu()


def torch_resnet() -> nn.Module:
    """Return ResNet-18, untrained, with its layers named as in the checkpoint."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for stage, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        layers[f"layer{stage}"] = nn.Sequential(Block(before, after), Block(after, after))
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    return nn.Sequential(layers)


def torch_net() -> nn.Module:
    """Return the original. The first call downloads 47 MB of weights from huggingface.co."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    net = torch_resnet()
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return net


def paddle_net() -> Any:
    """Return Paddle's own ResNet-18, with the original's weights."""
    from paddle.vision.models import resnet18

    net = resnet18()
    isoeval.copy_weights(torch_net(), net)
    return net


def broken_paddle_net() -> Any:
    """Return the port with one convolution's weight transposed, which keeps its shape."""
    net = paddle_net()
    weight = net.layer2[1].conv1.weight
    weight.set_value(weight.numpy().transpose(1, 0, 2, 3).copy())
    return net


def photos() -> dict[str, Any]:
    """Return 32 crops of scikit-learn's two sample photos (CC BY 2.0, by danielbuechele and vultilion)."""
    from sklearn.datasets import load_sample_images

    corners = [(top, left) for top in range(0, 201, 66) for left in range(0, 401, 133)]
    crops = np.stack([photo[t : t + 224, x : x + 224] for photo in load_sample_images().images for t, x in corners])
    normalised = (crops / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"image": normalised.transpose(0, 3, 1, 2).astype("float32", order="C")}
