"""Train a CNN in PyTorch, port it to Paddle, evaluate each on two ranks, and compare them.

python examples/digits/demo.py [FOLDER]     keeps the two runs in FOLDER, if one is given
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import isoeval

MODELS = Path(__file__).resolve().with_name("models.py")


def main() -> bool:
    for name in ("torch", "paddle"):
        command = ["run", f"{MODELS}:{name}_net", "--data", f"{MODELS}:digits", "--metric", "accuracy"]
        subprocess.run(
            [sys.executable, "-m", "isoeval", *command, "--out", name, "--nproc", "2"],
            stdout=subprocess.DEVNULL,
            check=True,
        )
    for name in ("torch", "paddle"):
        print(f"{name} accuracy: {isoeval.open_run(name).metrics['accuracy']:.4f}")

    result = isoeval.compare("torch", "paddle")
    print(result)
    return result.passed


if __name__ == "__main__":
    os.environ["PYTHONWARNINGS"] = "ignore:No ccache found"  # Paddle's, on import.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        sys.exit(0 if main() else 1)
