"""ResNet-50, for a folder of images."""

from typing import Any

from transformers import AutoImageProcessor, AutoModelForImageClassification

NAME = "microsoft/resnet-50"
net = AutoModelForImageClassification.from_pretrained(NAME)
processor = AutoImageProcessor.from_pretrained(NAME)


def prepare(images: list[Any]) -> Any:
    return processor(images, return_tensors="pt")
