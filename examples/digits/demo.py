"""Train a CNN in PyTorch, port it to Paddle, evaluate both, and compare them.

python examples/digits/demo.py [FOLDER]     keeps the two runs in FOLDER, if one is given
"""

import sys
import warnings
from pathlib import Path

from models import digits, paddle_cnn, torch_net

import isoeval


def main(folder: Path | None) -> bool:
    original, port = torch_net(), paddle_cnn()
    isoeval.copy_weights(original, port)

    runs = {}
    for name, model in (("torch", original), ("paddle", port)):
        runs[name] = isoeval.evaluate(model, digits(), out=folder and folder / name, metrics=["accuracy"])
    for name, run in runs.items():
        print(f"{name} accuracy: {run.metrics['accuracy']:.4f}")

    result = isoeval.compare(runs["torch"], runs["paddle"])
    print(result)
    return result.passed


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle's, on import.
    sys.exit(0 if main(Path(sys.argv[1]) if len(sys.argv) > 1 else None) else 1)
