"""One small CNN for 8×8 digits, written in PyTorch and again in Paddle."""

from typing import Any

import isoeval


def torch_cnn() -> Any:
    """Return the original, untrained."""
    from torch import nn

    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(256, 64),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(64, 10),
    )


def paddle_cnn() -> Any:
    """Return the port, without its weights."""
    from paddle import nn

    return nn.Sequential(
        nn.Conv2D(1, 16, 3, padding=1),
        nn.BatchNorm2D(16),
        nn.ReLU(),
        nn.MaxPool2D(2),
        nn.Flatten(),
        nn.Linear(256, 64),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(64, 10),
    )


def digits() -> dict[str, Any]:
    """Return the 1,797 digits that ship with scikit-learn (UCI's set, by E. Alpaydin and C. Kaynak)."""
    from sklearn.datasets import load_digits

    loaded = load_digits()
    return {"image": (loaded.images[:, None] / 16).astype("float32"), "labels": loaded.target}


def torch_net() -> Any:
    """Train the original on the first 1,200 digits. It is seeded, so every process gets the same weights."""
    import torch

    data = isoeval.convert(digits(), "torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Sums, and so the weights, depend on the number of threads.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        net = torch_cnn()
        optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
        for _ in range(8):
            for batch in torch.randperm(1200).split(50):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(net(data["image"][batch]), data["labels"][batch]).backward()
                optimizer.step()
    torch.set_num_threads(threads)
    return net


def paddle_net() -> Any:
    """Return the port, with the trained original's weights."""
    net = paddle_cnn()
    isoeval.copy_weights(torch_net(), net)
    return net
