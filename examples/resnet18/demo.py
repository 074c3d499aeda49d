"""Compare a pretrained ResNet-18 with its Paddle port, and then with a port that has one weight transposed."""

import sys
import warnings

from models import broken_paddle_net, paddle_net, photos, torch_net

import isoeval


def main() -> bool:
    data = photos()
    original = isoeval.evaluate(torch_net(), data, batch_size=8)

    right = isoeval.compare(original, paddle_net(), data=data, batch_size=8)
    print(f"The right port:\n{right}\n")
    broken = isoeval.compare(original, broken_paddle_net(), data=data, batch_size=8)
    print(f"With layer2.1.conv1 transposed:\n{broken}")
    return right.passed and not broken.passed


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle's, on import.
    sys.exit(0 if main() else 1)
