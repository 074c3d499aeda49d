"""A linear probe on the frozen facebook/dinov2-small, over shuffled epochs, without and with the cache."""

import time

import torch
from sklearn.datasets import load_digits
from transformers import AutoModel

import isoeval

IMAGES, EPOCHS, BATCH, SIDE = 256, 5, 32, 56


def probe(encoder: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> tuple[float, float]:
    """Train a linear head. Return the seconds that it took, and the last epoch's loss."""
    torch.manual_seed(0)
    head = torch.nn.Linear(384, 10)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.01)
    start = time.perf_counter()
    for _ in range(EPOCHS):
        total = 0.0
        for rows in torch.randperm(len(images)).split(BATCH):
            loss = torch.nn.functional.cross_entropy(head(encoder(images[rows]).pooler_output), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(rows)
    return time.perf_counter() - start, total / len(images)


if __name__ == "__main__":
    digits = load_digits()
    small = torch.tensor(digits.images[:IMAGES, None], dtype=torch.float32) / 8 - 1
    images = torch.nn.functional.interpolate(small, size=SIDE, mode="bilinear").repeat(1, 3, 1, 1)
    labels = torch.tensor(digits.target[:IMAGES])
    encoder = AutoModel.from_pretrained("facebook/dinov2-small").eval().requires_grad_(False)

    print("without the cache: {:5.1f} s, loss {:.3f}".format(*probe(encoder, images, labels)))
    handle = isoeval.cache_module(encoder, per_sample=True)
    print("with the cache:    {:5.1f} s, loss {:.3f}".format(*probe(encoder, images, labels)))
    print(f"{handle.stats.hits} rows hit, {handle.stats.misses} computed")
